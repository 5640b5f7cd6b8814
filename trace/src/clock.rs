//! The stamps on events, and the samples that turn them into nanoseconds.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::time::{ClockId, clock_gettime};

use crate::file::read_small;

/// Once the counter is forbidden, its ticks for each nanosecond, with 32 binary places. 0 until then.
static ESTIMATED_RATE: AtomicU64 = AtomicU64::new(0);
/// What the counter would have read when the monotonic clock was 0, at that rate.
static ESTIMATED_ORIGIN: AtomicU64 = AtomicU64::new(0);

fn ticks(nanoseconds: u64, rate: u64) -> u64 {
    ((u128::from(nanoseconds) * u128::from(rate)) >> 32) as u64
}

/// Stops this process from reading the CPU's counter, which the vDSO does too. From then on [`counter`] works its value out
/// from the kernel's clock, so that stamps go on from where they were. Measuring the rate for that takes 10 ms.
pub fn forbid_counter() {
    if is_counter_forbidden() {
        return;
    }
    let first = Clock::Counter.sample();
    while monotonic_ns() - first.monotonic_ns < 10_000_000 {
        let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 0, tv_nsec: 1_000_000 });
    }
    let last = Clock::Counter.sample();
    let rate =
        (u128::from(last.stamp.wrapping_sub(first.stamp)) << 32) / u128::from(last.monotonic_ns - first.monotonic_ns);
    ESTIMATED_ORIGIN.store(last.stamp.wrapping_sub(ticks(last.monotonic_ns, rate as u64)), Relaxed);
    ESTIMATED_RATE.store((rate as u64).max(1), Release);
}

/// Whether [`forbid_counter`] has been called. [`Clock::roughly_now`] must not be used then.
#[inline(always)]
pub fn is_counter_forbidden() -> bool {
    ESTIMATED_RATE.load(Acquire) != 0
}

/// Reads the CPU's counter, after every earlier instruction has run.
#[inline(always)]
pub fn counter() -> u64 {
    #[cold]
    fn estimate() -> u64 {
        ESTIMATED_ORIGIN.load(Relaxed).wrapping_add(ticks(monotonic_ns(), ESTIMATED_RATE.load(Relaxed)))
    }
    if is_counter_forbidden() { estimate() } else { crate::arch::counter() }
}

/// Whether the CPU's counter can order events across threads: the kernel keeps its own time by it.
pub fn counter_is_reliable() -> bool {
    read_small(c"/sys/devices/system/clocksource/clocksource0/current_clocksource", &mut [0; 32])
        .is_ok_and(|name| name.trim_ascii() == crate::arch::COUNTER_CLOCKSOURCE)
}

/// The rate that `/proc/cpuinfo` gives: the one in the CPU's name, or else its current one.
pub fn cpuinfo_hertz() -> Option<u64> {
    let mut buffer = [0; 4096];
    let text = String::from_utf8_lossy(read_small(c"/proc/cpuinfo", &mut buffer).ok()?);
    let field = |name: &str| Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim());
    let named = || Some(field("model name")?.split_once('@')?.1.trim().strip_suffix("GHz")?.parse::<f64>().ok()? * 1e9);
    named().or_else(|| Some(field("cpu MHz")?.parse::<f64>().ok()? * 1e6)).map(|hertz| hertz as u64)
}

/// The system's monotonic clock.
pub fn monotonic_ns() -> u64 {
    nanoseconds(ClockId::Monotonic)
}

/// Nanoseconds since 1970.
pub fn wall_ns() -> u64 {
    nanoseconds(ClockId::Realtime)
}

/// The CPU time of the calling thread, or 0 if the kernel does not tell. It takes a system call.
pub fn thread_cpu_ns() -> u64 {
    in_nanoseconds(crate::arch::kernel_time(ClockId::ThreadCPUTime))
}

fn in_nanoseconds(time: rustix::time::Timespec) -> u64 {
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)
}

/// Whether the vDSO is mapped. Valgrind unmaps it and corrects only libc's auxiliary vector, while rustix reads the kernel's.
fn has_vdso() -> bool {
    static ADDRESS: AtomicU64 = AtomicU64::new(u64::MAX);
    if ADDRESS.load(Relaxed) == u64::MAX {
        // SAFETY: `getauxval` takes no pointer, and only reads the auxiliary vector.
        ADDRESS.store(unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) }, Relaxed);
    }
    ADDRESS.load(Relaxed) != 0
}

/// Reads a clock without libc's `clock_gettime`, which the program may replace or have traced.
fn nanoseconds(clock: ClockId) -> u64 {
    let time =
        if has_vdso() && !is_counter_forbidden() { clock_gettime(clock) } else { crate::arch::kernel_time(clock) };
    in_nanoseconds(time)
}

/// What stamps a process's events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Clock {
    /// The CPU's counter.
    Counter,
    /// The monotonic clock.
    System,
}

impl Clock {
    /// The stamp for this moment.
    #[inline(always)]
    pub fn now(self) -> u64 {
        match self {
            Self::Counter => counter(),
            Self::System => monotonic_ns(),
        }
    }

    /// A cheaper stamp, which the CPU may reorder with the instructions around it.
    #[inline(always)]
    pub fn roughly_now(self) -> u64 {
        match self {
            Self::Counter => crate::arch::counter_unordered(),
            Self::System => monotonic_ns(),
        }
    }

    /// A power of two of ticks that takes some microseconds: at most 17, since a counter runs at a gigahertz or says its rate.
    pub(crate) fn grain(self) -> u64 {
        match self {
            Self::Counter if is_counter_forbidden() => 1,
            Self::Counter => crate::arch::counter_grain(),
            Self::System => 1 << 13,
        }
    }

    /// Reads this clock and the monotonic one together.
    pub fn sample(self) -> Sample {
        if self == Self::System {
            let now = monotonic_ns();
            return Sample { stamp: now, monotonic_ns: now };
        }
        // Keep the quickest of three tries, which is the least likely to have been interrupted.
        let bracket = || {
            let before = counter();
            let monotonic_ns = monotonic_ns();
            let after = counter();
            let width = after.wrapping_sub(before);
            (width, Sample { stamp: before.wrapping_add(width / 2), monotonic_ns })
        };
        let (_, sample) = bracket().min(bracket()).min(bracket());
        sample
    }
}

/// One moment on two clocks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Sample {
    /// On the clock that stamps events.
    #[prost(uint64, tag = "1")]
    pub stamp: u64,
    /// On the monotonic clock.
    #[prost(uint64, tag = "2")]
    pub monotonic_ns: u64,
}
