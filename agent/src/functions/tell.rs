//! Tells the trace and subscribers of an entry or an exit.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use trace::message::{Definition, Message, Unhooked};
use trace::record::{CallId, Head, Kind};

use super::Traced;
use super::frames::Frame;
use crate::abi::{self, Event};
use crate::hub;
use crate::recording::{self, with_spare_lane};
use crate::start::settings;
use crate::state::{self, State};
use crate::thread::Thread;

/// How a call has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// With this result.
    Returned(usize),
    /// By a jump to another function, or as a region does.
    Passed,
    Unwound,
    /// It has not, but its thread has gone back to a call further out. The trace's reader sees that for itself.
    Suspended,
}

impl Traced {
    #[inline(always)]
    pub(super) fn number_in(&self, image: u32) -> Option<u32> {
        let known = self.number.load(Acquire);
        (known >> 32 == u64::from(image)).then_some(known as u32)
    }

    /// Its definition is in the first ring before any thread can learn the number.
    #[cold]
    fn define(&self) -> Option<u32> {
        state::with(|State { recorder, functions, .. }| {
            let image = recorder.serial();
            self.number_in(image).unwrap_or_else(|| {
                let number = if functions.numbered.0 == image { functions.numbered.1 + 1 } else { 1 };
                functions.numbered = (image, number);
                recorder.message(Message::Definition(Definition { number, function: self.described() }));
                self.number.store(u64::from(image) << 32 | u64::from(number), Release);
                number
            })
        })
    }

    /// Has the trace say, once, why some of its calls are recorded with no duration.
    #[cold]
    pub(super) fn lacks_exit(&self, cause: impl std::fmt::Display) {
        if !self.is_partial.swap(true, Relaxed) {
            state::with(|state| {
                let reason = format!("some of its calls are counted with no duration, because {cause}");
                state.recorder.message(Message::Unhooked(Unhooked { function: self.described(), reason }));
            });
        }
    }
}

#[inline(always)]
fn min_duration_ns() -> u64 {
    settings().map_or(0, |settings| settings.min_duration_ns)
}

#[inline(always)]
fn place_of(frame: Frame) -> u64 {
    if frame.stack_pointer == Frame::NOWHERE { 0 } else { frame.stack_pointer as u64 }
}

/// With a least duration, an entry is only staged: its exit may take it back.
#[inline(always)]
fn record_entry(thread: &Thread, function: &Traced, frame: Frame) {
    with_spare_lane(
        thread,
        #[inline(always)]
        |lane| {
            let Some(number) = function.number_in(thread.lanes.image()).or_else(|| function.define()) else { return };
            let record = [Head::new(Kind::Enter, CallId(0), 0, number).0, lane.roughly_now(), place_of(frame)];
            if min_duration_ns() == 0 { lane.push(record) } else { lane.stage(record) }
        },
    );
}

#[inline(always)]
pub fn record_exit(thread: &Thread, function: &Traced, frame: Frame, end: End) {
    with_spare_lane(
        thread,
        #[inline(always)]
        |lane| {
            // Without a number, the call was entered before a fork.
            let Some(number) = function.number_in(thread.lanes.image()) else { return };
            let (now, place, entry) =
                (lane.roughly_now(), place_of(frame), Head::new(Kind::Enter, CallId(0), 0, number));
            let is_brief =
                |[head, stamp, at]: [u64; 3]| (head, at) == (entry.0, place) && now - stamp < min_duration_ns();
            if min_duration_ns() == 0 || !lane.retract(is_brief) {
                lane.push([Head::new(Kind::Exit, CallId(0), (end == End::Unwound).into(), number).0, now, place]);
            }
        },
    );
}

/// Keeps the calling thread's staged entries, as its image is about to end.
pub fn publish_staged() {
    if min_duration_ns() != 0 && recording::is_on() {
        with_spare_lane(Thread::current(), |lane| lane.publish());
    }
}

/// The function's callers may keep values in any register, and its own arguments may be wide.
#[inline(never)]
fn announce(audience: u64, function: &Traced, arguments: Option<&[usize; 6]>, end: End) {
    crate::arch::keeping_vectors(&mut || {
        let kind = if arguments.is_some() { abi::ENTER } else { abi::EXIT };
        let mut event = Event::new(kind, function.name().to_bytes(), function.address, 0);
        event.arguments = arguments.copied().unwrap_or_default();
        if let End::Returned(result) = end {
            (event.result, event.settled) = (result, 1);
        }
        hub::publish_among(audience, &mut event);
    });
}

/// Opens a call on the thread, and says whether it could.
#[inline(always)]
pub fn open(thread: &Thread, function: &'static Traced, frame: Frame, arguments: &[usize; 6]) -> bool {
    if !thread.frames.push(frame) {
        recording::lose(rustix::io::Errno::NOMEM);
        return false;
    }
    if frame.is_recorded {
        record_entry(thread, function, frame);
    }
    if let audience @ 1.. = function.audience(frame.is_chosen) {
        announce(audience, function, Some(arguments), End::Passed);
    }
    true
}

/// Closes the thread's call at a depth.
#[inline(always)]
pub fn close(thread: &Thread, index: usize, end: End) {
    let frame = thread.frames.get(index);
    if let Some(function) = frame.function.filter(|_| frame.is_recorded && end != End::Suspended) {
        record_exit(thread, function, frame, end);
    }
    thread.frames.remove(index);
    if let Some((function, audience @ 1..)) =
        frame.function.map(|function| (function, function.audience(frame.is_chosen)))
    {
        announce(audience, function, None, end);
    }
}
