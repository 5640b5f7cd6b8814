//! Measures what tracing adds to a call, so that reports can say how much of a short function's time is the tracer's.
//!
//! It times an empty function that is hooked like any other. That has the number 0, whose records readers skip.

use std::hint::black_box;

use hook::symbols::Function;
use trace::clock::monotonic_ns;
use trace::message::Message;

use super::fast_path;
use super::local::Local;
use super::switches::is_recording;
use super::traced::Traced;
use crate::loader::patcher;
use crate::record;
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::settings::settings;

const ROUNDS: usize = 6;
const CALLS_IN_A_ROUND: u64 = 32;

static COST_NS: Guarded<Option<u32>> = Guarded::new(None);

extern "C" fn empty() {}

/// The hooked empty function, unless a subscriber would hear of its calls.
fn hook_empty(held: Held<'_>) -> Option<extern "C" fn()> {
    let address = empty as *const () as usize;
    let probe = Some(Traced::probe(address, fast_path::exit_hook)).filter(|probe| probe.subscribers(true) == 0)?;
    let own = record::modules::modules(held).at(address)?.module;
    let stub = patcher(held).wrap(&own, Function { address, size: 0 }, fast_path::entry_hook(probe)).ok()?;
    // SAFETY: the stub goes on to `empty`.
    Some(unsafe { std::mem::transmute::<usize, extern "C" fn()>(stub) })
}

#[inline(never)]
fn time_round(hooked: extern "C" fn()) -> u64 {
    let start_ns = monotonic_ns();
    // Each call site needs a thunk, so the loop must not be unrolled.
    (0..black_box(CALLS_IN_A_ROUND)).for_each(|_| black_box(hooked)());
    (monotonic_ns() - start_ns) / CALLS_IN_A_ROUND
}

/// Measures the cost and tells the trace, if the process has begun to record calls. The lock must not be held.
pub fn measure_cost() {
    let has_globs = settings().is_some_and(|settings| settings.function_globs().next().is_some());
    if has_globs
        && is_recording(Local::current(), 0)
        && let Some(Some(hooked)) = lock::with(hook_empty)
    {
        let least_ns = (0..ROUNDS).map(|_| time_round(hooked)).min().and_then(|ns| ns.try_into().ok());
        lock::with(|held| {
            *COST_NS.borrow_mut(held) = least_ns;
            tell(held);
        });
    }
}

/// Tells the current image the cost, if that is known.
pub fn tell(held: Held<'_>) {
    if let Some(cost_ns) = *COST_NS.borrow(held) {
        record::message(held, Message::CallCost(cost_ns));
    }
}
