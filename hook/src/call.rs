//! What a handler can do with a [`Call`] on any architecture.

use crate::arch::{FORWARD_BYTES, forward};
use crate::{Call, Thunk};

/// Where the program was when it entered a hook: what it takes to unwind its stack.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    /// The address that it goes on at.
    pub return_address: usize,
    /// Its stack pointer there.
    pub stack_pointer: usize,
    /// Where its frame pointer is saved: on the same stack, further in.
    pub frame_pointer_slot: usize,
}

impl Call {
    /// The [`Hook::context`](crate::Hook::context).
    #[inline(always)]
    pub fn context(&self) -> usize {
        self.listener.context
    }

    /// Where the call came from.
    #[inline(always)]
    pub fn caller(&self) -> Registers {
        let stack_pointer = std::ptr::from_ref(self) as usize + size_of::<Self>();
        Registers {
            return_address: self.return_address.get(),
            stack_pointer,
            frame_pointer_slot: &raw const self.frame_pointer as usize,
        }
    }

    /// The address in the program that it will return to, through whatever listeners and thunks.
    pub fn origin(&self) -> usize {
        let Registers { mut return_address, stack_pointer, .. } = self.caller();
        if return_address.wrapping_sub(forward as *const () as usize) < FORWARD_BYTES {
            // SAFETY: it comes from `forward`, which keeps a copy there.
            return_address = unsafe { *((stack_pointer + 8) as *const usize) };
        }
        Thunk::returned_to(return_address).map_or(return_address, Thunk::return_address)
    }

    /// Has the function return elsewhere.
    ///
    /// # Safety
    ///
    /// The code there must go on as the caller would.
    #[inline(always)]
    pub unsafe fn return_to(&self, address: usize) {
        self.return_address.set(address);
    }

    /// Makes the call, with the same arguments.
    ///
    /// # Safety
    ///
    /// It does whatever the function does, and the function must take at most six arguments.
    #[inline(always)]
    pub unsafe fn forward(&self) -> usize {
        // SAFETY: the caller's promise.
        unsafe { forward(self) }
    }

    /// Makes the call, with other arguments.
    ///
    /// # Safety
    ///
    /// As for [`Call::forward`], and the function must be able to take them.
    pub unsafe fn forward_with(&self, arguments: [usize; 6]) -> usize {
        let mut changed = self.clone();
        changed.arguments = arguments;
        // SAFETY: the caller's promise.
        unsafe { forward(&changed) }
    }
}
