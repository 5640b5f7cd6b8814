//! Finds a thread that can be borrowed, and has it call functions.
//!
//! Each call returns through a signal frame that holds the thread's whole state, as if the function were a signal handler.
//! So a thread that is left alone at any point finishes the call, and then goes on where it was.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use protocol::attach::BlockedCall;

use super::arch::{self, Registers, SystemCall, VectorState};
use super::modules::Modules;
use super::process::{Process, threads_of};
use super::ptrace::{Stop, Thread, as_tracer};
use super::safe_point::{Purpose, Safety, judge, reaches_start};
use super::unwind::{self, End};
use super::{Idle, refusal};

/// After this long without a thread that is certain to be safe, a likely one will do.
const STRICT_TIME: Duration = Duration::from_millis(500);
/// A thread that has not stopped by then is in an uninterruptible wait, and another is tried.
const STOP_TIMEOUT: Duration = Duration::from_millis(200);
/// How long a call may take. `dlopen` waits for any other that is under way.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The functions that run on the thread's own stack need less of it than this.
const CALL_STACK_BYTES: u64 = 2 << 10;
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// A stop costs a running thread little, and one that allocates without end may be at a safe point a hundredth of the time.
/// So it gets this many tries in a row, with this long to run between them.
const TRIES_WHILE_RUNNING: u32 = 32;
const TIME_TO_RUN: Duration = Duration::from_micros(50);

/// A stopped thread, with what it takes to put it back.
pub struct Borrowed<'a> {
    process: &'a Process,
    thread: Thread,
    /// Those that it is to go on with.
    registers: Registers,
    vectors: VectorState,
    signal_mask: u64,
    /// The system call that it will make again.
    blocked: Option<SystemCall>,
    /// The code that makes `rt_sigreturn`, for calls to return to.
    pub restorer: u64,
    /// The end of the stack that calls run on.
    pub stack_top: u64,
}

/// What a call has left behind.
pub struct Returned {
    /// Its result, if the restorer is a [`arch::RESULT_RESTORER`].
    pub value: u64,
    /// The result of its last system call.
    pub from_kernel: i64,
}

impl Borrowed<'_> {
    pub fn tid(&self) -> u32 {
        self.thread.tid
    }

    pub fn blocked_call(&self) -> Option<BlockedCall> {
        self.blocked.map(|call| BlockedCall {
            signal_mask: self.signal_mask,
            can_restart: call.can_restart(),
            failure: self.registers.failure_in_frame().into(),
        })
    }

    /// Puts `data` on the stack, and returns its address.
    pub fn push(&mut self, data: &[u8]) -> anyhow::Result<u64> {
        self.stack_top -= data.len() as u64;
        self.process.write(self.stack_top, data).context("cannot write to its stack")?;
        Ok(self.stack_top)
    }

    /// Sets the thread up to make a call when it next runs. The address of its signal frame is one more argument, and is returned.
    fn prepare(&self, function: u64, given: &[u64]) -> anyhow::Result<u64> {
        let frame = self.registers.signal_frame(&self.vectors, self.signal_mask, self.stack_top, self.restorer);
        let arguments = std::array::from_fn(|index| given.get(index).copied().unwrap_or(frame.address));
        self.process.write(frame.address, &frame.bytes).context("cannot write to its stack")?;
        // In this order, the mask is never changed without a frame that puts it back.
        self.thread.set_registers(&self.registers.calling(function, arguments, &frame, self.restorer))?;
        self.thread.block_signals()?;
        Ok(frame.address)
    }

    /// Has the thread call a function, and stops it again when it has restored itself. After an error it must be dropped.
    pub fn call(&mut self, function: u64, arguments: &[u64]) -> anyhow::Result<Returned> {
        let frame = self.prepare(function, arguments)?;
        let deadline = Instant::now() + CALL_TIMEOUT;
        let next_stop = || match self.thread.run_to_system_call(deadline) {
            Some(Stop::SystemCall) => Ok(self.thread.registers()?),
            Some(Stop::JobControl) => Err(anyhow!("it has been stopped by a signal")),
            Some(_) => Err(anyhow!("it has ended, or run another program")),
            None => Err(anyhow!("its loader has been busy for {} s; try again later", CALL_TIMEOUT.as_secs())),
        };
        let mut from_kernel = 0;
        loop {
            let registers = next_stop()?;
            if registers.is_returning_through(frame) {
                return next_stop().map(|_| Returned { value: registers.result(), from_kernel });
            }
            from_kernel = registers.system_call_result() as i64;
        }
    }

    /// Has the thread call a function with the address and length of a copy of `data`, and leaves it to that. Returns the
    /// address of its signal frame.
    pub fn send_off(mut self, function: u64, data: &[u8]) -> anyhow::Result<u64> {
        let address = self.push(data)?;
        self.prepare(function, &[address, data.len() as u64])
    }
}

/// Why a thread was let go again.
enum Passed {
    /// The mappings must be read again, and then the module at this address if there is one.
    LacksMaps(Option<u64>),
    OtherStack,
    /// It was not waiting, and not at a safe point.
    Running,
    Busy,
}

#[derive(Clone, Copy)]
pub struct Search<'a> {
    pub process: &'a Process,
    pub purpose: Purpose,
    pub patience: Duration,
    /// Code in the process that makes `rt_sigreturn`.
    pub restorer: u64,
    /// How much will be put on the thread's own stack, besides a signal frame.
    pub data_bytes: usize,
}

