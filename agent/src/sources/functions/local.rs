//! What the function hooks keep for each thread.

use std::cell::Cell;
use std::mem::MaybeUninit;

use super::off_cpu::Reading;
use super::shadow_stack::{FirstChunk, ShadowStack};
use crate::record::{ReadyRecorder, python};
use crate::subscribe;
use crate::sys::fast_path::Validation;
use crate::sys::lock;
use crate::sys::thread::static_thread_local;

/// What the fast path needs of its thread, found out beforehand.
#[derive(Clone, Copy)]
pub struct Prepared {
    pub recorder: ReadyRecorder,
    pub frames: FirstChunk,
    /// `MIN_DURATION`, in ticks of the CPU's counter.
    pub min_ticks: u64,
}

/// All zeros is a thread that has made no traced call.
pub struct Local {
    pub frames: ShadowStack,
    /// The epoch in which the thread may take the fast path.
    pub validation: Validation,
    /// Initialised while `validation` holds an epoch.
    pub prepared: Cell<MaybeUninit<Prepared>>,
    /// Whether it has turned off the recording of its calls.
    pub is_off: Cell<bool>,
    pub cpu_reading: Reading,
}

static_thread_local!(Local, "inject_functions_local");

/// A cheaper [`is_in_agent`] for the fast path, which may call no function. It can say yes wrongly. While the agent
/// calls the interpreter, it holds the recorder that the fast path would need.
#[inline(always)]
pub fn may_be_in_agent() -> bool {
    lock::may_be_held_here() || subscribe::Local::current().is_in_callback()
}

/// Whether the thread's calls are not the program's, but the agent's or a callback's.
#[inline(always)]
pub fn is_in_agent() -> bool {
    lock::is_held_here() || subscribe::Local::current().is_in_callback() || python::is_asking()
}
