//! Seals the trace as the process exits.

use hook::{Call, SystemCall};
use trace::message::Ending;

use crate::loader;
use crate::record::{self, ProcessRecorder};
use crate::sys::lock;

fn seal(status: usize) {
    loader::before_exit();
    record::publish_staged();
    lock::with(|held| {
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
