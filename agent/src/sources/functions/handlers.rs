//! What runs as a traced function is entered, and as it returns or is unwound.

use std::sync::atomic::Ordering::Relaxed;

use hook::{Call, Thunk};

use super::emit::{End, close, open, record_exit};
use super::fast_path;
use super::local::{Local, is_in_agent};
use super::shadow_stack::Frame;
use super::switches::is_recording;
use super::traced::Traced;
use crate::loader::patcher;
use crate::record::{self, stack};
use crate::sys::{arch, foreign, lock};

/// A frame this close below the stack pointer is on the same stack, and so is gone.
const NEAR_BYTES: usize = 2048;
/// The most tail calls in a row whose callers are kept open, so that their subscribers get the result.
const MAX_TAIL_CALLS: usize = 8;
/// A larger jump of the stack pointer between two frames is a switch of stacks.
const MAX_FRAME_BYTES: usize = 1 << 20;

#[inline(always)]
fn function_of(thunk: Thunk) -> Option<&'static Traced> {
    // SAFETY: only this module makes thunks, each for the exit listener of a `Traced`.
    thunk.listener().map(|listener| unsafe { Traced::from_context(listener.context()) })
}

/// The thunk by which a function returns to an address, unless its caller must see its own return address.
#[cold]
fn make_thunk(function: &'static Traced, return_address: usize) -> Option<Thunk> {
    // A virtual machine finds its own frames by their return addresses.
    if stack::is_generated(return_address) {
        function.report_missing_exits("they come from generated code");
        return None;
    }
    let made = lock::with(|held| patcher(held).thunk(return_address, &function.exit_listener))?;
    made.inspect_err(|refusal| function.report_missing_exits(refusal)).ok()
}

/// The depth of the outermost frame, from `first` on, that the stack pointer shows to be gone.
fn first_gone(thread: &Local, first: usize, stack_pointer: usize) -> Option<usize> {
    let below = |frame: &Frame| stack_pointer.wrapping_sub(frame.stack_pointer);
    // Frames on the same stack are in order, so the search ends at one that is further out.
    let inner = thread.frames.outwards().take_while(|(index, frame)| {
        *index >= first && (frame.stack_pointer <= stack_pointer || frame.stack_pointer == Frame::NOWHERE)
    });
    inner.filter(|(_, frame)| below(frame) < NEAR_BYTES).map(|(index, _)| index).last()
}

/// Closes the calls from a depth inwards, and the regions that they have left open.
#[cold]
fn unwind(thread: &Local, first: usize) {
    (first..thread.frames.depth()).rev().for_each(|index| close(thread, index, End::Unwound));
}

/// Whether the call that has made a tail call stays open, so that its subscriber or its record gets the result.
#[cold]
fn stays_open(thread: &Local, tail_caller: &Traced, function: &Traced, stack_pointer: usize) -> bool {
    let in_a_row = thread.frames.outwards().take_while(|(_, frame)| frame.stack_pointer == stack_pointer).count();
    let is_attached = tail_caller.attached_slots.load(Relaxed) | function.attached_slots.load(Relaxed) != 0;
    (is_attached || tail_caller.plan.is_some()) && in_a_row < MAX_TAIL_CALLS
}

/// The slow path of an entry. Returns the thunk to call the function through, or 0 to jump straight to it.
#[inline(never)]
pub unsafe extern "C-unwind" fn enter(call: &Call) -> usize {
    if !foreign::is_native() {
        record::count_foreign();
        return 0;
    }
    let thread = Local::current();
    // SAFETY: only the hooks of `fast_path` lead here.
    let function = unsafe { Traced::from_context(call.context()) };
    if is_in_agent() {
        return 0;
    }
    let hook::Registers { return_address, stack_pointer, .. } = call.caller();
    // If its return address is a thunk, this is a tail call, and the call that made it is over.
    let inherited = Thunk::returned_to(return_address);
    let tail_caller = inherited.and_then(function_of);
    if tail_caller.is_none()
        && thread.frames.innermost().stack_pointer <= stack_pointer
        && let Some(first) = first_gone(thread, 0, stack_pointer)
    {
        unwind(thread, first);
    }
    let is_chosen = function.is_chosen.load(Relaxed)
        && (function.counts_every_caller()
            || function.counts_caller(tail_caller.map_or_else(|| call.origin(), |tail_caller| tail_caller.address)));
    let tail_caller = tail_caller.filter(|tail_caller| !stays_open(thread, tail_caller, function, stack_pointer));
    let is_recorded =
        is_chosen && is_recording(thread, thread.frames.depth().saturating_sub(tail_caller.is_some().into()));
    if !is_recorded && function.subscribers(is_chosen) == 0 {
        return 0;
    }
    let return_address = inherited.map_or(return_address, Thunk::return_address);
    let thunk = Thunk::find(return_address, &function.exit_listener).or_else(|| make_thunk(function, return_address));
    if let Some(tail_caller) = tail_caller.filter(|_| thunk.is_some()) {
        end_slowly(thread, tail_caller, stack_pointer, End::WithoutResult);
    }
    let frame = Frame { stack_pointer, function: Some(function), is_recorded, is_chosen, ..Frame::BLANK };
    let is_open = open(thread, function, frame, Some(call));
    fast_path::validate(thread, function);
    match (thunk, inherited) {
        (Some(thunk), None) if is_open => return thunk.entry(),
        // SAFETY: the new thunk goes on where the old one would.
        (Some(thunk), Some(_)) => unsafe { call.return_to(thunk.after_call()) },
        (None, _) if is_open => end_slowly(thread, function, stack_pointer, End::WithoutResult),
        _ => {}
    }
    0
}

