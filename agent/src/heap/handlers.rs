//! What runs in place of each heap function.
//!
//! A free is stamped before the call and an allocation after it. So when another thread gets the same
//! address, its allocation is always the later event.

use hook::Call;
use trace::record::{Head, Kind};

use super::functions::Shape;
use super::scope::Scope;
use super::target::Target;
use super::{divert, intercept, sample};
use crate::abi::{self, Event};
use crate::hub::{self, Phase};
use crate::recording::{Lane, with_lane};
use crate::stack::Start;
use crate::thread::Thread;

/// Records that `call` has returned `block`, or has failed if that is 0.
#[inline(always)]
pub fn record_allocation(lane: &mut Lane, call: &Call, block: usize, size: usize) {
    let target = Target::of(call);
    let stack = match target.stack_depth {
        0 => 0,
        depth => lane.unwinder.capture(call.caller(), Start::Caller, depth).id.0,
    };
    let head = Head::new(if block == 0 { Kind::AllocFailed } else { Kind::Alloc }, target.call, 0, stack);
    lane.push([head.0, lane.now(), block as u64, size as u64]);
}

#[inline(always)]
pub fn record_free(lane: &mut Lane, call: &Call, block: usize, stamp: u64) {
    lane.push([Head::new(Kind::Free, Target::of(call).call, 0, 0).0, stamp, block as u64]);
}

/// Tells subscribers that `call` has returned `block`, or has failed if that is 0.
#[inline(always)]
fn announce_allocation(thread: &Thread, call: &Call, block: usize) {
    if divert::is_armed() {
        let target = Target::of(call);
        let (kind, address) =
            if block == 0 { (abi::ALLOC_FAILED, target.old_block(call)) } else { (abi::ALLOC, block) };
        if hub::wants(abi::ALLOC | abi::ALLOC_FAILED) {
            intercept::publish(call, &mut Event::new(kind, target.name, address, target.size(call, block)), Phase::Any);
        }
        // After a failure, `operator new` may still be under way.
        if block != 0 {
            divert::catch_up(thread);
        }
    }
}

#[inline(always)]
fn announce_free(call: &Call, block: usize) {
    if hub::wants(abi::FREE) && block != 0 {
        intercept::publish(call, &mut Event::new(abi::FREE, Target::of(call).name, block, 0), Phase::Any);
    }
}

#[inline(always)]
fn allocated(thread: &Thread, call: &Call, block: usize) {
    if Target::of(call).records_new(thread, call, block) {
        with_lane(
            thread,
            #[inline(always)]
            |lane| record_allocation(lane, call, block, Target::of(call).size(call, block)),
        );
    }
    announce_allocation(thread, call, block);
}

/// The call's result, if the agent has served it from its own memory.
#[inline(always)]
unsafe fn diverted(thread: &Thread, call: &Call) -> Option<usize> {
    // SAFETY: the program made this call.
    divert::is_armed().then(|| unsafe { divert::serve(thread, call) })?
}

/// Makes the call as the thread's outermost one. Returns its result, and whether it is still to be recorded.
#[inline(always)]
unsafe fn forward_in_scope(thread: &Thread, call: &Call, is_event: bool) -> (usize, bool) {
    let outer = thread.scope.replace(Scope::of(call));
    // SAFETY: the program made this call.
    let result = thread.sampler.around(
        #[inline(always)]
        || unsafe { if is_event && hub::wants(abi::HEAP_CALL) { intercept::forward(call) } else { call.forward() } },
    );
    // What was there before is a call that a signal interrupted, or one that is long gone.
    (result, thread.scope.replace(outer).is(call))
}

/// Makes a call that serves the thread's outermost one.
#[inline(always)]
unsafe fn forward_nested(thread: &Thread, call: &Call) -> usize {
    let outer = thread.scope.get();
    thread.scope.set(outer.down_to(call));
    // SAFETY: the allocator made this call.
    let result = unsafe { call.forward() };
    thread.scope.update(|scope| scope.back_up_to(outer));
    result
}

