//! Seals the trace as the process exits.

use hook::{Call, SystemCall};
use trace::message::Ending;

use crate::loader;
use crate::record::{self, ProcessRecorder};
use crate::sys::{foreign, fork, lock};

fn seal(status: usize) {
    if !foreign::is_native() {
        return;
    }
    loader::before_exit();
    record::publish_staged();
    // A child that shares its parent's memory has no image, and should not be found with the lock if it is killed.
    if fork::shares_memory() {
        return;
    }
    lock::with(|held| {
        record::generated::save_names(held);
        if let Some(mut recorder) = ProcessRecorder::get(held) {
            recorder.record_residency(true);
            recorder.seal(Ending::Exit(status as u8));
        }
    });
}

pub fn on_exit_group(call: &SystemCall) -> Option<isize> {
    seal(call.arguments[0]);
    None
}

/// The handler of `_exit`, whose own system call cannot be found by its number.
pub unsafe extern "C-unwind" fn on_exit_function(call: &Call) -> usize {
    seal(call.arguments[0]);
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}
