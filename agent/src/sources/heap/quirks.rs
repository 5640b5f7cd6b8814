//! Handlers for the few heap functions that are nothing like `malloc`, `realloc` or `free`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hook::Call;

use super::callback_heap;
use super::functions::Quirk;
use super::handlers::{emit_allocation, forward_in_scope, pass_on, publish_free, record_free};
use super::target::Target;
use crate::record::{self, with_recorder};
use crate::subscribe::{self, deferred};
use crate::sys::{foreign, lock};

/// The handler for a function that resizes a block where it is. A success is a free and an allocation at the same
/// address. Having no room is usual, and is no event.
pub unsafe extern "C-unwind" fn resize_in_place(call: &Call) -> usize {
    let target = Target::of(call);
    let block = target.old_block(call);
    let returns_size = target.quirk == Quirk::InPlaceReturningSize;
    // SAFETY: the program has passed a block that it has not freed.
    if let Some(size) = unsafe { callback_heap::size_of_own(block) } {
        return if returns_size { size } else { 0 };
    }
    if !foreign::is_native() {
        // SAFETY: the program made this call.
        return unsafe { pass_on(call) };
    }
    let thread = record::Local::current();
    if thread.allocator_scope.get().served_by(call).is_some()
        || deferred::must_avoid_allocator(subscribe::Local::current())
    {
        // SAFETY: the allocator or a callback made this call.
        return unsafe { call.forward() };
    }
    // SAFETY: the program made this call.
    let (result, _) = unsafe { forward_in_scope(thread, call, false) };
    let is_resized = if returns_size { result >= target.size(call, block) } else { result != 0 };
    if is_resized {
        // No other thread can have been given this address meanwhile, so the free may be stamped after the call.
        publish_free(call, block);
        if target.records_old(block) {
            with_recorder(thread, |recorder| record_free(recorder, call, block, recorder.now()));
        }
        emit_allocation(thread, call, block);
    }
    result
}

/// The handler for a function that frees all the blocks of a heap. Nothing tells which those are, so the trace says that
/// it lacks their frees.
pub unsafe extern "C-unwind" fn destroy_heap(call: &Call) -> usize {
    static IS_REPORTED: AtomicBool = AtomicBool::new(false);
    let target = Target::of(call);
    if !foreign::is_native() {
        record::count_foreign();
    } else if target.records && !IS_REPORTED.swap(true, Relaxed) {
        lock::with(|held| {
            let name = String::from_utf8_lossy(target.name);
            record::mark_incomplete(held, format!("the blocks that {name} has freed are counted as leaks"));
        });
    }
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}

/// The size of a string of 16-bit units, with the zero that ends it.
///
/// # Safety
///
/// `string` must point to such a string.
#[cold]
pub unsafe fn wide_string_bytes(string: *const u16) -> usize {
    // SAFETY: no unit after the first zero is read.
    let units = (0..).take_while(|&index| unsafe { string.add(index).read() } != 0).count();
    (units + 1) * size_of::<u16>()
}