#[inline(never)]
pub unsafe extern "C-unwind" fn allocate(call: &Call) -> usize {
    let thread = Thread::current();
    // SAFETY: the program made this call.
    if let Some(result) = unsafe { diverted(thread, call) } {
        return result;
    }
    let block = |result: usize| match Target::of(call).shape {
        // SAFETY: the function has just stored a pointer there.
        Shape::AllocateInto(_) if result as i32 == 0 => unsafe { *(call.arguments[0] as *const usize) },
        Shape::AllocateInto(_) => 0,
        _ => result,
    };
    if let Some(outer) = thread.scope.get().served_by(call) {
        // SAFETY: the allocator made this call.
        let result = unsafe { forward_nested(thread, call) };
        if block(result) == 0 {
            fail_early(thread, outer);
        }
        return result;
    }
    // SAFETY: the program made this call.
    let (result, unrecorded) = unsafe { forward_in_scope(thread, call, true) };
    if unrecorded {
        allocated(thread, call, block(result));
    }
    result
}

/// When `operator new` finds no memory, it runs the program's new-handler, tries again or throws.
/// So its failure is recorded now, and from here on each call within it is an event of its own.
#[cold]
fn fail_early(thread: &Thread, outer: &Call) {
    if thread.scope.get().is(outer) && matches!(Target::of(outer).shape, Shape::Allocate(_)) {
        thread.scope.set(Scope::NONE);
        allocated(thread, outer, 0);
    }
}

/// An exception is leaving a hook, as `bad_alloc` does from an allocator's own `operator new`.
pub fn exception_left() {
    let (thread, here) = (Thread::current(), 0u8);
    if let Some(outer) = thread.scope.get().around(&raw const here as usize) {
        fail_early(thread, outer);
        thread.scope.set(Scope::NONE);
    }
}

#[inline(never)]
pub unsafe extern "C-unwind" fn free(call: &Call) -> usize {
    let (thread, target, block) = (Thread::current(), Target::of(call), call.arguments[0]);
    // SAFETY: the program made this call.
    if let Some(result) = unsafe { diverted(thread, call) } {
        return result;
    }
    if thread.scope.get().served_by(call).is_some() {
        // SAFETY: the allocator made this call.
        return unsafe { forward_nested(thread, call) };
    }
    if block == 0 || target.is_housekeeping(call) {
        // SAFETY: the program or its allocator made this call.
        return unsafe { forward_in_scope(thread, call, false) }.0;
    }
    announce_free(call, block);
    if target.records_old(block) {
        with_lane(
            thread,
            #[inline(always)]
            |lane| record_free(lane, call, block, lane.now()),
        );
    }
    // SAFETY: the program made this call.
    let (result, _) = unsafe { forward_in_scope(thread, call, true) };
    divert::catch_up(thread);
    result
}

pub unsafe extern "C-unwind" fn reallocate(call: &Call) -> usize {
    let (thread, target) = (Thread::current(), Target::of(call));
    // SAFETY: the program made this call.
    if let Some(result) = unsafe { diverted(thread, call) } {
        return result;
    }
    if thread.scope.get().served_by(call).is_some() {
        // SAFETY: the allocator made this call.
        return unsafe { forward_nested(thread, call) };
    }
    let old = target.old_block(call);
    // Null means failure, except that a size of 0 frees the block.
    let only_freed = |new: usize| old != 0 && new == 0 && target.size(call, 0) == 0;
    // SAFETY: the program made this call, and it is made once.
    let forward = || unsafe { forward_in_scope(thread, call, true) }.0;
    let record = |lane: &mut Lane, before: u64| {
        let new = forward();
        if new != 0 || only_freed(new) {
            record_free(lane, call, old, before);
        } else if target.is_sampled {
            sample::remember(old);
        }
        if !only_freed(new) && target.records_new(thread, call, new) {
            record_allocation(lane, call, new, target.size(call, new));
        }
        new
    };
    announce_free(call, old);
    if !target.records_old(old) {
        let new = forward();
        if !only_freed(new) {
            allocated(thread, call, new);
        }
        return new;
    }
    let new = with_lane(thread, |lane| lane.around(record)).unwrap_or_else(forward);
    if !only_freed(new) {
        announce_allocation(thread, call, new);
    }
    new
}
