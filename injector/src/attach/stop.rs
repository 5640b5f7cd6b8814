//! Stops every thread of a process.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::process::{Asleep, Process, threads_of};
use super::ptrace::{Stop, Thread};

/// How often to look whether a thread that has not stopped is asleep in the kernel.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

/// A thread that runs no code until it is dropped.
pub struct Held {
    pub thread: Thread,
    /// Its stack pointer, if it is in an uninterruptible wait. It will stop when that ends, and its registers cannot be set.
    pub parked_at: Option<u64>,
}

/// All the threads of a process, none of which is running.
pub struct Stopped<'a> {
    process: &'a Process,
    pub threads: Vec<Held>,
}

impl<'a> Stopped<'a> {
    /// Returns `None`, with all threads running again, if one does not stop in time. One that is in an uninterruptible
    /// wait need not, if it `may_stay` where it is.
    pub fn all_of(process: &'a Process, timeout: Duration, may_stay: &dyn Fn(Asleep) -> bool) -> Option<Self> {
        let deadline = Instant::now() + timeout;
        let mut stopped = Self { process, threads: Vec::new() };
        let mut seen = BTreeSet::new();
        while Instant::now() < deadline {
            let listed = threads_of(process.pid);
            let new = Vec::from_iter(listed.iter().copied().filter(|&tid| seen.insert(tid)));
            // A listing can skip a thread when another ends meanwhile.
            if new.is_empty() && process.status().ok().is_none_or(|all| all.number("Threads") as usize == listed.len())
            {
                return Some(stopped);
            }
            let mut are_all_held = true;
            let mut interrupted = Vec::new();
            for tid in new {
                match Thread::interrupt(process, tid) {
                    Ok(thread) => interrupted.push(thread),
                    Err(_) => are_all_held &= runs_no_code(process, tid),
                }
            }
            // Each is waited for even after a failure, so that no call of its own is left cut short.
            for thread in interrupted {
                are_all_held &= stopped.hold(thread, deadline, may_stay);
            }
            are_all_held.then_some(())?;
        }
        None
    }

    fn hold(&mut self, thread: Thread, deadline: Instant, may_stay: &dyn Fn(Asleep) -> bool) -> bool {
        let parked_at = loop {
            match thread.wait_for_interrupt(self.process, deadline.min(Instant::now() + LOOK_INTERVAL)) {
                Some(Stop::Ended) => return true,
                Some(_) => break None,
                None if runs_no_code(self.process, thread.tid) => return true,
                None => {}
            }
            let can_stay = self.process.asleep(thread.tid).filter(|&asleep| may_stay(asleep));
            // It looks asleep too if it has just stopped.
            match (can_stay, self.process.thread_status(thread.tid).is_ok_and(|status| status.is_in_state("D"))) {
                (Some(asleep), true) => break Some(asleep.stack_pointer),
                _ if Instant::now() >= deadline => return false,
                _ => {}
            }
        };
        self.threads.push(Held { thread, parked_at });
        true
    }
}

impl Drop for Stopped<'_> {
    fn drop(&mut self) {
        for held in self.threads.iter().filter(|held| held.parked_at.is_some()) {
            // If its wait has ended meanwhile, this keeps the stop from failing its call.
            held.thread.wait_for_interrupt(self.process, Instant::now());
        }
    }
}

/// Whether a thread has ended, or is one of the kernel's workers for io_uring.
fn runs_no_code(process: &Process, tid: u32) -> bool {
    process.thread_status(tid).ok().is_none_or(|status| status.has_ended() || status.text("Name").starts_with("iou-"))
}
