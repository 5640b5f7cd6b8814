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
/// An exception from the function passes through it. It must have nothing to drop then, because the
/// unwinder at work may be a private copy in the program, which cannot run our clean-up code.
pub type Handler = unsafe extern "C-unwind" fn(&Call) -> usize;

/// Which registers the function's callers rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preserve {
    /// Those that the calling convention promises.
    Convention,
    /// Any: a compiler that sees both caller and callee keeps values wherever the callee leaves them alone.
    Everything,
    /// Any, and the stack as it is, so the function may have any signature. The handler does not forward:
    /// it runs first, and returns 0 or the [`Thunk::entry`](crate::Thunk::entry) to call the function through.
    Frame,
}

/// A handler, and how to call it.
#[derive(Clone, Copy, Debug)]
pub struct Hook {
    /// What to run.
    pub handler: Handler,
    /// A value for it, which it gets from [`Call::context`].
    pub context: usize,
    /// What to keep from it.
    pub preserve: Preserve,
    /// What to try first, where more is kept than the convention asks.
    pub fast_path: FastPath,
    /// Which calls may pass it by, if it is the first listener of a patch. Only [`Gate::Unmarked`] keeps more registers
    /// than the convention asks.
    pub gate: Option<Gate>,
}

impl Hook {
    /// One for callers that keep to the calling convention.
    pub fn new(handler: Handler, context: usize) -> Self {
        Self { handler, context, preserve: Preserve::Convention, fast_path: FastPath::default(), gate: None }
    }
}

/// A hook in place. It lasts for ever, since a thread may be in it at any time.
#[repr(C)]
pub struct Listener {
    /// The code that [`Call::forward`] goes on to: the next listener's relay, or the function.
    pub(crate) next: AtomicUsize,
    pub(crate) handler: AtomicUsize,
    pub(crate) context: usize,
    /// For an import, its slot. That is how aarch64's loader tells which function to look up.
    pub(crate) slot: AtomicUsize,
    pub(crate) fast_path: FastPath,
}

impl Listener {
    /// One for [`Thunk`](crate::Thunk)s to lead to. The handler must return [`Call::result`].
    pub fn for_returns(Hook { handler, context, fast_path, .. }: Hook) -> Self {
        let (next, slot) = Default::default();
        Self { next, handler: AtomicUsize::new(handler as usize), context, slot, fast_path }
    }

    /// Its [`Hook::context`].
    #[inline(always)]
    pub fn context(&self) -> usize {
        self.context
    }

    /// The code that does what the function does, with no regard to this listener.
    #[inline(always)]
    pub fn next(&self) -> usize {
        self.next.load(Acquire)
    }

    /// Sends calls on to other code.
    ///
    /// # Safety
    ///
    /// That must do all that the function's callers rely on.
    pub unsafe fn set_next(&self, code: usize) {
        self.next.store(code, Release);
    }

    pub(crate) fn leak(hook: Hook, next: usize) -> &'static Self {
        Box::leak(Box::new(Self { next: AtomicUsize::new(next), ..Self::for_returns(hook) }))
    }

    /// Lets later calls pass by a handler that forwards. No bytes are restored: they may no longer be ours.
    pub fn detach(&self) {
        self.handler.store(arch::forward as Handler as usize, Release);
    }
}

static ON_UNWIND: OnceLock<fn()> = OnceLock::new();

/// Has `notify` called whenever an exception or a cancellation leaves a handler. Only the first call counts.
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

/// That of the frame below every handler.
pub(crate) extern "C" fn personality(_version: c_int, actions: c_int) -> c_int {
    notify_of_unwinding(&ON_UNWIND, actions)
}
