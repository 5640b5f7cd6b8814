//! Prepares for a change of user or root, after which the process may no longer be able to open the trace's files.

use hook::{Call, SystemCall};

use crate::record::ProcessRecorder;
use crate::sys::{foreign, fork, lock, sandbox};

/// The context of a function that has no user among its arguments.
pub const NO_USER: usize = usize::MAX;

/// Provides for the threads and children to come, while the trace's folder is within reach.
pub fn prepare() {
    if foreign::is_native() && !fork::shares_memory() {
        lock::with(|held| {
            ProcessRecorder::get(held).map(|mut recorder| recorder.before_change_of_rights(super::is_launched()))
        });
    }
}

/// The handler of `pivot_root` and `setns`.
pub fn on_change_of_root(_: &SystemCall) -> Option<isize> {
    prepare();
    None
}

/// The handler of libc's functions. The context is the index of the new effective user among the arguments.
pub unsafe extern "C-unwind" fn before_change(call: &Call) -> usize {
    let is_unchanged = |&user: &usize| [u32::MAX, rustix::process::geteuid().as_raw()].contains(&(user as u32));
    if !sandbox::is_confined() && !call.arguments.get(call.context()).is_some_and(is_unchanged) {
        prepare();
    }
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}
