//! Runs deep work where it cannot harm the program: on a stack of the agent's, with signals blocked,
//! `errno` and the vector registers kept, and panics caught.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hook::system_call;

/// A stack. Any bytes will do as its first value.
#[repr(C, align(16))]
pub struct Stack<const BYTES: usize>(UnsafeCell<[u8; BYTES]>);

// SAFETY: `run` makes its caller promise to be the only user.
unsafe impl<const BYTES: usize> Sync for Stack<BYTES> {}

impl<const BYTES: usize> Stack<BYTES> {
    pub const fn new() -> Self {
        Self(UnsafeCell::new([0; BYTES]))
    }

    /// Runs `work` on it. Returns `None` if that panics.
    ///
    /// # Safety
    ///
    /// Nothing else may be using the stack. Signals must be blocked: a handler might need more of it.
    pub unsafe fn run<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let (mut work, mut result) = (Some(work), None);
        let mut guarded = || {
            // SAFETY: it points to this thread's `errno`.
            let (errno, saved) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
            result = work.take().and_then(|work| catch_unwind(AssertUnwindSafe(work)).ok());
            // SAFETY: as above.
            unsafe { *errno = saved };
        };
        // SAFETY: the stack is ours alone, and `guarded` does not unwind.
        unsafe { crate::arch::on_stack(self.0.get().add(1).cast(), &mut guarded) };
        result
    }
}

/// Runs `work` with every signal blocked, libc's own too.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let swap_mask = |mask: u64| {
        let mut old = 0u64;
        let arguments = [libc::SIG_SETMASK as usize, &raw const mask as usize, &raw mut old as usize, 8, 0, 0];
        // SAFETY: both masks are there for the length of the call.
        unsafe { system_call(libc::SYS_rt_sigprocmask, arguments) };
        old
    };
    let old = swap_mask(u64::MAX);
    let result = work();
    swap_mask(old);
    result
}
