//! Shorter handlers for nearly every call: a thread's outermost `malloc`, `new` or free, in a process that records them
//! all and has no subscriber. They leave any other call to the `handlers`, which also validate this path.

use hook::Call;

use super::handlers;
use super::target::Target;
use super::validation::VALIDATION;
use crate::record::allocator_scope::Scope;
use crate::record::{self, with_recorder};
use crate::sys::arch::{looks_native, prefetch};

/// The calling thread's data, if its call can take the fast path.
#[inline(always)]
fn thread_on_fast_path() -> Option<&'static record::Local> {
    (VALIDATION.is_current() && looks_native())
        .then(record::Local::current)
        .filter(|thread| thread.allocator_scope.get().is_none())
}

/// Makes the call. Returns its result, and whether it is still to be recorded.
///
/// # Safety
///
/// The program must have made the call.
#[inline(always)]
unsafe fn forward(thread: &record::Local, call: &Call) -> (usize, bool) {
    thread.allocator_scope.set(Scope::of(call, &Target::of(call).module));
    // SAFETY: the program made this call.
    let result = unsafe { call.forward() };
    (result, thread.allocator_scope.replace(Scope::NONE).is(call))
}

/// The handler for a function that takes the size first, and returns the block.
pub unsafe extern "C-unwind" fn allocate(call: &Call) -> usize {
    let Some(thread) = thread_on_fast_path() else {
        hook::cold_path();
        // SAFETY: the program or its allocator made this call.
        return unsafe { handlers::allocate(call) };
    };
    // SAFETY: the program made this call.
    let (block, is_unrecorded) = unsafe { forward(thread, call) };
    if is_unrecorded {
        with_recorder(
            thread,
            #[inline(always)]
            |recorder| handlers::record_allocation(recorder, call, block, call.arguments[0], 0),
        );
    }
    block
}

/// The handler for a function that frees its first argument.
pub unsafe extern "C-unwind" fn free(call: &Call) -> usize {
    let block = call.arguments[0];
    let Some(thread) = thread_on_fast_path().filter(|_| block != 0 && !Target::of(call).is_internal_to_libc(call))
    else {
        hook::cold_path();
        // SAFETY: the program or its allocator made this call.
        return unsafe { handlers::free(call) };
    };
    // The allocator is about to need the block's header. That is fetched while the clock is read.
    prefetch(block.wrapping_sub(size_of::<usize>()) as *const usize);
    with_recorder(
        thread,
        #[inline(always)]
        |recorder| handlers::record_free(recorder, call, block, recorder.now()),
    );
    // SAFETY: the program made this call.
    let (result, _) = unsafe { forward(thread, call) };
    result
}
