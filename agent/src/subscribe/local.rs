//! Whether a thread is in a callback.

use std::cell::Cell;

use super::abi;
use crate::sys::queue::Queue;
use crate::sys::thread::static_thread_local;

/// Callbacks may be this deep within each other on one thread.
const MAX_DEPTH: usize = 4;

/// A call to one of the allocator's functions that free, to be made later.
pub struct DeferredFree {
    pub function: usize,
    pub arguments: [usize; 6],
}

/// This layer's data for one thread. All zeros is a thread that is in no callback.
pub struct Local {
    /// The slots whose callbacks it is in: the first `depth` of these.
    pub(super) running: [Cell<u8>; MAX_DEPTH],
    /// The event that each of those callbacks is handling.
    pub(super) events: [Cell<*const abi::Event>; MAX_DEPTH],
    pub(super) depth: Cell<u8>,
    /// Its ID in the shared lock's word, once it has one.
    pub(super) lock_id: Cell<u32>,
    /// How many times over it holds the shared lock, is about to, or runs [`as_callback`].
    pub(super) holds: Cell<u32>,
    /// How many of those holds came when it had the lock already.
    pub(super) nested_holds: Cell<u32>,
    /// The frees that its callbacks have made, and that must wait until it has left the allocator.
    pub(super) deferred: Queue<DeferredFree>,
    /// Whether it is making deferred frees.
    pub(super) is_freeing_deferred: Cell<bool>,
}

static_thread_local!(Local, "inject_subscribe_local");

impl Local {
    /// Whether the thread is in a callback or holds the shared lock. It must then keep out of the program's allocator: it
    /// may be inside that already, or a callback that is inside it may be waiting for the lock.
    #[inline(always)]
    pub fn is_in_callback(&self) -> bool {
        self.depth.get() != 0 || self.holds.get() != 0
    }

    /// The events whose callbacks the thread is in, outermost first.
    pub(super) fn events(&self) -> impl Iterator<Item = *const abi::Event> {
        self.events.iter().take(self.depth.get().into()).map(Cell::get)
    }

    /// The thread's state, as [`abi::Table::thread_state`] returns it.
    pub fn state(&self) -> u32 {
        u32::from(self.depth.get())
            + u32::from(self.holds.get() != 0) * abi::HOLDS_LOCK
            + u32::from(self.is_freeing_deferred.get()) * abi::FREEING_DEFERRED
    }
}

/// Runs `work` as if in a callback: its allocations come from the agent's memory, and its calls are not traced.
pub fn as_callback<T>(work: impl FnOnce() -> T) -> T {
    let holds = &Local::current().holds;
    holds.update(|holds| holds + 1);
    let result = work();
    holds.update(|holds| holds - 1);
    result
}
