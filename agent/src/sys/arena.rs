//! Memory for a child that shares its parent's, as after `vfork`. Such a child can be killed at any instruction while its
//! parent lives on, so it should not be found inside the agent's heap or lock.

use std::alloc::Layout;
use std::cell::Cell;
use std::ptr::{self, NonNull};

use super::thread::{self, static_thread_local};

/// The arena that a thread allocates from. All zeros is none.
struct Local {
    /// The task that it is for. A parent that finds another's ID here has outlived that child.
    tid: Cell<u32>,
    next: Cell<usize>,
    end: Cell<usize>,
}

static_thread_local!(Local, "inject_arena_local");

/// Runs `work` with its allocations taken from `memory`, in order. They are never freed.
///
/// # Safety
///
/// Nothing else may use the memory while those blocks are in use, and signals must be blocked.
pub unsafe fn with_arena<T>(memory: NonNull<[u8]>, work: impl FnOnce() -> T) -> T {
    let local = Local::current();
    local.next.set(memory.addr().get());
    local.end.set(memory.addr().get() + memory.len());
    local.tid.set(thread::tid());
    let result = work();
    local.tid.set(0);
    result
}

/// Whether the calling task allocates from an arena.
pub(super) fn is_in_use() -> bool {
    let tid = Local::current().tid.get();
    tid != 0 && tid == thread::tid()
}

/// The arena's next block, or null if it is full.
pub(super) fn allocate(layout: Layout) -> *mut u8 {
    let local = Local::current();
    let start = local.next.get().next_multiple_of(layout.align());
    if start + layout.size() > local.end.get() {
        return ptr::null_mut();
    }
    local.next.set(start + layout.size());
    start as *mut u8
}
