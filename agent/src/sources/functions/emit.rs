//! Tells the trace and subscribers of an entry or an exit.

use hook::Call;
use trace::record::{CallId, Head, Kind};

use super::local::Local;
use super::off_cpu;
use super::shadow_stack::Frame;
use super::ticks::ticks;
use super::traced::Traced;
use super::values::{self, FIXED_WORDS};
use crate::record::{self, ThreadRecorder, with_recorder_for_call};
use crate::subscribe;
use crate::subscribe::abi::{self, Event};
use crate::sys::arch;
use crate::sys::settings::settings;

/// How a call has ended.
#[derive(Clone, Copy)]
pub enum End<'a> {
    /// It has returned, with these registers.
    Returned(&'a Call),
    /// It has made a tail call, or is a region.
    WithoutResult,
    /// An exception, a cancellation or `longjmp` has passed it.
    Unwound,
    /// It has not ended, but its thread has gone back to a call further out. The trace's reader sees that for itself.
    Suspended,
}

#[inline(always)]
pub fn min_duration_ns() -> u64 {
    settings().map_or(0, |settings| settings.min_duration_ns)
}

#[inline(always)]
fn operand_of(frame: Frame) -> u64 {
    if frame.stack_pointer == Frame::NOWHERE { 0 } else { frame.stack_pointer as u64 }
}

/// Whether the record that starts with these words is the entry of a frame's call, and is from after the stamp `since`.
#[inline(always)]
pub fn is_entry_since([head, stamp, operand]: [u64; FIXED_WORDS], number: u32, frame: Frame, since: u64) -> bool {
    head == Head::of_call(false, number, frame.value_words.into()).0 && operand == operand_of(frame) && stamp > since
}

/// Records the entry of the thread's innermost call. Under `MIN_DURATION` it is only staged: its exit may take it back.
#[inline(always)]
fn record_entry(thread: &Local, function: &Traced, frame: Frame, call: Option<&Call>) {
    let local = record::Local::current();
    with_recorder_for_call(
        local,
        #[inline(always)]
        |recorder| {
            let Some(number) = function.number_in(local.image()).or_else(|| function.define()) else { return };
            let index = thread.frames.depth().wrapping_sub(1);
            let mut stage = |record: &mut [u64]| {
                let head = Head::of_call(false, number, record.len() - FIXED_WORDS);
                [record[0], record[1], record[2]] =
                    [head.0, off_cpu::stamp(thread, recorder, index), operand_of(frame)];
                recorder.stage(record);
            };
            match function.plan.zip(call) {
                Some((plan, call)) => values::with_record(&plan.arguments, call, &mut |record| {
                    thread.frames.set(index, Frame { value_words: (record.len() - FIXED_WORDS) as u16, ..frame });
                    stage(record);
                }),
                None => stage(&mut [0; FIXED_WORDS]),
            }
            if min_duration_ns() == 0 {
                recorder.publish();
            }
        },
    );
}

#[inline(always)]
fn push_exit(recorder: &mut ThreadRecorder, function: &Traced, number: u32, stamp: u64, operand: u64, end: End<'_>) {
    if let End::Returned(call) = end
        && let Some(result) = function.plan.and_then(|plan| plan.result)
    {
        return values::with_record(&[result], call, &mut |record| {
            let head = Head::of_call(true, number, record.len() - FIXED_WORDS);
            [record[0], record[1], record[2]] = [head.0, stamp, operand];
            recorder.stage(record);
            recorder.publish();
        });
    }
    recorder.push([Head::new(Kind::Exit, CallId(0), matches!(end, End::Unwound).into(), number).0, stamp, operand]);
}

/// Records the exit of the thread's call at a depth, or of one that has no frame but `frame`.
#[inline(always)]
pub fn record_exit(thread: &Local, function: &Traced, index: Option<usize>, frame: Frame, end: End<'_>) {
    let local = record::Local::current();
    with_recorder_for_call(
        local,
        #[inline(always)]
        |recorder| {
            // Without a number, the call was entered before a fork.
            let Some(number) = function.number_in(local.image()) else { return };
            let now = off_cpu::stamp(thread, recorder, thread.frames.depth());
            // A reading may just have charged the frame.
            let frame = index.map_or(frame, |index| thread.frames.get(index));
            let since = now.saturating_sub(ticks(recorder.clock(), min_duration_ns()));
            let length = FIXED_WORDS + usize::from(frame.value_words);
            if since == now || !recorder.retract(length, |record| is_entry_since(record, number, frame, since)) {
                off_cpu::release(recorder, frame, now);
                push_exit(recorder, function, number, now, operand_of(frame), end);
            } else if let Some(index) = index.filter(|_| frame.off_cpu_us != 0) {
                off_cpu::charge(thread, recorder, index, now, frame.off_cpu_ns());
            }
        },
    );
}

/// Tells the subscribers in `slots` of an entry, which has a `call` unless it is a region's, or of an exit. The vector registers are kept:
/// the function's callers may keep values in any register, and its own arguments may be wide.
#[inline(never)]
fn publish(slots: u64, function: &Traced, kind: u32, call: Option<&Call>, end: End<'_>) {
    arch::keeping_vectors(&mut || {
        let mut event = Event::new(kind, function.name().to_bytes(), function.address, 0);
        if let Some(call) = call {
            event = Event { arguments: call.arguments, ..event }.called_from(call.caller());
        }
        if let End::Returned(call) = end {
            event.result = call.result();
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
        record_entry(thread, function, frame, call);
    }
    if let slots @ 1.. = function.subscribers(frame.is_chosen) {
        publish(slots, function, abi::ENTER, call, End::WithoutResult);
    }
    true
}

/// Closes the thread's call at a depth.
#[inline(always)]
pub fn close(thread: &Local, index: usize, end: End<'_>) {
    let frame = thread.frames.get(index);
    if let Some(function) = frame.function.filter(|_| frame.is_recorded && !matches!(end, End::Suspended)) {
        record_exit(thread, function, Some(index), frame, end);
    }
    thread.frames.remove(index);
    if let Some((function, slots @ 1..)) =
        frame.function.map(|function| (function, function.subscribers(frame.is_chosen)))
    {
        publish(slots, function, abi::EXIT, None, end);
    }
}
