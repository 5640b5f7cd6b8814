//! What runs in place of each heap function.
//!
//! A free is stamped before the call and an allocation after it. So when another thread gets the same
//! address, its allocation is always the later event.

use hook::Call;
use trace::record::{Head, Kind};

use super::functions::{Quirk, Shape};
use super::local::Local;
use super::target::Target;
use super::validation::{VALIDATION, validate};
use super::{callback_heap, clear, intercept};
use crate::record::allocator_scope::Scope;
use crate::record::{self, ThreadRecorder, sample, scan, with_recorder};
use crate::subscribe::abi::{self, Event};
use crate::subscribe::{self, Phase, deferred};
use crate::sys::{foreign, memory};

/// Records that `call` has returned `block`, or has failed if that is 0.
#[inline(always)]
pub fn record_allocation(recorder: &mut ThreadRecorder, call: &Call, block: usize, size: usize, slack_words: u16) {
    let target = Target::of(call);
    let (stack, stamp) = recorder.capture_now(call.caller(), target.stack_depth);
    let head = Head::new(if block == 0 { Kind::AllocFailed } else { Kind::Alloc }, target.call, slack_words, stack.0);
    recorder.push([head.0, stamp, block as u64, size as u64]);
}

/// [`record_allocation`], with the sizes that the call and its allocator tell.
#[inline(always)]
fn record_new_block(recorder: &mut ThreadRecorder, call: &Call, block: usize) {
    let target = Target::of(call);
    let size = target.size(call, block);
    // SAFETY: the call has just returned the block, and the program does not have it yet.
    record_allocation(recorder, call, block, size, unsafe { target.slack_words(block, size) });
}

#[inline(always)]
pub fn record_free(recorder: &mut ThreadRecorder, call: &Call, block: usize, stamp: u64) {
    recorder.push([Head::new(Kind::Free, Target::of(call).call, 0, 0).0, stamp, block as u64]);
}

/// Tells subscribers that `call` has returned `block`, or has failed if that is 0.
#[inline(always)]
fn publish_allocation(call: &Call, block: usize) {
    if callback_heap::is_enabled() {
        let target = Target::of(call);
        let (kind, address) =
            if block == 0 { (abi::ALLOC_FAILED, target.kept_block(call)) } else { (abi::ALLOC, block) };
        if subscribe::wants(abi::ALLOC | abi::ALLOC_FAILED) {
            intercept::publish(call, &mut Event::new(kind, target.name, address, target.size(call, block)), Phase::Any);
        }
        // After a failure, `operator new` may still be under way.
        if block != 0 {
            deferred::run();
        }
    }
}

#[inline(always)]
pub fn publish_free(call: &Call, block: usize) {
    if subscribe::wants(abi::FREE) && block != 0 {
        let target = Target::of(call);
        intercept::publish(call, &mut Event::new(abi::FREE, target.name, block, target.freed_size(call)), Phase::Any);
    }
}

/// Tells the trace and subscribers that `call` has returned `block`, or has failed if that is 0.
#[inline(always)]
pub fn emit_allocation(thread: &record::Local, call: &Call, block: usize) {
    let target = Target::of(call);
    if target.records_new(call, block) {
        with_recorder(
            thread,
            #[inline(always)]
            |recorder| record_new_block(recorder, call, block),
        );
        if target.is_scanned {
            scan::after_allocation(block);
        }
    }
    publish_allocation(call, block);
}

/// The first step of every handler. Returns the call's result if the program's allocator and the rest of the handler have no
/// part in it. Until the process has a subscriber, it also validates the fast paths.
///
/// # Safety
///
/// The program must have made the call.
#[inline(always)]
unsafe fn serve_apart(call: &Call) -> Option<usize> {
    if !foreign::is_native() {
        // SAFETY: the program made this call.
        return Some(unsafe { pass_on(call) });
    }
    if callback_heap::is_enabled() {
        // SAFETY: the program made this call.
        return unsafe { callback_heap::serve(call) };
    }
    if !VALIDATION.is_current() {
        validate();
    }
    None
}

/// Makes a foreign thread's call, and counts its event as lost.
///
/// # Safety
///
/// The program must have made the call.
#[cold]
pub unsafe fn pass_on(call: &Call) -> usize {
    record::count_foreign();
    // A callback's block must not reach the allocator, so it stays as it is.
    // SAFETY: the program made this call.
    if memory::owns(Target::of(call).old_block(call)) { 0 } else { unsafe { call.forward() } }
}

/// Makes the call as the thread's outermost one. Returns its result, and whether it is still to be recorded.
#[inline(always)]
pub unsafe fn forward_in_scope(thread: &record::Local, call: &Call, is_event: bool) -> (usize, bool) {
    let outer = thread.allocator_scope.replace(Scope::of(call, &Target::of(call).module));
    // SAFETY: the program made this call.
    let result = Local::current().sampler.around(
        #[inline(always)]
        || unsafe {
            if is_event && subscribe::wants(abi::HEAP_CALL) { intercept::forward(call) } else { call.forward() }
        },
    );
    // What was there before is a call that a signal interrupted, or one that is long gone.
    (result, thread.allocator_scope.replace(outer).is(call))
}

