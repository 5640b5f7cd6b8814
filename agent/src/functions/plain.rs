//! A shortcut for nearly every call: one that only the trace wants, made from the thread's innermost frame,
//! from a place that it has been made from before. It calls nothing, and changes nothing unless it succeeds.

use std::sync::atomic::Ordering::Relaxed;

use hook::{Call, Thunk};
use trace::record::{CallId, Head, Kind};

use super::frames::Frame;
use super::{Traced, handlers, marks};
use crate::recording::with_ready_lane;
use crate::thread::Thread;

#[inline(always)]
fn record(thread: &Thread, kind: Kind, function: &Traced, stack_pointer: usize, first: impl FnOnce()) -> Option<()> {
    (marks::is_plain() && function.audience(true) == 0).then_some(())?;
    let head = Head::new(kind, CallId(0), 0, function.number_in(thread.lanes.image())?);
    with_ready_lane(thread, |stamp| {
        first();
        [head.0, stamp, stack_pointer as u64]
    })
}

#[inline(always)]
fn try_enter(thread: &Thread, function: &'static Traced, call: &Call) -> Option<Thunk> {
    let hook::Registers { return_address, stack_pointer, .. } = call.caller();
    let is_wanted = function.chosen.load(Relaxed) && function.counts_every_caller();
    let is_free = !(thread.has_state.get() | thread.hub.is_sheltered() | thread.calls_off.get());
    let (thunk, (_, caller)) = (Thunk::find(return_address, &function.returns)?, thread.frames.shallow()?);
    (is_wanted && is_free && caller.get().stack_pointer > stack_pointer).then_some(())?;
    let frame = Frame { stack_pointer, function: Some(function), is_recorded: true, is_chosen: true };
    record(thread, Kind::Enter, function, stack_pointer, || thread.frames.push_shallow(frame)).map(|()| thunk)
}

#[inline(always)]
fn try_exit(thread: &Thread, function: &Traced, stack_pointer: usize) -> Option<()> {
    let (outer, own) = thread.frames.shallow()?;
    (own.get().is(function, stack_pointer) && own.get().is_recorded && outer.get().stack_pointer != stack_pointer)
        .then_some(())?;
    record(thread, Kind::Exit, function, stack_pointer, || thread.frames.pop_shallow(own))
}

pub unsafe extern "C-unwind" fn enter(call: &Call) -> usize {
    // SAFETY: `install` made the listener, for either handler.
    unsafe {
        try_enter(Thread::current(), Traced::from_context(call.context()), call)
            .map_or_else(|| handlers::enter(call), Thunk::entry)
    }
}

pub unsafe extern "C-unwind" fn exit(call: &Call) -> usize {
    // SAFETY: `Traced::leak` made the listener, for either handler.
    unsafe {
        let done = try_exit(Thread::current(), Traced::from_context(call.context()), call.caller().stack_pointer);
        if done.is_some() { call.result() } else { handlers::exit(call) }
    }
}
