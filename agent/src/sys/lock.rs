//! The agent's one lock. It guards all that changes rarely: each module keeps its part in a [`Guarded`] static.
//!
//! The holder has signals blocked and calls nothing of the program's. So whoever waits for the lock gets it, whatever
//! locks of the program's it holds itself.

use std::cell::{Ref, RefCell, RefMut};
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use super::robust_futex::{is_held_here, may_be_held_here, prepare_to_share};
use super::side_stack::SideStack;
use super::thread::without_signals;
use super::{arch, fast_path, foreign, fork, memory, own_pages, robust_futex};

/// Proof that the calling thread holds the lock, and is on the agent's stack.
#[derive(Clone, Copy)]
pub struct Held<'a>(PhantomData<&'a *const ()>);

#[cfg(test)]
impl Held<'_> {
    /// For a unit test that is the only one to use the guarded values that it reaches.
    pub fn assumed() -> Self {
        Self(PhantomData)
    }
}

/// A value that only the lock's holder can reach.
pub struct Guarded<T>(RefCell<T>);

// SAFETY: each borrow needs a `Held`, which cannot leave the holder's thread or outlast its hold. What the agent keeps
// in these is plain data and pointers to its own memory, none of it tied to a thread.
unsafe impl<T> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    pub fn borrow<'a>(&'static self, _: Held<'a>) -> Ref<'a, T> {
        self.0.borrow()
    }

    pub fn borrow_mut<'a>(&'static self, _: Held<'a>) -> RefMut<'a, T> {
        self.0.borrow_mut()
    }
}

/// What the layers above do when the lock finds something out.
pub struct Callbacks {
    /// The process is a forked child, and has just been given an image of its own.
    pub after_fork: fn(Held<'_>),
    /// Work was not done, because the guarded state cannot be trusted.
    pub on_failure: fn(),
}

/// Set when the agent first tries to start. Until then nothing is shared, and the lock is not taken.
static CALLBACKS: OnceLock<Callbacks> = OnceLock::new();
static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static STACK: SideStack<{ 512 << 10 }> = SideStack::new();
/// Stays set if a change was left half made: by a panic, by a thread that a fork left behind, or by a holder that died.
static IS_CHANGING: AtomicBool = AtomicBool::new(false);

/// Runs short work, such as an allocation, under the lock and on the caller's own stack. The thread may hold the
/// lock already.
pub fn hold<T>(work: impl FnOnce() -> T) -> T {
    if CALLBACKS.get().is_none() || is_held_here() {
        return work();
    }
    without_signals(|| {
        if !robust_futex::acquire() {
            memory::recover();
            IS_CHANGING.store(true, Relaxed);
        } else if fork::lacks_image() {
            memory::recover();
        }
        let result = work();
        robust_futex::release();
        result
    })
}

fn on_side_stack<T>(work: impl FnOnce(Held<'_>) -> Option<T>) -> Option<T> {
    let callbacks = CALLBACKS.get().filter(|_| foreign::is_native() && !is_held_here())?;
    hold(|| {
        let finished = match IS_CHANGING.swap(true, Relaxed) {
            // SAFETY: only the lock's holder uses the stack, it was not the holder before, and signals are blocked.
            false => unsafe { STACK.run(|| work(Held(PhantomData))) },
            true => None,
        };
        match finished {
            Some(_) => IS_CHANGING.store(false, Relaxed),
            None => (callbacks.on_failure)(),
        }
        finished.flatten()
    })
}

/// Runs `work` with the guarded state, on the agent's stack. Returns `None` if the agent is not running, if this thread
/// is foreign or holds the lock already, or if the agent has failed, which the trace then says.
pub fn with<T>(work: impl FnOnce(Held<'_>) -> T) -> Option<T> {
    on_side_stack(|held| {
        IS_RUNNING.load(Relaxed).then(|| {
            if fork::is_new_child() {
                begin_child(held);
            }
            work(held)
        })
    })
}

/// Starts the agent, unless it is running. `prepare` may decline by returning false; otherwise `install` runs next.
pub fn start(callbacks: Callbacks, prepare: impl FnOnce(Held<'_>) -> bool, install: impl FnOnce(Held<'_>)) {
    if CALLBACKS.get().is_none() {
        arch::learn_native_threads();
        hook::on_stub_memory(own_pages::add);
        fork::watch();
        let _ = CALLBACKS.set(callbacks);
    }
    on_side_stack(|held| {
        (!IS_RUNNING.load(Relaxed) && prepare(held)).then(|| {
            fork::begin_image();
            fast_path::invalidate();
            IS_RUNNING.store(true, Relaxed);
            install(held);
        })
    });
}

/// Gives a forked child an image of its own.
pub fn begin_child(held: Held<'_>) {
    robust_futex::after_fork();
    foreign::after_fork();
    fork::begin_image();
    fast_path::invalidate();
    if let Some(callbacks) = CALLBACKS.get() {
        (callbacks.after_fork)(held);
    }
}

/// Has a forked child begin its image, if it has not done so yet. It costs one load otherwise.
#[inline(always)]
pub fn notice_fork() {
    #[cold]
    fn take_lock() {
        with(|_| ());
    }
    if fork::lacks_image() {
        take_lock();
    }
}
