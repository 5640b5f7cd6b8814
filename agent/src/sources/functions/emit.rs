//! Tells the trace and subscribers of an entry or an exit.

use hook::Call;
use trace::record::{CallId, Head, Kind};

use super::local::Local;
use super::shadow_stack::Frame;
use super::traced::Traced;
use crate::record::{self, with_recorder_for_call};
use crate::subscribe;
use crate::subscribe::abi::{self, Event};
use crate::sys::arch;
use crate::sys::settings::settings;

/// How a call has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// It has returned this result.
    Returned(usize),
    /// It has made a tail call, or is a region.
    WithoutResult,
    /// An exception, a cancellation or `longjmp` has passed it.
    Unwound,
    /// It has not ended, but its thread has gone back to a call further out. The trace's reader sees that for itself.
    Suspended,
}

#[inline(always)]
fn min_duration_ns() -> u64 {
    settings().map_or(0, |settings| settings.min_duration_ns)
}

#[inline(always)]
fn operand_of(frame: Frame) -> u64 {
    if frame.stack_pointer == Frame::NOWHERE { 0 } else { frame.stack_pointer as u64 }
}

/// Under `MIN_DURATION`, an entry is only staged: its exit may take it back.
#[inline(always)]
fn record_entry(function: &Traced, frame: Frame) {
    let local = record::Local::current();
    with_recorder_for_call(
        local,
        #[inline(always)]
        |recorder| {
            let Some(number) = function.number_in(local.image()).or_else(|| function.define()) else { return };
            let record = [Head::new(Kind::Enter, CallId(0), 0, number).0, recorder.now_unordered(), operand_of(frame)];
            if min_duration_ns() == 0 { recorder.push(record) } else { recorder.stage(record) }
        },
    );
}

#[inline(always)]
pub fn record_exit(function: &Traced, frame: Frame, end: End) {
    let local = record::Local::current();
    with_recorder_for_call(
        local,
        #[inline(always)]
        |recorder| {
            // Without a number, the call was entered before a fork.
            let Some(number) = function.number_in(local.image()) else { return };
            let now = recorder.now_unordered();
            let operand = operand_of(frame);
            let entry = Head::new(Kind::Enter, CallId(0), 0, number);
            let is_brief =
                |[head, stamp, at]: [u64; 3]| head == entry.0 && at == operand && now - stamp < min_duration_ns();
            if min_duration_ns() == 0 || !recorder.retract(is_brief) {
                recorder.push([Head::new(Kind::Exit, CallId(0), (end == End::Unwound).into(), number).0, now, operand]);
            }
        },
    );
}

/// Tells the subscribers in `slots` of an entry, which has a `call` unless it is a region's, or of an exit. The vector registers are kept:
/// the function's callers may keep values in any register, and its own arguments may be wide.
#[inline(never)]
fn publish(slots: u64, function: &Traced, kind: u32, call: Option<&Call>, end: End) {
    arch::keeping_vectors(&mut || {
        let mut event = Event::new(kind, function.name().to_bytes(), function.address, 0);
        if let Some(call) = call {
            event = Event { arguments: call.arguments, ..event }.called_from(call.caller());
        }
        if let End::Returned(result) = end {
            event.result = result;
            event.settled = 1;
        }
        subscribe::publish_among(slots, &mut event);
    });
}

/// Opens a call on the thread, and returns whether it could.
#[inline(always)]
pub fn open(thread: &Local, function: &'static Traced, frame: Frame, call: Option<&Call>) -> bool {
    if !thread.frames.push(frame) {
        record::count_lost(rustix::io::Errno::NOMEM);
        return false;
    }
    if frame.is_recorded {
        record_entry(function, frame);
    }
    if let slots @ 1.. = function.subscribers(frame.is_chosen) {
        publish(slots, function, abi::ENTER, call, End::WithoutResult);
    }
    true
}

/// Closes the thread's call at a depth.
#[inline(always)]
pub fn close(thread: &Local, index: usize, end: End) {
    let frame = thread.frames.get(index);
    if let Some(function) = frame.function.filter(|_| frame.is_recorded && end != End::Suspended) {
        record_exit(function, frame, end);
    }
    thread.frames.remove(index);
    if let Some((function, slots @ 1..)) =
        frame.function.map(|function| (function, function.subscribers(frame.is_chosen)))
    {
        publish(slots, function, abi::EXIT, None, end);
    }
}
