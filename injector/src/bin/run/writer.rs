//! The background writer: a copy of the launcher that stays behind for a daemon.
//!
//! A daemon that has changed its user or root cannot write the trace by itself, and with `--aggregate` somebody has to
//! keep adding up. The writer is not the daemon's child, so the daemon's `wait` never sees it.

use std::io;

use inject_run::launch::watch::Watch;
use trace::folder::Folder;

use crate::descriptors;
use crate::signals::SignalSet;

/// What `ps -e` and `top` call it.
pub const NAME: &std::ffi::CStr = c"inject-writer";

/// Hands `watch` over to a new process, which exits when the last recorded process has. Returns its ID.
///
/// It inherits the launcher's lock on the trace's `folder`. The launcher's other descriptors must be closed already.
pub fn leave_behind(mut watch: Watch<'_>, folder: &Folder) -> io::Result<u32> {
    // SAFETY: the launcher has only one thread until it sums up, so the child may run any code.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => {
            detach();
            let status = watch.follow_to_the_end().is_err();
            drop(watch);
            folder.unlink_live();
            // SAFETY: `_exit` has no precondition. It keeps the child from running the rest of the launcher.
            unsafe { libc::_exit(status.into()) }
        }
        pid => {
            // Dropping it would tell the recorded processes that nobody drains their rings.
            std::mem::forget(watch);
            Ok(pid as u32)
        }
    }
}

/// Lets go of the caller's terminal, stderr and working directory.
fn detach() {
    // A service manager sends SIGTERM to all of a service at once, and the daemon's shutdown is still to be recorded.
    SignalSet::all().mask(libc::SIG_BLOCK);
    let _ = rustix::process::setsid();
    let _ = descriptors::release_stderr();
    let _ = rustix::process::chdir(c"/");
    let _ = rustix::thread::set_name(NAME);
}
