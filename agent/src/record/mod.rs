//! Gets events into the trace.
//!
//! A hook claims a [`ThreadRecorder`] of its thread's, captures its call [`stack`] with any [`python`] frames, and pushes a record into the
//! recorder's ring. That takes no lock and makes no system call. Rare records, such as a module's, go
//! through the [`ProcessRecorder`], under the agent's lock.

mod access;
pub mod allocator_scope;
mod call_names;
mod claim;
pub mod debug_files;
mod frame_list;
pub mod generated;
mod image;
pub mod modules;
pub mod own_stack;
mod pool;
mod process_recorder;
pub mod python;
pub mod sample;
pub mod saved_modules;
pub mod scan;
pub mod stack;
mod stack_ids;
pub mod thread_names;
mod thread_recorder;
mod writer;

pub use self::call_names::CallNames;
pub use self::claim::{
    Local, ReadyRecorder, publish_staged, with_recorder, with_recorder_for_call, with_recorder_for_release,
};
pub use self::image::{count_foreign, count_lost, is_on};
pub use self::own_stack::set_stack_limit;
pub use self::process_recorder::{ProcessRecorder, mark_incomplete, message};
pub use self::thread_recorder::ThreadRecorder;
pub use self::writer::stop_reading_counter;
use crate::sys::lock::Held;

/// Leaves the parent's rings to the parent, and begins a forked child's own files with what it has inherited.
pub fn after_fork(held: Held<'_>) {
    if let Some(mut recorder) = ProcessRecorder::get(held) {
        recorder.begin_child();
    }
    stack_ids::forget_stacks();
    python::after_fork();
    modules::record_all(held);
    generated::after_fork(held);
}
