//! Runs deep work on a stack of the agent's, since the program's may have only a few KiB left.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::arch;
use super::thread::keeping_errno;

/// A stack. Any bytes are a valid first value.
#[repr(C, align(16))]
pub struct SideStack<const BYTES: usize>(UnsafeCell<[u8; BYTES]>);

// SAFETY: the bytes are reached only through `run`, whose caller must be the only user.
unsafe impl<const BYTES: usize> Sync for SideStack<BYTES> {}

impl<const BYTES: usize> SideStack<BYTES> {
    pub const fn new() -> Self {
        Self(UnsafeCell::new([0; BYTES]))
    }

    /// Runs `work` on this stack, keeping `errno` and the vector registers. Returns `None` if it panics.
    ///
    /// # Safety
    ///
    /// Nothing else may be using the stack. Signals must be blocked: a handler might need more of it than is left.
    pub unsafe fn run<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let mut work = Some(work);
        let mut result = None;
        let mut guarded =
            || result = keeping_errno(|| work.take().and_then(|work| catch_unwind(AssertUnwindSafe(work)).ok()));
        // SAFETY: the caller has the stack to itself, and `guarded` catches every panic.
        unsafe { arch::on_stack(self.0.get().add(1).cast(), &mut guarded) };
        result
    }
}
