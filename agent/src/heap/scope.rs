//! Tells the program's calls from those that an allocator makes to serve them, as `operator new`
//! calls `malloc`. Only the outermost is an event.

use std::ptr;

use hook::Call;

use super::target::Target;
use crate::arch::SIGNAL_FRAME_BYTES;
use crate::thread::Thread;

/// The outermost allocator call that a thread is in. All zeros is none.
#[derive(Clone, Copy)]
pub struct Scope {
    call: *const Call,
    /// To know the frame again: a signal handler may have left it by `longjmp`.
    return_address: usize,
    /// The frame and function of the innermost hooked call that serves it, or its own.
    innermost: (usize, Option<&'static Target>),
}

impl Scope {
    pub const NONE: Self = Self { call: ptr::null(), return_address: 0, innermost: (0, None) };

    #[inline(always)]
    pub fn of(call: &Call) -> Self {
        Self { call, return_address: call.caller().return_address, ..Self::NONE }.down_to(call)
    }

    /// The same, while `inner` serves it.
    #[inline(always)]
    pub fn down_to(self, inner: &Call) -> Self {
        Self { innermost: (ptr::from_ref(inner) as usize, Some(Target::of(inner))), ..self }
    }

    /// Undoes [`Scope::down_to`].
    #[inline(always)]
    pub fn back_up_to(self, before: Self) -> Self {
        Self { innermost: before.innermost, ..self }
    }

    #[inline(always)]
    pub fn is_none(self) -> bool {
        self.call.is_null()
    }

    #[inline(always)]
    pub fn is(self, call: &Call) -> bool {
        ptr::eq(self.call, call)
    }

    /// Its call, if that is still under way further out on the stack than `stack_pointer`.
    #[inline(always)]
    pub fn around<'a>(self, stack_pointer: usize) -> Option<&'a Call> {
        let distance = (self.call as usize).checked_sub(stack_pointer)?;
        // A frame in the next page or two is on this stack. One further off may be on a stack that is gone.
        // SAFETY: it is readable, and only its return address is looked at until that has matched.
        let call = (distance < 8192 || hook::is_readable(self.call as usize)).then(|| unsafe { &*self.call })?;
        (call.caller().return_address == self.return_address).then_some(call)
    }

    /// The call that `inner` is made to serve, if there is one.
    #[inline(always)]
    pub fn served_by<'a>(self, inner: &Call) -> Option<&'a Call> {
        let (here, (last_frame, last_target)) = (ptr::from_ref(inner) as usize, self.innermost);
        let outer = self.around(here)?;
        // Far down, and from other code than the allocator's: that is a signal handler or a callback.
        (last_frame.wrapping_sub(here) < SIGNAL_FRAME_BYTES || last_target?.module.contains(&inner.origin()))
            .then_some(outer)
    }
}

/// Whether the code at `stack_pointer` runs within a call to an allocator.
pub fn in_allocator(thread: &Thread, stack_pointer: usize) -> bool {
    thread.scope.get().around(stack_pointer).is_some()
}
