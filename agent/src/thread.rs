//! What the agent keeps for each thread. It needs no set-up and no clean-up, so it works from a
//! thread's first instruction to its last.

use std::cell::Cell;

use crate::functions::{Admission, Frames, vampir};
use crate::heap::{PutOff, Sampler, Scope};
use crate::hub::ThreadHub;
use crate::recording::ThreadLanes;

/// All zeros is a thread that the agent has not met.
pub struct Thread {
    pub lanes: ThreadLanes,
    pub hub: ThreadHub,
    pub frames: Frames,
    pub admission: Admission,
    /// Whether it has turned off the recording of its calls.
    pub calls_off: Cell<bool>,
    pub vampir: vampir::Own,
    /// The frees that its callbacks have put off.
    pub put_off: PutOff,
    /// Whether it is making the frees that callbacks have put off.
    pub catching_up: Cell<bool>,
    /// The allocator call that it is in.
    pub scope: Cell<Scope>,
    pub sampler: Sampler,
    pub gpu_scope: Cell<crate::gpu::Scope>,
    /// Identifies the mapping call that an import hook is recording.
    pub imported_call: Cell<[usize; 4]>,
    /// Whether the loader has mapped something for it since it last looked for new modules.
    pub loading: Cell<bool>,
    /// Whether it is inside `state::with`.
    pub has_state: Cell<bool>,
}

impl Thread {
    /// The calling thread's. The reference cannot leave the thread, as `Thread` is not `Sync`.
    #[inline(always)]
    pub fn current() -> &'static Self {
        // SAFETY: the block lasts as long as the thread, and zeros are a valid `Thread`.
        unsafe { &*crate::arch::thread_block() }
    }

    /// Tells it from every other live thread, without a system call.
    pub fn key(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }
}

/// The kernel's name for the calling thread.
pub fn tid() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

/// The kernel's name for the calling process.
pub fn pid() -> u32 {
    rustix::process::getpid().as_raw_pid() as u32
}
