//! What an inline patch or a hooked import leads to.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::FastPath;
use crate::arch::{self, Call};
use crate::gate::Gate;

/// Runs in place of a function whose arguments and result are integers or pointers. It reaches the
/// function through [`Call::forward`].
///
/// An exception from the function passes through it. The handler must have nothing to drop then, because the
/// unwinder at work may be a private copy in the program, which cannot run our clean-up code.
pub type Handler = unsafe extern "C-unwind" fn(&Call) -> usize;

/// Which registers the function's callers rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preserve {
    /// The registers that the calling convention promises.
    Convention,
    /// Any register: a compiler that sees both caller and callee keeps values in those that the callee does not use.
    Everything,
    /// Any register, and the stack as it is, so the function may have any signature. The handler does not forward:
    /// it runs first, and returns 0 or the [`Thunk::entry`](crate::Thunk::entry) to call the function through.
    Frame,
}

/// A handler, and how to call it.
#[derive(Clone, Copy, Debug)]
pub struct Hook {
    /// What to run.
    pub handler: Handler,
    /// A value that the handler gets from [`Call::context`].
    pub context: usize,
    /// Which registers to save around the handler.
    pub preserve: Preserve,
    /// What to try before the vector registers are saved. Unused with [`Preserve::Convention`], which saves none.
    pub fast_path: FastPath,
    /// Which calls may skip the handler, if it is the first of a patch. Only [`Gate::Unmarked`] preserves more registers
    /// than the convention asks.
    pub gate: Option<Gate>,
}

impl Hook {
    /// A hook for callers that keep to the calling convention.
    pub fn new(handler: Handler, context: usize) -> Self {
        Self { handler, context, preserve: Preserve::Convention, fast_path: FastPath::default(), gate: None }
    }
}

/// An installed hook. It is never freed, since a thread may be in it at any time.
#[repr(C)]
pub struct Listener {
    /// The code that [`Call::forward`] goes on to: the next listener's stub, or the function.
    pub(crate) next: AtomicUsize,
    pub(crate) handler: AtomicUsize,
    pub(crate) context: usize,
    /// For an import, the address of its slot, from which aarch64's lazy binding tells which function to look up.
    pub(crate) slot: AtomicUsize,
    pub(crate) fast_path: FastPath,
}

impl Listener {
    /// A listener for [`Thunk`](crate::Thunk)s to lead to. The handler must return [`Call::result`].
    pub fn for_returns(Hook { handler, context, fast_path, .. }: Hook) -> Self {
        let handler = AtomicUsize::new(handler as usize);
        Self { next: AtomicUsize::new(0), handler, context, slot: AtomicUsize::new(0), fast_path }
    }

    /// The [`Hook::context`].
    #[inline(always)]
    pub fn context(&self) -> usize {
        self.context
    }

    /// The code that does what the function does, without entering this listener.
    #[inline(always)]
    pub fn next(&self) -> usize {
        self.next.load(Acquire)
    }

    /// Sends calls on to other code.
    ///
    /// # Safety
    ///
    /// `code` must do all that the function's callers rely on.
    pub unsafe fn set_next(&self, code: usize) {
        self.next.store(code, Release);
    }

    pub(crate) fn leak(hook: Hook, next: usize) -> &'static Self {
        Box::leak(Box::new(Self { next: AtomicUsize::new(next), ..Self::for_returns(hook) }))
    }

    /// Makes later calls skip a handler that forwards. The patch stays, since another patcher may have written over it.
    pub fn detach(&self) {
        self.handler.store(arch::forward as Handler as usize, Release);
    }
}

static ON_UNWIND: OnceLock<fn()> = OnceLock::new();

/// Registers `notify` to run whenever an exception or a cancellation leaves a handler. Only the first one is kept.
pub fn on_unwind(notify: fn()) {
    let _ = ON_UNWIND.set(notify);
}

/// A personality routine that calls `notify` as its frame is left. It never touches the unwinder's state.
pub(crate) fn notify_of_unwinding(notify: &OnceLock<fn()>, actions: c_int) -> c_int {
    const CLEANUP_PHASE: c_int = 2;
    const CONTINUE_UNWIND: c_int = 8;
    if let Some(notify) = notify.get().filter(|_| actions & CLEANUP_PHASE != 0) {
        notify();
    }
    CONTINUE_UNWIND
}

/// The personality routine of the frame that calls every handler.
pub(crate) extern "C" fn personality(_version: c_int, actions: c_int) -> c_int {
    notify_of_unwinding(&ON_UNWIND, actions)
}
