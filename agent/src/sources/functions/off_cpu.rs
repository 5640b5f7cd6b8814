//! Finds the time that a thread spends off the CPU: the difference between the monotonic clock and the thread's CPU clock.
//!
//! That clock needs no privilege, but a system call. So it is read only at an entry or exit that comes [`INTERVAL_NS`] or more
//! after the last reading. Any longer wait thus ends with a reading of its own, and is charged to the call that it was in.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use trace::clock::{monotonic_ns, thread_cpu_ns};
use trace::message::Message;
use trace::record::{CallId, Head, Kind};

use super::local::Local;
use super::shadow_stack::Frame;
use super::ticks::ticks;
use crate::record::{self, ThreadRecorder};
use crate::sys::settings::settings;
use crate::sys::{lock, sandbox};

const INTERVAL_NS: u64 = 50_000;
/// The two clocks are not read at one moment, so a smaller difference means nothing.
const NOISE_NS: u64 = 5_000;
/// Under `MIN_DURATION`, a call keeps at least this much in its frame before that is recorded.
const LEAST_HELD_NS: u64 = 1_000_000;
/// A frame can hold this much.
const MOST_HELD_NS: u64 = u32::MAX as u64 * 1000;

/// A thread's last reading. All zeros is none.
pub struct Reading {
    /// The stamp from which the next one is due.
    pub due: Cell<u64>,
    cpu_ns: Cell<u64>,
    monotonic_ns: Cell<u64>,
    /// The serial number of the image that it was taken in.
    image: Cell<u32>,
}

fn record_wait(recorder: &mut ThreadRecorder, stamp: u64, nanoseconds: u64) {
    recorder.push([Head::new(Kind::OffCpu, CallId(0), 0, 0).0, stamp, nanoseconds]);
}

/// Charges a wait to the innermost recorded call among the thread's first `depth`.
///
/// A record would make the entries before it final. So under `MIN_DURATION` the wait stays in the call's frame until the call
/// is known to be long enough.
#[cold]
pub fn charge(thread: &Local, recorder: &mut ThreadRecorder, depth: usize, stamp: u64, nanoseconds: u64) {
    let owner = thread.frames.outwards().find(|&(index, frame)| index < depth && frame.is_recorded);
    let Some((index, frame)) = owner else { return };
    let all_ns = nanoseconds.saturating_add(frame.off_cpu_ns());
    let min_ns = settings().map_or(0, |settings| settings.min_duration_ns);
    let is_held = min_ns != 0 && all_ns < min_ns.clamp(LEAST_HELD_NS, MOST_HELD_NS);
    thread.frames.set(index, Frame { off_cpu_us: if is_held { (all_ns / 1000) as u32 } else { 0 }, ..frame });
    if !is_held {
        record_wait(recorder, stamp, all_ns);
    }
}

/// Records what a call has kept in its frame, just before its exit.
#[inline(always)]
pub fn release(recorder: &mut ThreadRecorder, frame: Frame, stamp: u64) {
    if frame.off_cpu_us != 0 {
        record_wait(recorder, stamp, frame.off_cpu_ns());
    }
}

/// The thread's CPU time, or why it cannot be known. A clock that only advances with the scheduler's ticks is of no use.
fn cpu_ns(is_first: bool) -> Result<u64, &'static str> {
    let read = || {
        let before = if is_first { thread_cpu_ns() } else { 0 };
        (0..8)
            .map(|_| thread_cpu_ns())
            .find(|&now| now > before)
            .ok_or("the kernel has no exact CPU clock for a thread")
    };
    sandbox::CPU_CLOCK.run(read).unwrap_or(Err("the program's seccomp filter forbids reading a thread's CPU clock"))
}

fn report_once(cause: &str) {
    static IS_REPORTED: AtomicBool = AtomicBool::new(false);
    if !IS_REPORTED.swap(true, Relaxed) {
        lock::with(|held| record::message(held, Message::Remark(format!("time off the CPU is missing: {cause}"))));
    }
}

#[cold]
#[inline(never)]
fn read(thread: &Local, recorder: &mut ThreadRecorder, depth: usize) {
    let last = &thread.cpu_reading;
    let image = record::Local::current().image();
    let is_first = last.image.replace(image) != image;
    // Until the reading is done, this also keeps a signal handler from taking one.
    last.due.set(u64::MAX);
    if !settings().is_some_and(|settings| settings.off_cpu) {
        return;
    }
    let interval = ticks(recorder.clock(), INTERVAL_NS);
    let Ok(cpu_ns) = cpu_ns(is_first).map_err(report_once) else { return };
    // The kernel may switch to another thread as the system call returns. Read second, this clock sees that wait.
    let now_ns = monotonic_ns();
    let stamp = recorder.now_unordered();
    // A clock that has gone back is that of a `vfork` child, which runs with this thread's storage.
    if is_first || cpu_ns >= last.cpu_ns.get() {
        let ran_ns = cpu_ns.wrapping_sub(last.cpu_ns.replace(cpu_ns));
        match now_ns.saturating_sub(last.monotonic_ns.replace(now_ns)).saturating_sub(ran_ns) {
            _ if is_first => record_wait(recorder, stamp, 0),
            waited_ns @ NOISE_NS.. => charge(thread, recorder, depth, stamp, waited_ns),
            _ => {}
        }
    }
    last.due.set(stamp.saturating_add(interval));
}

/// The stamp for an entry or exit. If a reading is due it is taken first, and what it finds is charged to the innermost of the
/// thread's first `depth` calls.
#[inline(always)]
pub fn stamp(thread: &Local, recorder: &mut ThreadRecorder, depth: usize) -> u64 {
    let now = recorder.now_unordered();
    if now < thread.cpu_reading.due.get() && thread.cpu_reading.image.get() == record::Local::current().image() {
        return now;
    }
    read(thread, recorder, depth);
    recorder.now_unordered()
}