/// Ends a call that may not be the thread's innermost, or not be among its frames at all.
#[inline(never)]
fn end_slowly(thread: &Local, function: &'static Traced, stack_pointer: usize, end: End<'_>) {
    let frames = &thread.frames;
    let Some((own, _)) = frames.outwards().find(|(_, frame)| frame.is(function, stack_pointer)) else {
        // The call is on a coroutine that has been resumed, and whose frames were dropped when it was suspended.
        if function.is_chosen.load(Relaxed) && record::is_on() {
            record_exit(thread, function, None, Frame { stack_pointer, ..Frame::BLANK }, end);
        }
        if frames.innermost().function.is_some() {
            frames.push(Frame::BLANK);
        }
        return;
    };
    let gone = if matches!(end, End::Unwound) { Some(own + 1) } else { first_gone(thread, own + 1, stack_pointer) };
    if let Some(first) = gone {
        unwind(thread, first);
    }
    // A region may outlast the call that began it.
    let calls = frames.outwards().take_while(|&(index, _)| index > own).filter(|(_, frame)| !frame.is_region());
    calls.for_each(|(index, _)| close(thread, index, End::Suspended));
    close(thread, own, end);
    if !matches!(end, End::WithoutResult) {
        end_tail_callers(thread, own, stack_pointer, end);
    }
}

/// Ends the calls that stayed open when they made a tail call to the one that was at `depth`.
#[inline(never)]
fn end_tail_callers(thread: &Local, depth: usize, stack_pointer: usize, end: End<'_>) {
    let tail_callers = (0..depth).rev().take_while(|&index| thread.frames.get(index).stack_pointer == stack_pointer);
    tail_callers.for_each(|index| close(thread, index, end));
}

/// The slow path of an exit. Returns the function's result.
#[inline(never)]
pub unsafe extern "C-unwind" fn exit(call: &Call) -> usize {
    if !foreign::is_native() {
        record::count_foreign();
        return call.result();
    }
    let thread = Local::current();
    // SAFETY: only the hooks of `fast_path` lead here.
    let function = unsafe { Traced::from_context(call.context()) };
    let stack_pointer = call.caller().stack_pointer;
    let end = End::Returned(call);
    if thread.frames.innermost().is(function, stack_pointer) {
        close(thread, thread.frames.depth() - 1, end);
        if thread.frames.innermost().stack_pointer == stack_pointer {
            end_tail_callers(thread, thread.frames.depth(), stack_pointer, end);
        }
    } else {
        end_slowly(thread, function, stack_pointer, end);
    }
    call.result()
}

/// An exception or a cancellation is passing a thunk. That is the innermost call's, unless the thread is on
/// a coroutine's stack that it has no frames for.
pub fn on_exception() {
    if !foreign::is_native() {
        return;
    }
    let thread = Local::current();
    if let Some((_, Frame { function: Some(function), stack_pointer, .. })) =
        thread.frames.outwards().find(|(_, frame)| !frame.is_region())
    {
        end_slowly(thread, function, stack_pointer, End::Unwound);
    }
}

/// Runs ahead of `longjmp`. If that goes to a frame of this stack, the calls up to there are over. If not, it
/// switches between coroutines.
pub unsafe extern "C-unwind" fn long_jump(call: &Call) -> usize {
    if !foreign::is_native() {
        return 0;
    }
    let thread = Local::current();
    // SAFETY: the program is about to jump to this buffer.
    let goal = unsafe { hook::jump_buffer_stack_pointer(call.arguments[0]) };
    let frames = || stack::frames(call.caller());
    let mut inner = usize::MAX;
    let is_past_goal = |frame: arch::Frame| {
        let passed = std::mem::replace(&mut inner, frame.stack_pointer())..frame.stack_pointer();
        passed.contains(&goal) && passed.len() < MAX_FRAME_BYTES
    };
    if let Some(count) = (thread.frames.depth() > 0).then(|| frames().position(is_past_goal)).flatten() {
        for frame in frames().take(count) {
            if let Some(function) = Thunk::at(frame.address).and_then(function_of) {
                end_slowly(thread, function, frame.stack_pointer(), End::Unwound);
            }
        }
    }
    0
}

/// Runs ahead of a function that looks at its caller, and gives it its real return address if a tail call has left it a thunk's.
pub unsafe extern "C-unwind" fn restore_caller(call: &Call) -> usize {
    let hook::Registers { return_address, stack_pointer, .. } = call.caller();
    if let Some(thunk) = Thunk::returned_to(return_address) {
        if foreign::is_native() {
            let thread = Local::current();
            if let Some(tail_caller) = function_of(thunk) {
                end_slowly(thread, tail_caller, stack_pointer, End::WithoutResult);
            }
            end_tail_callers(thread, thread.frames.depth(), stack_pointer, End::WithoutResult);
        }
        // SAFETY: that is where the thunk would go on.
        unsafe { call.return_to(thunk.return_address()) };
    }
    0
}
