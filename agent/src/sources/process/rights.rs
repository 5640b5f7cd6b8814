//! Prepares for a change of user or root, after which the process may no longer be able to open the trace's files.

use hook::Call;

use crate::record::ProcessRecorder;
use crate::sys::{foreign, fork, lock};

/// The context of a function that has no user among its arguments.
pub const NO_USER: usize = usize::MAX;

/// The context is the index of the new effective user among the arguments.
pub unsafe extern "C-unwind" fn before_change(call: &Call) -> usize {
    let is_unchanged = |&user: &usize| [u32::MAX, rustix::process::geteuid().as_raw()].contains(&(user as u32));
    if foreign::is_native() && !fork::shares_memory() && !call.arguments.get(call.context()).is_some_and(is_unchanged) {
        lock::with(|held| {
            ProcessRecorder::get(held).map(|mut recorder| recorder.before_change_of_rights(super::is_launched()))
        });
    }
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}
