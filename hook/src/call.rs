//! What a handler can do with a [`Call`] on any architecture.

use crate::arch::{FORWARD_BYTES, forward};
use crate::{Call, Thunk};

/// Where the program was when it entered a hook: all that is needed to unwind its stack.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    /// The address at which the program will continue.
    pub return_address: usize,
    /// The stack pointer at that address.
    pub stack_pointer: usize,
    /// Where the frame pointer is saved: on the same stack, below `stack_pointer`.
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

    /// The address in the program that the call will return to, past any other listeners and thunks.
    pub fn origin(&self) -> usize {
        let Registers { mut return_address, stack_pointer, .. } = self.caller();
        if return_address.wrapping_sub(forward as *const () as usize) < FORWARD_BYTES {
            // SAFETY: the call comes from `forward`, which keeps the original return address in this word of its frame.
            return_address = unsafe { *((stack_pointer + 8) as *const usize) };
        }
        Thunk::returned_to(return_address).map_or(return_address, Thunk::return_address)
    }

    /// Makes the function return to another address.
    ///
    /// # Safety
    ///
    /// The code at `address` must continue as the caller would.
    #[inline(always)]
    pub unsafe fn return_to(&self, address: usize) {
        self.return_address.set(address);
    }

    /// Makes the call, with the same arguments.
    ///
    /// # Safety
    ///
    /// Whatever the function requires must hold, and the function must take at most six arguments.
    #[inline(always)]
    pub unsafe fn forward(&self) -> usize {
        // SAFETY: the function gets the registers that its caller set, and takes nothing on the stack.
        unsafe { forward(self) }
    }

    /// Makes the call, with other arguments.
    ///
    /// # Safety
    ///
    /// As for [`Call::forward`], and the function must be able to take these arguments.
    pub unsafe fn forward_with(&self, arguments: [usize; 6]) -> usize {
        let mut changed = self.clone();
        changed.arguments = arguments;
        // SAFETY: the function accepts these arguments, and takes nothing on the stack.
        unsafe { forward(&changed) }
    }
}
