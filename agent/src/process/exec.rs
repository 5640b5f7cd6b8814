//! Takes the agent along into the next program, whatever environment that is given.
//!
//! This may run in a `vfork` child, whose memory is its parent's. So nothing is held during the exec,
//! and the new environment belongs to the thread, which reuses it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::ptr;

use hook::{is_readable, system_call};
use rustix::fd::BorrowedFd;
use rustix::fs::{self, Access, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use trace::folder::Folder;
use trace::handoff::{self, Sender};
use trace::message::{Ending, Exec, Message};
use trace::settings::Settings;

use crate::environment::strings;
use crate::state::{self, State};
use crate::thread::{self, Thread};

/// What the next program needs to go on with the trace.
pub struct Handoff {
    agent: CString,
    settings: CString,
    /// By [`Thread::key`]: the `LD_PRELOAD` entry and the array of the thread's latest exec.
    environments: BTreeMap<usize, (CString, Vec<*const c_char>)>,
}

impl Handoff {
    pub fn new(settings: &Settings, folder: &Folder) -> Self {
        let settings = handoff::settings_entry(Sender::Agent, settings, folder);
        Self { agent: CString::default(), settings, environments: BTreeMap::new() }
    }

    pub fn agent_is_at(&mut self, path: &[u8]) {
        self.agent = CString::new(path).unwrap_or_default();
    }

    /// `theirs` with the handoff added, unless the loader would complain of it.
    ///
    /// # Safety
    ///
    /// `theirs` must be a null-terminated array of strings.
    unsafe fn environment(&mut self, theirs: *const *const c_char) -> Option<usize> {
        let splits = self.agent.as_bytes().iter().any(|byte| b" :".contains(byte));
        if splits || fs::access(&self.agent, Access::READ_OK).is_err() {
            return None;
        }
        // SAFETY: the caller's promise.
        let entries = || unsafe { strings(theirs) };
        let preloaded = entries().filter_map(|entry| entry.strip_prefix(handoff::PRELOAD)).last();
        let (preload, array) = self.environments.entry(Thread::current().key()).or_default();
        *preload = handoff::preload_entry(self.agent.as_bytes(), preloaded);
        array.clear();
        array.try_reserve(entries().count() + 3).ok()?;
        array.extend(entries().map(|entry| entry.as_ptr().cast()).chain([
            preload.as_ptr(),
            self.settings.as_ptr(),
            ptr::null(),
        ]));
        Some(array.as_ptr() as usize)
    }
}

/// Whether a program is for another architecture, whose loader would complain of the agent.
/// Fails if there is no such program.
fn is_foreign(folder: BorrowedFd<'_>, path: &CStr) -> Result<bool, Errno> {
    let mut header = [0; 20];
    if path.is_empty() {
        let _ = rustix::io::pread(folder, &mut header, 0);
    } else if FileType::from_raw_mode(fs::statat(folder, path, AtFlags::empty())?.st_mode).is_file()
        && let Ok(file) = fs::openat(folder, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
    {
        let _ = rustix::io::read(file, &mut header);
    }
    Ok(header.starts_with(b"\x7fELF") && (header[4] != libc::ELFCLASS64 || header[18..] != hook::MACHINE.to_ne_bytes()))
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
        let foreign = is_foreign(folder, path).ok()?;
        state.recorder.message(Message::Exec(Exec { pid: thread::pid(), path: path.to_bytes().to_vec() }));
        state.recorder.expect(Ending::Exec);
        // SAFETY: as above.
        Some(if foreign { None } else { unsafe { state.handoff.environment(theirs) } })
    };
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
