//! A shortcut for nearly every call: one that only the trace wants, made from the thread's innermost frame,
//! from a place that it has been made from before. It calls nothing, and changes nothing unless it succeeds.
//!
//! What rarely changes is not looked at here. The handler looks, and [`admit`]s the thread and the function for an [`Era`].

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};

use hook::{Call, FastPath, FastPathResult, Hook, Preserve, Thunk};
use trace::record::{CallId, Head, Kind};

use super::frames::{Frame, Shallow};
use super::{Traced, handlers, marks};
use crate::recording::ReadyLane;
use crate::state::{self, Era};
use crate::thread::Thread;

/// What a thread needs for the shortcut.
#[derive(Clone, Copy)]
struct Pass {
    era: Era,
    lane: ReadyLane,
    frames: Shallow,
}

/// A thread's [`Pass`]. All zeros is none.
pub struct Admission {
    /// The number of its era, or 0 while it is not whole.
    era: Cell<u32>,
    pass: Cell<MaybeUninit<Pass>>,
}

/// A function's number in the trace, and then that of the era that it is admitted for.
pub struct Ticket(AtomicU64);

impl Default for Ticket {
    /// No era has an even number, and no thread this one.
    fn default() -> Self {
        Self(AtomicU64::new(2))
    }
}

/// Lets later calls take the shortcut, if nothing speaks against that.
#[inline(always)]
pub fn admit(thread: &Thread, function: &Traced) -> Option<()> {
    let (era, own) = (Era::current()?, &thread.admission);
    if function.ticket.0.load(Relaxed) as u32 != era.number {
        (marks::is_plain() && function.chosen.load(Relaxed) && function.counts_every_caller()).then_some(())?;
        (function.audience(true) == 0 && state::is_current(thread.lanes.image())).then_some(())?;
        let number = function.number_in(thread.lanes.image())?;
        function.ticket.0.store(u64::from(number) << 32 | u64::from(era.number), Release);
    }
    if own.era.get() != era.number {
        let pass = Pass { era, lane: ReadyLane::of(thread)?, frames: thread.frames.shallow()? };
        own.era.set(0);
        compiler_fence(SeqCst);
        own.pass.set(MaybeUninit::new(pass));
        compiler_fence(SeqCst);
        own.era.set(era.number);
    }
    Some(())
}

/// The thread's pass, and the head of the function's record, if both are admitted.
#[inline(always)]
fn admitted(thread: &Thread, function: &Traced, kind: Kind) -> Option<(Pass, Head)> {
    let ticket = function.ticket.0.load(Acquire);
    // SAFETY: the thread's number is an era's, so the pass is whole.
    let pass =
        (thread.admission.era.get() == ticket as u32).then(|| unsafe { thread.admission.pass.get().assume_init() })?;
    (!pass.era.is_over()).then_some((pass, Head::new(kind, CallId(0), 0, (ticket >> 32) as u32)))
}

#[inline(always)]
unsafe fn try_enter(call: &Call) -> Option<usize> {
    // SAFETY: `entry_hook` gave the context.
    let (thread, function) = (Thread::current(), unsafe { Traced::from_context(call.context()) });
    let hook::Registers { return_address, stack_pointer, .. } = call.caller();
    (!thread.has_state.get() && !thread.hub.is_sheltered() && !thread.calls_off.get()).then_some(())?;
    let thunk = Thunk::find(return_address, &function.returns)?;
    let (pass, head) = admitted(thread, function, Kind::Enter)?;
    let top = pass.frames.top(&thread.frames)?;
    (top.innermost().stack_pointer > stack_pointer).then_some(())?;
    let frame = Frame { stack_pointer, function: Some(function), is_recorded: true, is_chosen: true };
    // SAFETY: it is the thread's, and its era is not over.
    unsafe {
        pass.lane.push(
            head,
            stack_pointer,
            #[inline(always)]
            || top.push(frame),
        )
    }
    .map(|()| thunk.entry())
}

#[inline(always)]
unsafe fn try_exit(call: &Call) -> Option<usize> {
    // SAFETY: `exit_hook` gave the context.
    let (thread, function) = (Thread::current(), unsafe { Traced::from_context(call.context()) });
    let ((pass, head), stack_pointer) = (admitted(thread, function, Kind::Exit)?, call.caller().stack_pointer);
    let top = pass.frames.top(&thread.frames)?;
    (top.innermost().is(function, stack_pointer) && top.innermost().is_recorded).then_some(())?;
    (top.outer().stack_pointer != stack_pointer).then_some(())?;
    // SAFETY: it is the thread's, and its era is not over.
    unsafe {
        pass.lane.push(
            head,
            stack_pointer,
            #[inline(always)]
            || top.pop(),
        )
    }
    .map(|()| call.result())
}

/// The hook that tries `$plain`, where it can before the vector registers are saved, and otherwise runs `$general`.
macro_rules! hook {
    ($plain:ident, $general:path, $function:expr) => {{
        unsafe extern "C" fn shortcut(call: &Call) -> FastPathResult {
            // SAFETY: the listener has the context below.
            unsafe { $plain(call) }.into()
        }
        unsafe extern "C-unwind" fn both(call: &Call) -> usize {
            // SAFETY: as above.
            unsafe { $plain(call).unwrap_or_else(|| $general(call)) }
        }
        static SHORTCUT: LazyLock<FastPath> = LazyLock::new(|| FastPath::checked(shortcut));
        let handler = if *SHORTCUT == FastPath::default() { both } else { $general };
        Hook { preserve: Preserve::Frame, fast_path: *SHORTCUT, ..Hook::new(handler, $function as usize) }
    }};
}

pub fn entry_hook(function: *const Traced) -> Hook {
    hook!(try_enter, handlers::enter, function)
}

pub fn exit_hook(function: *const Traced) -> Hook {
    hook!(try_exit, handlers::exit, function)
}
