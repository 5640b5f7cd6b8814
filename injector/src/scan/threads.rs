//! Keeps a process's threads still, and reads their registers.

use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use protocol::scan::Caller;

use crate::attach::arch::{RED_ZONE_BYTES, REGISTER_SETS};
use crate::attach::process::{Process, Status, threads_of};
use crate::attach::ptrace;
use crate::attach::stop::Stopped;

/// The shortest wait for a thread to stop.
const STOP_TIMEOUT: Duration = Duration::from_millis(100);
const FORBIDDEN: &str = "the kernel does not let inject-run read its memory: ptrace is forbidden here, \
                         or the process is another user's or not dumpable";

/// A thread that is not running.
pub struct Thread {
    /// What a report calls it.
    pub name: String,
    /// The lowest address of its stack that may be in use.
    pub stack_start: u64,
    pub thread_pointer: u64,
    pub registers: Vec<u64>,
}

fn name_of(process: &Process, tid: u32) -> String {
    let status = process.thread_status(tid).ok();
    let inner_id = status.as_ref().and_then(|status| status.numbers("NSpid").last()).unwrap_or(tid);
    match status {
        _ if tid == process.pid => "the main thread".into(),
        Some(status) => format!("thread {inner_id} ({})", status.text("Name")),
        None => format!("thread {inner_id}"),
    }
}

impl Thread {
    fn of_caller(name: String, Caller { stack_pointer, thread_pointer, registers }: Caller) -> Self {
        let registers = registers.map(|word| word as u64).into();
        Self { name, stack_start: stack_pointer as u64, thread_pointer: thread_pointer as u64, registers }
    }

    fn of_stopped(process: &Process, thread: &ptrace::Thread, caller: Caller) -> io::Result<Self> {
        let name = name_of(process, thread.tid);
        let general = thread.registers()?;
        let thread_pointer = general.thread_pointer(thread)?;
        if caller.stack_pointer != 0 && thread_pointer == caller.thread_pointer as u64 {
            return Ok(Self::of_caller(name, caller));
        }
        let sets = REGISTER_SETS.iter().filter_map(|&kind| thread.register_set(kind, 16 << 10).ok());
        let words = |set: Vec<u8>| Vec::from_iter(set.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        let stack_start = general.stack_pointer().saturating_sub(RED_ZONE_BYTES);
        Ok(Self { name, stack_start, thread_pointer, registers: sets.flat_map(words).collect() })
    }
}

/// The threads that have not ended. The first may have, before the others.
fn live_threads(pid: u32) -> Vec<u32> {
    let has_memory = |&tid: &u32| Status::of(tid).is_ok_and(|status| !status.text("VmSize").is_empty());
    threads_of(pid).into_iter().filter(has_memory).collect()
}

/// Puts a failure to look at a process into words.
pub fn explain(error: io::Error) -> anyhow::Error {
    if error.kind() == ErrorKind::PermissionDenied { anyhow!(FORBIDDEN) } else { error.into() }
}

pub fn open(pid: u32) -> anyhow::Result<Process> {
    Process::open(pid, *live_threads(pid).first().context("it has ended")?).map_err(explain)
}

/// A thread of the launcher's that keeps a process's threads stopped, until this is dropped.
struct Tracer {
    release: Option<Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.release = None;
        let _ = self.thread.take().map(JoinHandle::join);
        // Waiting for a stop may have taken the signal by which the launcher hears of its own child's end.
        let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::CHILD);
    }
}

/// A process that changes none of its memory, until this is dropped.
pub struct Pause {
    pub process: Process,
    pub threads: Vec<Thread>,
    _tracer: Option<Tracer>,
}

impl Pause {
    /// Returns `None` if a thread has not stopped. It waits longer for that, the more time has been `spent` on trying.
    pub fn begin(pid: u32, caller: Caller, spent: Duration) -> anyhow::Result<Option<Self>> {
        let process = open(pid)?;
        // An only thread that has asked for the scan is asleep, with its signals blocked. A debugger may well be tracing it.
        if let &[only] = &threads_of(pid)[..]
            && caller.stack_pointer != 0
        {
            let threads = vec![Thread::of_caller(name_of(&process, only), caller)];
            return Ok(Some(Self { process, threads, _tracer: None }));
        }
        if let debugger @ 1.. = process.status()?.number("TracerPid") {
            bail!("its threads cannot be stopped while a debugger, process {debugger}, is tracing it");
        }
        let (report, reported) = mpsc::channel();
        let (release, released) = mpsc::channel();
        let hold = move || {
            let stopped = Stopped::all_of(&process, STOP_TIMEOUT.max(spent), &|_| false);
            let threads = stopped.as_ref().and_then(|stopped| {
                stopped.threads.iter().map(|held| Thread::of_stopped(&process, &held.thread, caller).ok()).collect()
            });
            let _ = report.send(threads);
            let _ = released.recv();
        };
        let tracer = Tracer { release: Some(release), thread: Some(std::thread::Builder::new().spawn(hold)?) };
        let threads: Option<Vec<Thread>> = reported.recv()?;
        // The thread that the process was opened by may have ended since.
        let process = open(pid)?;
        Ok(threads.map(|threads| Self { process, threads, _tracer: Some(tracer) }))
    }
}