impl<'a> Search<'a> {
    /// Stops one thread at a time until one will do, and runs `work` with that. The others run on, since one of them may hold
    /// a lock that a call needs.
    pub fn borrow<T: Send>(
        self,
        modules: &mut Modules,
        idle: Idle<'_>,
        work: impl Fn(Borrowed<'a>) -> anyhow::Result<T> + Sync,
    ) -> anyhow::Result<T> {
        let start = Instant::now();
        let mut is_on_other_stack = false;
        while start.elapsed() < self.patience {
            let least = if start.elapsed() < STRICT_TIME { Safety::Certain } else { Safety::Likely };
            for tid in self.threads()? {
                let mut tries = 0;
                while start.elapsed() < self.patience {
                    let attempt = || match self.try_thread(tid, modules, least)? {
                        Ok(thread) => work(thread).map(Ok),
                        Err(passed) => Ok(Err(passed)),
                    };
                    match as_tracer(attempt)? {
                        Ok(result) => return Ok(result),
                        Err(Passed::LacksMaps(address)) => {
                            modules.refresh(self.process)?;
                            if address.and_then(|address| modules.learn(self.process, address)).is_some() {
                                continue;
                            }
                        }
                        Err(Passed::OtherStack) => is_on_other_stack = true,
                        Err(Passed::Running) if tries < TRIES_WHILE_RUNNING => {
                            tries += 1;
                            std::thread::sleep(TIME_TO_RUN);
                            continue;
                        }
                        Err(Passed::Running | Passed::Busy) => {}
                    }
                    break;
                }
            }
            ensure!(idle(), "interrupted");
            // Each stop makes a wait with a timeout start over, so stops get rarer.
            std::thread::sleep((start.elapsed() / 16).min(LONGEST_PAUSE));
        }
        let place = if is_on_other_stack { "on a coroutine's stack, or" } else { "in a signal handler, or" };
        bail!(
            "for {} s each of its threads was {place} busy in libc, the allocator or the loader; try again when it is idle",
            self.patience.as_secs()
        )
    }

    /// The threads to try. Those that sleep come first, and among them the main thread last: the others are missed least.
    fn threads(self) -> anyhow::Result<Vec<u32>> {
        let Self { process, .. } = self;
        process.check_is_there()?;
        let mut found = Vec::new();
        for tid in threads_of(process.pid) {
            if let Some(status) = process.thread_status(tid).ok().filter(|status| status.is_in_state("RSTt")) {
                refusal::check_thread(&status)?;
                found.push((!status.is_in_state("S"), tid == process.pid, tid));
            }
        }
        found.sort_unstable();
        Ok(found.into_iter().map(|(.., tid)| tid).collect())
    }

    fn try_thread(self, tid: u32, modules: &Modules, least: Safety) -> anyhow::Result<Result<Borrowed<'a>, Passed>> {
        let Self { process, .. } = self;
        let thread = match Thread::interrupt(process, tid) {
            Ok(thread) => thread,
            // It has ended, is one of io_uring's, or has not been let go yet by the last tracing thread.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::EPERM)) => {
                return Ok(Err(Passed::Busy));
            }
            Err(error) => return Err(error).context("ptrace fails"),
        };
        if thread.wait_for_interrupt(process, Instant::now() + STOP_TIMEOUT) != Some(Stop::Interrupted) {
            return Ok(Err(Passed::Busy));
        }
        // The thread can be killed at any time, and the next round then finds out whether the process has ended.
        Ok(self.inspect(thread, modules, least).unwrap_or(Err(Passed::Busy)))
    }

    fn inspect(
        self,
        thread: Thread,
        modules: &Modules,
        least: Safety,
    ) -> std::io::Result<Result<Borrowed<'a>, Passed>> {
        let Self { process, restorer, .. } = self;
        let registers = thread.registers()?;
        let call = thread.system_call(process, &registers);
        let stack = unwind::walk(process, modules, &registers);
        if let End::Unknown(address) = stack.end {
            return Ok(Err(Passed::LacksMaps(Some(address))));
        }
        // A signal frame cancels `restart_syscall`, so the call itself must be known.
        let blocked = call.filter(|call| call.is_blocked);
        let signal_mask = thread.signal_mask()?;
        if judge(&stack, call, signal_mask, self.purpose) < least
            || blocked.is_some_and(|call| call.number == libc::SYS_restart_syscall)
        {
            return Ok(Err(if blocked.is_none() { Passed::Running } else { Passed::Busy }));
        }
        if thread.is_in_restartable_sequence(process, &registers) {
            return Ok(Err(Passed::Busy));
        }
        let stack_pointer = registers.stack_pointer();
        let Some(mapping) = modules.mapping_at(stack_pointer).filter(|mapping| mapping.is_writable) else {
            return Ok(Err(Passed::LacksMaps(None)));
        };
        let grows = mapping.name == "[stack]";
        // libc puts a thread's storage just above its stack.
        let thread_pointer = registers.thread_pointer(&thread)?;
        let seems_own = grows || (stack_pointer..mapping.range.end).contains(&thread_pointer);
        if !(reaches_start(&stack) || seems_own && stack.end != End::Signal) || process.word(thread_pointer).is_err() {
            return Ok(Err(Passed::OtherStack));
        }
        let Some(vectors) = VectorState::of(&thread)? else { return Ok(Err(Passed::Busy)) };
        let stack_top = stack_pointer.saturating_sub(arch::RED_ZONE_BYTES);
        let frame = registers.signal_frame(&vectors, 0, stack_top, restorer);
        let lowest = frame.address.saturating_sub(self.data_bytes as u64 + CALL_STACK_BYTES);
        // Reading makes the main thread's stack grow, as far as it may.
        if !grows && lowest < mapping.range.start || process.word(lowest).is_err() {
            return Ok(Err(Passed::OtherStack));
        }
        let registers = blocked.map_or(registers, |call| registers.repeating(call));
        Ok(Ok(Borrowed { process, thread, registers, vectors, signal_mask, blocked, restorer, stack_top }))
    }
}
