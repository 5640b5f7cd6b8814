//! Which allocator call a thread is in.
//!
//! That tells the program's calls from those that an allocator makes to serve them, as `operator new` calls `malloc`, and
//! `malloc` calls `mmap`. Of nested heap calls only the outermost is an event, and a mapping within one is the allocator's.

use std::ops::Range;
use std::ptr;

use hook::Call;
use trace::record::Events;

use super::Local;
use super::own_stack::{self, PAGE_BYTES};
use crate::sys::arch::SIGNAL_FRAME_BYTES;
use crate::sys::settings::settings;

/// The outermost allocator call that a thread is in. All zeros is none.
#[derive(Clone, Copy)]
pub struct Scope {
    call: *const Call,
    /// Tells whether the frame at `call` is still that call's: a signal handler may have left it by `longjmp`.
    return_address: usize,
    /// The frame of the innermost hooked call that serves it, or its own.
    innermost_frame: usize,
    /// The addresses of the module that defines that call's function.
    innermost_module: Option<&'static Range<usize>>,
}

impl Scope {
    pub const NONE: Self = Self { call: ptr::null(), return_address: 0, innermost_frame: 0, innermost_module: None };

    /// The scope of an outermost call to a function in `module`.
    #[inline(always)]
    pub fn of(call: &Call, module: &'static Range<usize>) -> Self {
        Self { call, return_address: call.caller().return_address, ..Self::NONE }.enter_nested(call, module)
    }

    /// This scope while `inner`, a call to a function in `module`, serves it.
    #[inline(always)]
    pub fn enter_nested(self, inner: &Call, module: &'static Range<usize>) -> Self {
        Self { innermost_frame: ptr::from_ref(inner) as usize, innermost_module: Some(module), ..self }
    }

    /// Undoes [`Scope::enter_nested`], given the scope from `before` it.
    #[inline(always)]
    pub fn leave_nested(self, before: Self) -> Self {
        Self { innermost_frame: before.innermost_frame, innermost_module: before.innermost_module, ..self }
    }

    #[inline(always)]
    pub fn is_none(self) -> bool {
        self.call.is_null()
    }

    #[inline(always)]
    pub fn is(self, call: &Call) -> bool {
        ptr::eq(self.call, call)
    }

    /// The scope's call, if that is still under way further out on the stack than `stack_pointer`.
    #[inline(always)]
    pub fn call_around<'a>(self, stack_pointer: usize) -> Option<&'a Call> {
        let address = Some(self.call as usize).filter(|&address| address >= stack_pointer)?;
        // The frame may be on a stack that has been unmapped since.
        let is_on_this_stack = ((address + size_of::<Call>() - 1) ^ stack_pointer) < PAGE_BYTES
            || own_stack::around(stack_pointer).is_some_and(|own| address < own.end);
        // SAFETY: the frame is readable, and only its return address is looked at until that has matched.
        let call =
            (is_on_this_stack || hook::is_readable(address + size_of::<Call>() - 1)).then(|| unsafe { &*self.call })?;
        (call.caller().return_address == self.return_address).then_some(call)
    }

    /// The call that `inner` is made to serve, if there is one.
    #[inline(always)]
    pub fn served_by<'a>(self, inner: &Call) -> Option<&'a Call> {
        let here = ptr::from_ref(inner) as usize;
        let outer = self.call_around(here)?;
        // A call from far down the stack, and from other code than the allocator's, is a signal handler's or a callback's.
        let is_near = self.innermost_frame.wrapping_sub(here) < SIGNAL_FRAME_BYTES;
        (is_near || self.innermost_module?.contains(&inner.origin())).then_some(outer)
    }
}

/// Whether the calling thread's code at `stack_pointer` runs within a call to an allocator.
pub fn is_in_allocator(stack_pointer: usize) -> bool {
    Local::current().allocator_scope.get().call_around(stack_pointer).is_some()
}

/// Whether sampling's gates let calls to libc's allocator pass the hooks.
pub fn has_gates() -> bool {
    settings().is_some_and(|settings| settings.sample_bytes != 0 && settings.malloc_hooks)
}

/// Whether a call to libc's allocator may have no scope: it passed a gate, or the heap is not hooked in full.
pub fn may_miss_libc_calls() -> bool {
    has_gates() || settings().is_some_and(|settings| !settings.malloc_hooks || !settings.events.contains(Events::HEAP))
}
