//! A shortcut for nearly every call: one that only the trace wants, made from the thread's innermost frame,
//! from a place that it has been made from before. It calls nothing, and changes nothing unless it succeeds.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use hook::{Attempt, Call, Hook, Preserve, Shortcut, Thunk};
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
unsafe fn try_enter(call: &Call) -> Option<usize> {
    // SAFETY: `entry_hook` gave the context.
    let (thread, function) = (Thread::current(), unsafe { Traced::from_context(call.context()) });
    let hook::Registers { return_address, stack_pointer, .. } = call.caller();
    (function.chosen.load(Relaxed) && function.counts_every_caller()).then_some(())?;
    (!thread.has_state.get() && !thread.hub.is_sheltered() && !thread.calls_off.get()).then_some(())?;
    let (thunk, (_, caller)) = (Thunk::find(return_address, &function.returns)?, thread.frames.shallow()?);
    (caller.get().stack_pointer > stack_pointer).then_some(())?;
    let frame = Frame { stack_pointer, function: Some(function), is_recorded: true, is_chosen: true };
    record(thread, Kind::Enter, function, stack_pointer, || thread.frames.push_shallow(frame)).map(|()| thunk.entry())
}

#[inline(always)]
unsafe fn try_exit(call: &Call) -> Option<usize> {
    // SAFETY: `exit_hook` gave the context.
    let (thread, function) = (Thread::current(), unsafe { Traced::from_context(call.context()) });
    let stack_pointer = call.caller().stack_pointer;
    let (outer, own) = thread.frames.shallow()?;
    (own.get().is(function, stack_pointer) && own.get().is_recorded && outer.get().stack_pointer != stack_pointer)
        .then_some(())?;
    record(thread, Kind::Exit, function, stack_pointer, || thread.frames.pop_shallow(own)).map(|()| call.result())
}

/// The hook that tries `$plain`, where it can before the vector registers are saved, and otherwise runs `$general`.
macro_rules! hook {
    ($plain:ident, $general:path, $function:expr) => {{
        unsafe extern "C" fn shortcut(call: &Call) -> Attempt {
            // SAFETY: the listener has the context below.
            unsafe { $plain(call) }.into()
        }
        unsafe extern "C-unwind" fn both(call: &Call) -> usize {
            // SAFETY: as above.
            unsafe { $plain(call).unwrap_or_else(|| $general(call)) }
        }
        static SHORTCUT: LazyLock<Shortcut> = LazyLock::new(|| Shortcut::checked(shortcut));
        let handler = if *SHORTCUT == Shortcut::default() { both } else { $general };
        Hook { handler, context: $function as usize, preserve: Preserve::Frame, shortcut: *SHORTCUT }
    }};
}

pub fn entry_hook(function: *const Traced) -> Hook {
    hook!(try_enter, handlers::enter, function)
}

pub fn exit_hook(function: *const Traced) -> Hook {
    hook!(try_exit, handlers::exit, function)
}
