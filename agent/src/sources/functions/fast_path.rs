//! The fast path for nearly every call: one that only the trace wants, made from the thread's innermost frame, from a
//! place that it has been made from before. It calls no function, and changes nothing unless it succeeds.
//!
//! It looks at nothing that rarely changes. The handler does, and [`validate`]s the thread and the function for an epoch.

use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use hook::{Call, FastPath, FastPathResult, Hook, Preserve, Thunk};
use trace::record::{CallId, Head, Kind};

use super::local::{Local, Prepared, may_be_in_agent};
use super::shadow_stack::Frame;
use super::traced::{Tagged, Traced};
use super::{handlers, switches};
use crate::record::{self, ReadyRecorder};
use crate::sys::fast_path::Epoch;
use crate::sys::{arch, fork};

/// Lets this thread's later calls of this function take the fast path, if nothing speaks against that.
#[inline(always)]
pub fn validate(thread: &Local, function: &Traced) -> Option<()> {
    let epoch = Epoch::current()?;
    if function.validated.load().tag != epoch.to_bits() {
        let image = record::Local::current().image();
        let is_chosen = function.is_chosen.load(Relaxed) && function.counts_every_caller();
        (switches::records_every_call() && is_chosen && function.subscribers(true) == 0 && fork::is_current(image))
            .then_some(())?;
        function.validated.store(Tagged { number: function.number_in(image)?, tag: epoch.to_bits() });
    }
    if !thread.validation.is_for(epoch) {
        let prepared =
            Prepared { recorder: ReadyRecorder::of(record::Local::current())?, frames: thread.frames.first_chunk()? };
        // A signal handler must not find a valid epoch beside half of this.
        thread.validation.clear();
        compiler_fence(SeqCst);
        thread.prepared.set(MaybeUninit::new(prepared));
        compiler_fence(SeqCst);
        thread.validation.set(epoch);
    }
    Some(())
}

/// The thread's data, what it has prepared, and the head of the function's record, if all are valid in the current epoch.
#[inline(always)]
fn validated(function: &Traced, kind: Kind) -> Option<(&'static Local, Prepared, Head)> {
    let Tagged { number, tag } = function.validated.load();
    let epoch = Epoch::from_bits(tag);
    (epoch.is_current() && arch::looks_native()).then_some(())?;
    let thread = Local::current();
    thread.validation.is_for(epoch).then_some(())?;
    // SAFETY: `validate` initialises it before it sets the thread's epoch.
    Some((thread, unsafe { thread.prepared.get().assume_init() }, Head::new(kind, CallId(0), 0, number)))
}

/// # Safety
///
/// The call must have come through an [`entry_hook`].
#[inline(always)]
unsafe fn try_enter(call: &Call) -> Option<usize> {
    // SAFETY: the context is an entry hook's.
    let function = unsafe { Traced::from_context(call.context()) };
    let hook::Registers { return_address, stack_pointer, .. } = call.caller();
    let thunk = Thunk::find(return_address, &function.exit_listener)?;
    let (thread, prepared, head) = validated(function, Kind::Enter)?;
    (!may_be_in_agent() && !thread.is_off.get()).then_some(())?;
    let top = prepared.frames.top(&thread.frames)?;
    (top.innermost().stack_pointer > stack_pointer).then_some(())?;
    let frame = Frame { stack_pointer, function: Some(function), is_recorded: true, is_chosen: true };
    // SAFETY: the recorder is this thread's, and its epoch is the current one.
    unsafe {
        prepared.recorder.push(
            head,
            stack_pointer,
            #[inline(always)]
            || top.push(frame),
        )
    }
    .map(|()| thunk.entry())
}

/// # Safety
///
/// The call must have come through an [`exit_hook`].
#[inline(always)]
unsafe fn try_exit(call: &Call) -> Option<usize> {
    // SAFETY: the context is an exit hook's.
    let function = unsafe { Traced::from_context(call.context()) };
    let (thread, prepared, head) = validated(function, Kind::Exit)?;
    let stack_pointer = call.caller().stack_pointer;
    let top = prepared.frames.top(&thread.frames)?;
    (top.innermost().is(function, stack_pointer) && top.innermost().is_recorded).then_some(())?;
    (top.outer().stack_pointer != stack_pointer).then_some(())?;
    // SAFETY: the recorder is this thread's, and its epoch is the current one.
    unsafe {
        prepared.recorder.push(
            head,
            stack_pointer,
            #[inline(always)]
            || top.pop(),
        )
    }
    .map(|()| call.result())
}

/// The hook that tries `$fast`, and runs `$slow` if that declines. `$fast` runs before the vector registers are saved, if
/// its compiled code uses none of them.
macro_rules! hook {
    ($fast:ident, $slow:path, $function:expr) => {{
        unsafe extern "C" fn fast(call: &Call) -> FastPathResult {
            // SAFETY: only the hook that is made below leads here.
            unsafe { $fast(call) }.into()
        }
        unsafe extern "C-unwind" fn both(call: &Call) -> usize {
            // SAFETY: only the hook that is made below leads here.
            unsafe { $fast(call).unwrap_or_else(|| $slow(call)) }
        }
        static FAST_PATH: LazyLock<FastPath> = LazyLock::new(|| FastPath::checked(fast));
        let handler = if *FAST_PATH == FastPath::default() { both } else { $slow };
        Hook { preserve: Preserve::Frame, fast_path: *FAST_PATH, ..Hook::new(handler, $function as usize) }
    }};
}

pub fn entry_hook(function: *const Traced) -> Hook {
    hook!(try_enter, handlers::enter, function)
}

pub fn exit_hook(function: *const Traced) -> Hook {
    hook!(try_exit, handlers::exit, function)
}
