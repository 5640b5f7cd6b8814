//! Frees that a callback makes of the program's blocks. The callback may have interrupted the allocator, so they wait.
//!
//! A free first waits in its thread's own queue. Once the thread has left its callbacks and the allocator, it moves to
//! a queue of the process's, since that thread may never make another heap call. Any thread then makes it.

use super::local::{DeferredFree, Local};
use crate::record::allocator_scope::is_in_allocator;
use crate::sys::lock;
use crate::sys::queue::Queue;
use crate::sys::thread::keeping_errno;

/// The frees that any thread may make now.
static READY: Queue<DeferredFree> = Queue::new();

/// Whether the thread must keep out of the program's allocator: it is in a callback, or in the agent itself.
pub fn must_avoid_allocator(local: &Local) -> bool {
    lock::is_held_here() || local.is_in_callback()
}

/// Has `function` called with these arguments when that is safe.
///
/// # Safety
///
/// It must be a function that frees, of at most three arguments, and the program must have asked for this free.
pub unsafe fn push(function: usize, arguments: [usize; 6]) {
    Local::current().deferred.push(DeferredFree { function, arguments });
}

/// Lets any thread make this thread's frees, if it has left its last callback and is in no heap call.
#[inline(always)]
pub(super) fn release(local: &Local) {
    #[cold]
    fn move_all(local: &Local) {
        if !must_avoid_allocator(local) && !is_in_allocator(&raw const local as usize) {
            std::iter::from_fn(|| local.deferred.pop()).for_each(|free| READY.push(free));
        }
    }
    if !local.deferred.is_empty() {
        move_all(local);
    }
}

/// Makes the frees that are ready. The thread must be outside the allocator, as it is when its outermost heap call
/// returns. The end of a mapping call is no such sign.
#[inline(always)]
pub fn run() {
    let local = Local::current();
    release(local);
    if !READY.is_empty() && !must_avoid_allocator(local) && !local.is_freeing_deferred.replace(true) {
        keeping_errno(|| {
            while let Some(DeferredFree { function, arguments: [a, b, c, ..] }) = READY.pop() {
                // SAFETY: `push` requires a function of at most three integers, and a call that the program has asked for.
                unsafe { std::mem::transmute::<usize, extern "C" fn(usize, usize, usize)>(function)(a, b, c) };
            }
        });
        local.is_freeing_deferred.set(false);
    }
}