/// Makes a call that serves the thread's outermost one.
#[inline(always)]
unsafe fn forward_nested(thread: &record::Local, call: &Call) -> usize {
    let outer = thread.allocator_scope.get();
    thread.allocator_scope.set(outer.enter_nested(call, &Target::of(call).module));
    // SAFETY: the allocator made this call.
    let result = unsafe { call.forward() };
    thread.allocator_scope.update(|scope| scope.leave_nested(outer));
    result
}

#[inline(never)]
pub unsafe extern "C-unwind" fn allocate(call: &Call) -> usize {
    // SAFETY: the program made this call.
    if let Some(result) = unsafe { serve_apart(call) } {
        return result;
    }
    let thread = record::Local::current();
    let block = |result: usize| Target::of(call).new_block(call, result);
    if let Some(outer) = thread.allocator_scope.get().served_by(call) {
        // SAFETY: the allocator made this call.
        let result = unsafe { forward_nested(thread, call) };
        if block(result) == 0 {
            fail_early(thread, outer);
        }
        return result;
    }
    // SAFETY: the program made this call.
    let (result, is_unrecorded) = unsafe { forward_in_scope(thread, call, true) };
    if is_unrecorded {
        if Target::of(call).is_scanned {
            // SAFETY: the program does not have the block yet.
            unsafe { clear::new_block(call, block(result), 0) };
        }
        emit_allocation(thread, call, block(result));
    }
    result
}

/// When `operator new` finds no memory, it runs the program's new-handler, tries again or throws.
/// So its failure is recorded now, and from here on each call within it is an event of its own.
#[cold]
fn fail_early(thread: &record::Local, outer: &Call) {
    if thread.allocator_scope.get().is(outer) && matches!(Target::of(outer).shape, Shape::Allocate(_)) {
        thread.allocator_scope.set(Scope::NONE);
        emit_allocation(thread, outer, 0);
    }
}

/// An exception is leaving a hook, as `bad_alloc` does from an allocator's own `operator new`.
pub fn on_exception() {
    if !foreign::is_native() {
        return;
    }
    let thread = record::Local::current();
    let here = 0u8;
    if let Some(outer) = thread.allocator_scope.get().call_around(&raw const here as usize) {
        fail_early(thread, outer);
        thread.allocator_scope.set(Scope::NONE);
    }
}

#[inline(never)]
pub unsafe extern "C-unwind" fn free(call: &Call) -> usize {
    let target = Target::of(call);
    let block = call.arguments[0];
    // SAFETY: the program made this call.
    if let Some(result) = unsafe { serve_apart(call) } {
        return result;
    }
    let thread = record::Local::current();
    if thread.allocator_scope.get().served_by(call).is_some() {
        // SAFETY: the allocator made this call.
        return unsafe { forward_nested(thread, call) };
    }
    if block == 0 || target.is_internal_to_libc(call) {
        // SAFETY: the program or its allocator made this call.
        return unsafe { forward_in_scope(thread, call, false) }.0;
    }
    publish_free(call, block);
    if target.records_old(block) {
        with_recorder(
            thread,
            #[inline(always)]
            |recorder| record_free(recorder, call, block, recorder.now()),
        );
    }
    // SAFETY: the program made this call.
    let (result, _) = unsafe { forward_in_scope(thread, call, true) };
    deferred::run();
    result
}

pub unsafe extern "C-unwind" fn reallocate(call: &Call) -> usize {
    let target = Target::of(call);
    // SAFETY: the program made this call.
    if let Some(result) = unsafe { serve_apart(call) } {
        return result;
    }
    let thread = record::Local::current();
    if thread.allocator_scope.get().served_by(call).is_some() {
        // SAFETY: the allocator made this call.
        return unsafe { forward_nested(thread, call) };
    }
    let old = target.old_block(call);
    // Null means failure, except that a size of 0 frees the block.
    let only_freed = |new: usize| old != 0 && new == 0 && target.size(call, 0) == 0;
    // SAFETY: the program made this call with a live block, and it is made once. Only what it has added is cleared.
    let forward = || unsafe {
        let kept_bytes = if old == 0 { Some(0) } else { target.usable_bytes(old) };
        let (result, _) = forward_in_scope(thread, call, true);
        if let Some(kept_bytes) = kept_bytes.filter(|_| target.is_scanned) {
            clear::new_block(call, target.new_block(call, result), kept_bytes);
        }
        result
    };
    let record = |recorder: &mut ThreadRecorder, before: u64| {
        let result = forward();
        let new = target.new_block(call, result);
        if new != 0 || only_freed(new) || target.quirk == Quirk::FreesOnFailure {
            record_free(recorder, call, old, before);
        } else if target.is_sampled {
            sample::remember(old);
        }
        if !only_freed(new) && target.records_new(call, new) {
            record_new_block(recorder, call, new);
        }
        result
    };
    publish_free(call, old);
    if !target.records_old(old) {
        let result = forward();
        let new = target.new_block(call, result);
        if !only_freed(new) {
            emit_allocation(thread, call, new);
        }
        return result;
    }
    let result = record::with_recorder_for_release(thread, record).unwrap_or_else(forward);
    let new = target.new_block(call, result);
    if target.is_scanned {
        scan::after_allocation(new);
    }
    if !only_freed(new) {
        publish_allocation(call, new);
    }
    result
}
