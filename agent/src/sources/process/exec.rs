//! Takes the agent along into the next program, whatever environment that is given.
//!
//! This may run in a `vfork` child, whose memory is its parent's. So nothing is held during the exec,
//! and the new environment belongs to the thread, which reuses it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::ptr;

use hook::{SystemCall, is_readable, system_call};
use protocol::handoff::{self, Sender};
use protocol::program;
use protocol::settings::Settings;
use rustix::fd::BorrowedFd;
use rustix::fs::{self, Access};
use trace::folder::Folder;
use trace::message::{Ending, Exec, Message};

use crate::record::modules::modules;
use crate::record::{self, ProcessRecorder};
use crate::sys::environment::strings;
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::thread;

/// `None` if there is no trace to go on with.
static HANDOFF: Guarded<Option<Handoff>> = Guarded::new(None);

/// What the next program needs to go on with the trace.
struct Handoff {
    /// Whether a launcher began the run.
    is_launched: bool,
    /// The environment entry with the settings.
    settings: CString,
    /// By [`thread::key`]: the `LD_PRELOAD` entry and the array of the thread's latest exec.
    environments: BTreeMap<usize, (CString, Vec<*const c_char>)>,
}

/// Has each program that this process runs recorded with these settings, into this folder.
pub fn set_handoff(held: Held<'_>, settings: &Settings, folder: &Folder, is_launched: bool) {
    let sender = if is_launched { Sender::LaunchedAgent } else { Sender::Agent };
    let settings = handoff::settings_entry(sender, settings, folder);
    *HANDOFF.borrow_mut(held) = Some(Handoff { is_launched, settings, environments: BTreeMap::new() });
}

/// Whether a launcher began the run.
pub fn is_launched(held: Held<'_>) -> bool {
    HANDOFF.borrow(held).as_ref().is_some_and(|handoff| handoff.is_launched)
}

fn set_ending(held: Held<'_>, ending: Ending) {
    if let Some(recorder) = ProcessRecorder::get(held) {
        recorder.set_ending(ending);
    }
}

impl Handoff {
    /// `theirs` with the handoff added, or why the loader would show it to the user.
    ///
    /// # Safety
    ///
    /// `theirs` must be a null-terminated array of strings.
    unsafe fn environment(&mut self, held: Held<'_>, theirs: *const *const c_char) -> Result<usize, &'static str> {
        let modules = modules(held);
        let agent = modules.iter().find(|loaded| loaded.is_agent).map_or(&[][..], |loaded| &loaded.description.path);
        if !handoff::can_preload(agent) || fs::access(agent, Access::READ_OK).is_err() {
            return Err("the agent's file was out of its reach");
        }
        // SAFETY: `theirs` is a null-terminated array of strings.
        let entries = || unsafe { strings(theirs) };
        if entries().any(|entry| entry.starts_with(b"LD_TRACE_LOADED_OBJECTS=")) {
            return Err("the loader only listed its libraries, as for ldd");
        }
        let preloaded = entries().filter_map(|entry| entry.strip_prefix(handoff::PRELOAD)).last();
        let (preload, array) = self.environments.entry(thread::key()).or_default();
        *preload = handoff::preload_entry(agent, preloaded);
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
pub unsafe fn on_exec(call: &SystemCall) -> Option<isize> {
    let number = call.number();
    let arguments = call.arguments;
    let (folder, first) = if number == libc::SYS_execve { (libc::AT_FDCWD, 0) } else { (arguments[0] as i32, 1) };
    let path = arguments[first];
    let variables = arguments[first + 2];
    let prepare = |held: Held<'_>| {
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
            // SAFETY: the kernel would read the same array of strings.
            None => unsafe { HANDOFF.borrow_mut(held).as_mut()?.environment(held, theirs) }.map_err(String::from),
        };
        let obstacle = ours.as_ref().err().cloned();
        record::message(held, Message::Exec(Exec { pid: thread::pid(), path: path.to_bytes().to_vec(), obstacle }));
        set_ending(held, Ending::Exec);
        Some(ours.ok())
    };
    record::publish_staged();
    let ours = lock::with(prepare)??;
    let exec = |environment: usize| {
        let mut arguments = arguments;
        arguments[first + 2] = environment;
        // SAFETY: the program was about to make this call, and the environment is its own or a valid array.
        unsafe { system_call(number, arguments) }
    };
    // Two more variables must not be what makes an exec fail.
    let error = ours.map(exec).filter(|&error| error != -(libc::E2BIG as isize)).unwrap_or_else(|| exec(variables));
    lock::with(|held| {
        set_ending(held, Ending::Unknown);
        record::message(held, Message::ExecFailed(thread::pid()));
    });
    Some(error)
}
