//! Stops every thread, and makes the changes to code that the agent has planned.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use protocol::attach::Patches;

use super::arch::{self, FORKS};
use super::process::{Process, threads_of};
use super::ptrace::{Stop, Thread};

/// The longest that threads wait for one that does not stop.
const STOP_TIMEOUT: Duration = Duration::from_millis(60);
/// How often to look whether such a thread is asleep in the kernel.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);
/// A signal's frame is looked for this far up the stack from its handler's stack pointer.
const HANDLER_STACK_BYTES: usize = 64 << 10;
/// Signal handlers are followed through this many switches of stack.
const MAX_STACKS: usize = 8;

/// A thread that runs no code until it is dropped.
struct Held {
    thread: Thread,
    /// Its stack pointer, if it is in an uninterruptible wait. It will stop when that ends, and its registers cannot be set.
    parked_at: Option<u64>,
}

/// All the threads of a process, none of which is running.
pub struct Stopped<'a> {
    process: &'a Process,
    patches: &'a Patches,
    threads: Vec<Held>,
}

impl<'a> Stopped<'a> {
    /// Returns `None`, with all threads running again, if one does not stop in time.
    pub fn all_of(process: &'a Process, patches: &'a Patches) -> Option<Self> {
        let deadline = Instant::now() + STOP_TIMEOUT;
        let mut stopped = Self { process, patches, threads: Vec::new() };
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
                are_all_held &= stopped.hold(thread, deadline);
            }
            are_all_held.then_some(())?;
        }
        None
    }

    fn hold(&mut self, thread: Thread, deadline: Instant) -> bool {
        let parked_at = loop {
            match thread.wait_for_interrupt(self.process, deadline.min(Instant::now() + LOOK_INTERVAL)) {
                Some(Stop::Ended) => return true,
                Some(_) => break None,
                None if runs_no_code(self.process, thread.tid) => return true,
                None => {}
            }
            // A thread in `vfork` waits for a child that runs the same code.
            let can_stay = self.process.asleep(thread.tid).filter(|asleep| {
                !FORKS.contains(&asleep.number) && !self.patches.moves.contains_key(&asleep.program_counter)
            });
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

    /// `borrowed_frame` is the signal frame of the thread that runs the agent, on a stack that it has left.
    pub fn patch(&self, borrowed_frame: u64) -> io::Result<()> {
        let Patches { moves, writes } = self.patches;
        if !moves.is_empty() {
            let mut buffer = vec![0; HANDLER_STACK_BYTES];
            self.move_saved(borrowed_frame, &mut buffer)?;
            for Held { thread, parked_at } in &self.threads {
                let stack_pointer = parked_at.map_or_else(|| move_thread(thread, moves), Ok)?;
                self.move_saved(stack_pointer, &mut buffer)?;
            }
        }
        for write in writes {
            // Another patcher may have written over a patch, or its module may be gone.
            if self.process.read(write.address, write.before.len() as u64).is_ok_and(|bytes| bytes == write.before) {
                self.process.write(write.address, &write.after)?;
            }
        }
        Ok(())
    }

    /// Moves the program counters that signal frames have saved, on the stack at `start` and those that its handlers have left.
    fn move_saved(&self, start: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut next = Some(start & !7);
        for _ in 0..MAX_STACKS {
            let Some(start) = next.take() else { break };
            let bytes = self.process.read_some(start, buffer);
            let words = Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)));
            for index in 0..words.len() {
                let Some(stack_pointer) = arch::saved_stack_pointer(&words, index) else { continue };
                if let Some(new) = self.patches.moves.get(&words[index]) {
                    self.process.write(start + 8 * index as u64, &new.to_ne_bytes())?;
                }
                if stack_pointer.wrapping_sub(start) >= bytes.len() as u64 && self.process.word(stack_pointer).is_ok() {
                    next.get_or_insert(stack_pointer & !7);
                }
            }
        }
        Ok(())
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

/// Moves a thread if it is at an instruction that is about to be replaced. Returns its stack pointer.
fn move_thread(thread: &Thread, moves: &BTreeMap<u64, u64>) -> io::Result<u64> {
    let mut registers = thread.registers()?;
    if let Some(&new) = moves.get(&registers.program_counter()) {
        registers.set_program_counter(new);
        thread.set_registers(&registers)?;
    }
    Ok(registers.stack_pointer())
}
