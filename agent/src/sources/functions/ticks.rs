//! Turns times into ticks of the clock that stamps events, so that a hook can compare durations.
//!
//! The trace's reader works out the counter's exact rate afterwards. This one is within a thousandth of that.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use trace::clock::{Clock, monotonic_ns};

const MEASURING_NS: u64 = 100_000;

/// The counter's ticks for each nanosecond, with 32 binary places. 0 until it has been measured.
static RATE: AtomicU64 = AtomicU64::new(0);

#[cold]
fn measure_rate() -> u64 {
    let first = Clock::Counter.sample();
    while monotonic_ns() - first.monotonic_ns < MEASURING_NS {}
    let last = Clock::Counter.sample();
    let ticks = u128::from(last.stamp.wrapping_sub(first.stamp));
    let rate = (((ticks << 32) / u128::from(last.monotonic_ns - first.monotonic_ns)) as u64).max(1);
    RATE.store(rate, Relaxed);
    rate
}

/// A time in ticks of a clock. It is 0 only for no time.
#[inline(always)]
pub fn ticks(clock: Clock, nanoseconds: u64) -> u64 {
    if clock == Clock::System || nanoseconds == 0 {
        return nanoseconds;
    }
    let rate = match RATE.load(Relaxed) {
        0 => measure_rate(),
        known => known,
    };
    ((u128::from(nanoseconds) * u128::from(rate)) >> 32).clamp(1, u64::MAX.into()) as u64
}
