//! Stops every thread, and makes the changes to code that the agent has planned.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use protocol::attach::Patches;

use super::arch::{self, FORKS};
use super::process::{Asleep, Process};
use super::ptrace::Thread;
use super::stop::{Held, Stopped};

/// The longest that threads wait for one that does not stop.
const STOP_TIMEOUT: Duration = Duration::from_millis(60);
/// A signal's frame is looked for this far up the stack from its handler's stack pointer.
const HANDLER_STACK_BYTES: usize = 64 << 10;
/// Signal handlers are followed through this many switches of stack.
const MAX_STACKS: usize = 8;

/// A process that is stopped, and the changes to make in it.
pub struct Patcher<'a> {
    process: &'a Process,
    patches: &'a Patches,
    stopped: Stopped<'a>,
}

impl<'a> Patcher<'a> {
    /// Returns `None`, with all threads running again, if one does not stop in time.
    pub fn stop(process: &'a Process, patches: &'a Patches) -> Option<Self> {
        // A thread in `vfork` waits for a child that runs the same code.
        let may_stay =
            |asleep: Asleep| !FORKS.contains(&asleep.number) && !patches.moves.contains_key(&asleep.program_counter);
        Some(Self { process, patches, stopped: Stopped::all_of(process, STOP_TIMEOUT, &may_stay)? })
    }

    /// `borrowed_frame` is the signal frame of the thread that runs the agent, on a stack that it has left.
    pub fn patch(&self, borrowed_frame: u64) -> io::Result<()> {
        let Patches { moves, writes } = self.patches;
        if !moves.is_empty() {
            let mut buffer = vec![0; HANDLER_STACK_BYTES];
            self.move_saved(borrowed_frame, &mut buffer)?;
            for Held { thread, parked_at } in &self.stopped.threads {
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

/// Moves a thread if it is at an instruction that is about to be replaced. Returns its stack pointer.
fn move_thread(thread: &Thread, moves: &BTreeMap<u64, u64>) -> io::Result<u64> {
    let mut registers = thread.registers()?;
    if let Some(&new) = moves.get(&registers.program_counter()) {
        registers.set_program_counter(new);
        thread.set_registers(&registers)?;
    }
    Ok(registers.stack_pointer())
}
