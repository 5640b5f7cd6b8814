//! Takes the agent along into the next program, whatever environment that is given.
//!
//! This may run in a `vfork` child, whose memory is its parent's. So nothing is held during the exec,
//! and the new environment belongs to the thread, which reuses it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::ptr;

use hook::{is_readable, system_call};
use protocol::handoff::{self, Sender};
use protocol::program;
use protocol::settings::Settings;
use rustix::fd::BorrowedFd;
use rustix::fs::{self, Access};
use trace::folder::Folder;
use trace::message::{Ending, Exec, Message};

use crate::environment::strings;
use crate::state::{self, State};
use crate::thread::{self, Thread};

/// What the next program needs to go on with the trace.
pub struct Handoff {
    /// Whether a launcher began the run.
    pub is_launched: bool,
    agent: CString,
    settings: CString,
    /// By [`Thread::key`]: the `LD_PRELOAD` entry and the array of the thread's latest exec.
    environments: BTreeMap<usize, (CString, Vec<*const c_char>)>,
}

impl Handoff {
    pub fn new(settings: &Settings, folder: &Folder, is_launched: bool) -> Self {
        let settings =
            handoff::settings_entry(if is_launched { Sender::LaunchedAgent } else { Sender::Agent }, settings, folder);
        Self { is_launched, agent: CString::default(), settings, environments: BTreeMap::new() }
    }

    pub fn agent_is_at(&mut self, path: &[u8]) {
        self.agent = CString::new(path).unwrap_or_default();
    }

    /// `theirs` with the handoff added, or why the loader would show it to the user.
    ///
    /// # Safety
    ///
    /// `theirs` must be a null-terminated array of strings.
    unsafe fn environment(&mut self, theirs: *const *const c_char) -> Result<usize, &'static str> {
        if !handoff::can_preload(self.agent.as_bytes()) || fs::access(&self.agent, Access::READ_OK).is_err() {
            return Err("the agent's file was out of its reach");
        }
        // SAFETY: the caller's promise.
        let entries = || unsafe { strings(theirs) };
        if entries().any(|entry| entry.starts_with(b"LD_TRACE_LOADED_OBJECTS=")) {
            return Err("the loader only listed its libraries, as for ldd");
        }
        let preloaded = entries().filter_map(|entry| entry.strip_prefix(handoff::PRELOAD)).last();
        let (preload, array) = self.environments.entry(Thread::current().key()).or_default();
        *preload = handoff::preload_entry(self.agent.as_bytes(), preloaded);
        array.clear();
        array.try_reserve(entries().count() + 3).map_err(|_| "the agent was out of memory")?;
        array.extend(entries().map(|entry| entry.as_ptr().cast()).chain([
            preload.as_ptr(),
            self.settings.as_ptr(),
            ptr::null(),
        ]));
        Ok(array.as_ptr() as usize)
    }
}

/// Makes an `execve` or `execveat`. Returns its error, or `None` if it is still to be made.
///
/// # Safety
///
/// The program must be about to make it.
pub unsafe fn follow(number: i64, arguments: [usize; 6]) -> Option<isize> {
    let (folder, first) = if number == libc::SYS_execve { (libc::AT_FDCWD, 0) } else { (arguments[0] as i32, 1) };
    let (path, variables) = (arguments[first], arguments[first + 2]);
    let prepare = |state: &mut State| {
        let empty = [ptr::null()];
        let theirs = if variables == 0 { empty.as_ptr() } else { variables as *const *const c_char };
        if !is_readable(path) || !is_readable(theirs as usize) || folder < 0 && folder != libc::AT_FDCWD {
            return None;
        }
        // SAFETY: the kernel would read the same strings, and a descriptor that is not open only fails.
        let (path, folder, mut entries) =
            unsafe { (CStr::from_ptr(path as *const _), BorrowedFd::borrow_raw(folder), strings(theirs)) };
        // A launcher within the run is starting a run of its own.
        if entries.any(|entry| entry.starts_with(handoff::SETTINGS)) {
            return None;
        }
        let ours = match program::obstacle(folder, path).ok()? {
            Some(obstacle) => Err(obstacle.to_string()),
            // SAFETY: as above.
            None => unsafe { state.handoff.as_mut()?.environment(theirs) }.map_err(String::from),
        };
        let obstacle = ours.as_ref().err().cloned();
        state.recorder.message(Message::Exec(Exec { pid: thread::pid(), path: path.to_bytes().to_vec(), obstacle }));
        state.recorder.expect(Ending::Exec);
        Some(ours.ok())
    };
    crate::functions::publish_staged();
    let ours = state::with(prepare)??;
    let exec = |environment: usize| {
        let mut arguments = arguments;
        arguments[first + 2] = environment;
        // SAFETY: the caller's promise.
        unsafe { system_call(number, arguments) }
    };
    // Two more variables must not be what makes an exec fail.
    let error = ours.map(exec).filter(|&error| error != -(libc::E2BIG as isize)).unwrap_or_else(|| exec(variables));
    state::with(|state| {
        state.recorder.expect(Ending::Unknown);
        state.recorder.message(Message::ExecFailed(thread::pid()));
    });
    Some(error)
}
