//! Shorter handlers for nearly every call: a thread's outermost `malloc`, `new` or free, in a process that
//! records them all and has no subscriber. They leave any other call to the `handlers`.

use hook::Call;

use super::scope::Scope;
use super::target::Target;
use super::{divert, handlers};
use crate::arch::prefetch;
use crate::recording::with_lane;
use crate::thread::Thread;

/// Whether a call would be the thread's outermost, with no subscriber to tell or to serve.
#[inline(always)]
fn is_plain(thread: &Thread) -> bool {
    thread.scope.get().is_none() && !divert::is_armed()
}

/// Makes the call. Returns its result, and whether it is still to be recorded.
#[inline(always)]
unsafe fn forward(thread: &Thread, call: &Call) -> (usize, bool) {
    thread.scope.set(Scope::of(call));
    // SAFETY: the program made this call.
    let result = unsafe { call.forward() };
    (result, thread.scope.replace(Scope::NONE).is(call))
}

/// For a function that takes the size first, and returns the block.
pub unsafe extern "C-unwind" fn allocate(call: &Call) -> usize {
    let thread = Thread::current();
    if !is_plain(thread) {
        hook::cold_path();
        // SAFETY: the program or its allocator made this call.
        return unsafe { handlers::allocate(call) };
    }
    // SAFETY: the program made this call.
    let (block, unrecorded) = unsafe { forward(thread, call) };
    if unrecorded {
        with_lane(
            thread,
            #[inline(always)]
            |lane| handlers::record_allocation(lane, call, block, call.arguments[0]),
        );
    }
    block
}

pub unsafe extern "C-unwind" fn free(call: &Call) -> usize {
    let (thread, block) = (Thread::current(), call.arguments[0]);
    if !is_plain(thread) || block == 0 || Target::of(call).is_housekeeping(call) {
        hook::cold_path();
        // SAFETY: the program or its allocator made this call.
        return unsafe { handlers::free(call) };
    }
    // The allocator is about to need the block's header. That is fetched while the clock is read.
    prefetch(block.wrapping_sub(size_of::<usize>()) as *const usize);
    with_lane(
        thread,
        #[inline(always)]
        |lane| handlers::record_free(lane, call, block, lane.now()),
    );
    // SAFETY: the program made this call.
    unsafe { forward(thread, call) }.0
}
