//! The fast path for nearly every call: one that only the trace wants, made from the thread's innermost frame, from a
//! place that it has been made from before. It calls no function, and changes nothing unless it succeeds.
//!
//! It looks at nothing that rarely changes. The handler does, and [`validate`]s the thread and the function for an epoch.

use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use hook::{Call, FastPath, FastPathResult, Hook, Preserve, Thunk};
use trace::clock::Clock;
use trace::record::Head;

use super::emit::{is_entry_since, min_duration_ns};
use super::local::{Local, Prepared, may_be_in_agent};
use super::shadow_stack::Frame;
use super::ticks::ticks;
use super::traced::{Tagged, Traced};
use super::values::{FIXED_WORDS, Plan};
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
        (switches::records_every_depth() && is_chosen && function.subscribers(true) == 0 && fork::is_current(image))
            .then_some(())?;
        function.validated.store(Tagged { number: function.number_in(image)?, tag: epoch.to_bits() });
    }
    if !thread.validation.is_for(epoch) {
        let prepared = Prepared {
            recorder: ReadyRecorder::of(record::Local::current())?,
            frames: thread.frames.first_chunk()?,
            min_ticks: ticks(Clock::Counter, min_duration_ns()),
        };
        // A signal handler must not find a valid epoch beside half of this.
        thread.validation.clear();
        compiler_fence(SeqCst);
        thread.prepared.set(MaybeUninit::new(prepared));
        compiler_fence(SeqCst);
        thread.validation.set(epoch);
    }
    Some(())
}

/// The thread's data, what it has prepared, and the function's number, if all are valid in the current epoch.
#[inline(always)]
fn validated(function: &Traced) -> Option<(&'static Local, Prepared, u32)> {
    let Tagged { number, tag } = function.validated.load();
    let epoch = Epoch::from_bits(tag);
    (epoch.is_current() && arch::looks_native()).then_some(())?;
    let thread = Local::current();
    thread.validation.is_for(epoch).then_some(())?;
    // SAFETY: `validate` initialises it before it sets the thread's epoch.
    Some((thread, unsafe { thread.prepared.get().assume_init() }, number))
}

/// The stamp for an event, unless the thread's CPU clock must be read first.
#[inline(always)]
fn stamp(thread: &Local) -> Option<u64> {
    Some(Clock::Counter.roughly_now()).filter(|&now| now < thread.cpu_reading.due.get())
}

/// A closure that changes the shadow stack, and then gives the record of that change. Left to itself, the compiler may not inline it.
macro_rules! after {
    ($change:expr, $record:expr) => {
        std::convert::identity(
            #[inline(always)]
            || {
                $change;
                $record
            },
        )
    };
}

/// `STAGES` is for `MIN_DURATION`, and `VALUES` for a function that has a plan.
///
/// # Safety
///
/// The call must have come through an [`entry_hook`].
#[inline(always)]
unsafe fn try_enter<const STAGES: bool, const VALUES: bool>(call: &Call) -> Option<usize> {
    // SAFETY: the context is an entry hook's.
    let function = unsafe { Traced::from_context(call.context()) };
    let registers: &[u8] = if VALUES { function.plan?.registers.as_deref()? } else { &[] };
    let hook::Registers { return_address, stack_pointer, .. } = call.caller();
    let thunk = Thunk::find(return_address, &function.exit_listener)?;
    let (thread, prepared, number) = validated(function)?;
    (!may_be_in_agent() && !thread.is_off.get()).then_some(())?;
    let top = prepared.frames.top(&thread.frames)?;
    (top.innermost().stack_pointer > stack_pointer).then_some(())?;
    let value_words = registers.len() as u16;
    let frame = Frame {
        stack_pointer,
        function: Some(function),
        is_recorded: true,
        is_chosen: true,
        value_words,
        off_cpu_us: 0,
    };
    let head = Head::of_call(false, number, registers.len());
    // SAFETY: the recorder is this thread's, and its epoch is the current one.
    unsafe {
        prepared.recorder.with_writer(
            #[inline(always)]
            |writer| {
                let record = [head.0, stamp(thread)?, stack_pointer as u64];
                if !STAGES && !VALUES {
                    return writer.push_if_room(after!(top.push(frame), record)).then_some(());
                }
                writer.producer.has_room(FIXED_WORDS + registers.len()).then_some(())?;
                top.push(frame);
                let values = registers.iter().map(|&rank| call.integer_register(rank.into()).unwrap_or(0) as u64);
                writer.stage(record, values);
                if !STAGES {
                    writer.producer.publish();
                }
                Some(())
            },
        )
    }
    .map(|()| thunk.entry())
}

/// # Safety
///
/// The call must have come through an [`exit_hook`].
#[inline(always)]
unsafe fn try_exit<const STAGES: bool, const VALUES: bool>(call: &Call) -> Option<usize> {
    // SAFETY: the context is an exit hook's.
    let function = unsafe { Traced::from_context(call.context()) };
    let (thread, prepared, number) = validated(function)?;
    let stack_pointer = call.caller().stack_pointer;
    let top = prepared.frames.top(&thread.frames)?;
    let frame = top.innermost();
    (frame.is(function, stack_pointer) && frame.is_recorded && (!STAGES || frame.off_cpu_us == 0)).then_some(())?;
    (top.outer().stack_pointer != stack_pointer).then_some(())?;
    // SAFETY: the recorder is this thread's, and its epoch is the current one.
    unsafe {
        prepared.recorder.with_writer(
            #[inline(always)]
            |writer| {
                let now = stamp(thread)?;
                let since = now.saturating_sub(prepared.min_ticks);
                let length = FIXED_WORDS + usize::from(frame.value_words);
                if STAGES
                    && writer.producer.retract(
                        length,
                        #[inline(always)]
                        |record| is_entry_since(record, number, frame, since),
                    )
                {
                    top.pop();
                    return Some(());
                }
                let operand = stack_pointer as u64;
                let is_pushed = if VALUES {
                    function.plan?.has_integer_result().then_some(())?;
                    let record = [Head::of_call(true, number, 1).0, now, operand, call.result() as u64];
                    writer.push_if_room(after!(top.pop(), record))
                } else {
                    writer.push_if_room(after!(top.pop(), [Head::of_call(true, number, 0).0, now, operand]))
                };
                is_pushed.then_some(())
            },
        )
    }
    .map(|()| call.result())
}

/// The hook that tries `$fast`, and runs `$slow` if that declines. `$fast` runs before the vector registers are saved, if
/// its compiled code uses none of them.
macro_rules! hook {
    ($fast:path, $slow:path, $function:expr) => {{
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

/// The [`hook`] with the variant of `$fast` that suits the settings and the function.
macro_rules! suitable_hook {
    ($fast:ident, $slow:path, $function:expr, $has_values:expr) => {
        match (min_duration_ns() != 0, $has_values) {
            (false, false) => hook!($fast::<false, false>, $slow, $function),
            (false, true) => hook!($fast::<false, true>, $slow, $function),
            (true, false) => hook!($fast::<true, false>, $slow, $function),
            (true, true) => hook!($fast::<true, true>, $slow, $function),
        }
    };
}

pub fn entry_hook(function: &'static Traced) -> Hook {
    suitable_hook!(try_enter, handlers::enter, std::ptr::from_ref(function), function.plan.is_some())
}

pub fn exit_hook(function: *const Traced, plan: Option<&Plan>) -> Hook {
    suitable_hook!(try_exit, handlers::exit, function, plan.is_some_and(|plan| plan.result.is_some()))
}
