//! One traced thread.
//!
//! It is seized, so that it is sent no signal. Its stops are only ever looked at and never collected: if the tracer dies
//! while a signal is on its way to the thread, the kernel then still delivers that.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::io;
use std::mem::{self, MaybeUninit};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::arch::{Registers, SystemCall};
use super::process::{Asleep, Process};

const PTRACE_GETSIGMASK: c_uint = 0x420a;
const PTRACE_SETSIGMASK: c_uint = 0x420b;
const PTRACE_SECCOMP_GET_FILTER: c_uint = 0x420c;
const PTRACE_GET_RSEQ_CONFIGURATION: c_uint = 0x420f;
pub const NT_PRSTATUS: usize = 1;
/// Another thread's stop may have taken the SIGCHLD that this one's has sent.
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// The call that each thread was last found in, by its ID, with its program counter. A timed wait that has been stopped
/// goes on as `restart_syscall`, and then no longer shows its own number.
static LAST_CALLS: Mutex<BTreeMap<u32, (u64, i64)>> = Mutex::new(BTreeMap::new());

/// Runs `work` in a thread of its own. Only a stopped thread can be detached from, but when the tracing thread ends, the
/// kernel lets go of all that it has seized.
pub fn as_tracer<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Why a thread is no longer running.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Interrupted,
    /// The whole process has been stopped by a signal.
    JobControl,
    /// It is entering or leaving a system call.
    SystemCall,
    /// This signal is about to be delivered.
    Signal(c_int),
    Ended,
}

/// Dropping it lets the thread go on, if it is stopped.
pub struct Thread {
    pub tid: u32,
    /// What it was doing just before it was seized.
    asleep: Option<Asleep>,
}

impl Thread {
    /// Seizes a thread, and asks it to stop.
    pub fn interrupt(process: &Process, tid: u32) -> io::Result<Self> {
        let asleep = Registers::LOSE_FIRST_ARGUMENT.then(|| process.asleep(tid)).flatten();
        let thread = Self { tid, asleep };
        thread.command(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD as usize)?;
        thread.command(libc::PTRACE_INTERRUPT, 0).map(|()| thread)
    }

    /// # Safety
    ///
    /// `data` must be valid for all that the request reads or writes in this process.
    unsafe fn request(&self, request: c_uint, address: usize, data: usize) -> io::Result<usize> {
        // SAFETY: the caller answers for `data`.
        let result = unsafe { libc::syscall(libc::SYS_ptrace, request as usize, self.tid as usize, address, data) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }

    /// A request whose data is a number.
    fn command(&self, request: c_uint, data: usize) -> io::Result<()> {
        // SAFETY: these requests touch no memory of this process.
        unsafe { self.request(request, 0, data) }.map(drop)
    }

    fn look(&self) -> Option<Stop> {
        let flags = libc::WSTOPPED | libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        // SAFETY: zeros are a valid description, and stay if there is no news. Otherwise it is one of a child.
        let (code, status) = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            if libc::waitid(libc::P_PID, self.tid, &mut info, flags) != 0 {
                return Some(Stop::Ended);
            }
            (info.si_pid() != 0).then(|| (info.si_code, info.si_status()))?
        };
        Some(match (status >> 8, status & 0xff) {
            _ if code != libc::CLD_TRAPPED => Stop::Ended,
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Interrupted,
            (libc::PTRACE_EVENT_STOP, _) => Stop::JobControl,
            (_, signal) if signal == libc::SIGTRAP | 0x80 => Stop::SystemCall,
            (_, signal) => Stop::Signal(signal),
        })
    }

    fn wait(&self, deadline: Instant) -> Option<Stop> {
        loop {
            if let Some(stop) = self.look() {
                return Some(stop);
            }
            let nap = deadline.checked_duration_since(Instant::now())?.min(LONGEST_NAP);
            let limit = libc::timespec { tv_sec: 0, tv_nsec: nap.subsec_nanos().into() };
            let mut signals = MaybeUninit::uninit();
            // SAFETY: the set is initialized before it is used, and no description is asked for.
            unsafe {
                libc::sigemptyset(signals.as_mut_ptr());
                libc::sigaddset(signals.as_mut_ptr(), libc::SIGCHLD);
                libc::sigtimedwait(signals.as_ptr(), std::ptr::null_mut(), &limit);
            }
        }
    }

    /// Waits for the stop that [`Thread::interrupt`] has asked for, and passes on any signal that comes first. A call that
    /// the stop has cut short will be made again. Returns `None` if the time is up.
    pub fn wait_for_interrupt(&self, process: &Process, deadline: Instant) -> Option<Stop> {
        loop {
            match self.wait(deadline)? {
                // Any stop uses up the request for one.
                Stop::Signal(signal) => {
                    let _ = self.command(libc::PTRACE_INTERRUPT, 0);
                    let _ = self.command(libc::PTRACE_CONT, signal as usize);
                }
                Stop::Interrupted => {
                    return Some(self.settle(process).map_or(Stop::Ended, |()| Stop::Interrupted));
                }
                stop => return Some(stop),
            }
        }
    }

    fn settle(&self, process: &Process) -> io::Result<()> {
        let mut registers = self.registers()?;
        if registers.restart_if_cut_short(self.asleep, || self.has_signal_pending(process)) {
            self.set_registers(&registers)?;
        }
        if let Some(call) =
            self.system_call(process, &registers).filter(|call| call.number != libc::SYS_restart_syscall)
        {
            let mut calls = LAST_CALLS.lock().unwrap_or_else(PoisonError::into_inner);
            calls.insert(self.tid, (registers.program_counter(), call.number));
        }
        Ok(())
    }

    fn has_signal_pending(&self, process: &Process) -> bool {
        let status = process.thread_status(self.tid);
        status.is_ok_and(|status| (status.bits("SigPnd") | status.bits("ShdPnd")) & !status.bits("SigBlk") != 0)
    }

    /// The call that the stopped thread is in, or has just made. `restart_syscall` is given its own number, if that can be found.
    pub fn system_call(&self, process: &Process, registers: &Registers) -> Option<SystemCall> {
        let mut call = registers.system_call(self.asleep)?;
        if call.number == libc::SYS_restart_syscall {
            let place = registers.program_counter();
            let last = LAST_CALLS.lock().unwrap_or_else(PoisonError::into_inner).get(&self.tid).copied();
            let remembered = last.filter(|&(address, _)| address == place).map(|(_, number)| number);
            let in_code = || Registers::timed_wait_in(&process.read(place.checked_sub(96)?, 96).ok()?);
            call.number = remembered.or_else(in_code).unwrap_or(call.number);
        }
        Some(call)
    }

    /// Lets the thread run until it enters or leaves a system call. Returns `None` if the time is up.
    pub fn run_to_system_call(&self, deadline: Instant) -> Option<Stop> {
        let mut signal = 0;
        loop {
            if self.command(libc::PTRACE_SYSCALL, signal as usize).is_err() {
                return Some(Stop::Ended);
            }
            signal = match self.wait(deadline)? {
                Stop::Signal(signal) => signal,
                // SIGCONT causes such a stop too.
                Stop::Interrupted => 0,
                stop => return Some(stop),
            };
        }
    }

    /// Reads a set of registers, which has at most `capacity` bytes.
    pub fn register_set(&self, kind: usize, capacity: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0u8; capacity];
        let mut span = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: capacity };
        // SAFETY: the kernel writes within the span, and then its length.
        unsafe { self.request(libc::PTRACE_GETREGSET, kind, &raw mut span as usize)? };
        bytes.truncate(span.iov_len);
        Ok(bytes)
    }

    pub fn registers(&self) -> io::Result<Registers> {
        let bytes = self.register_set(NT_PRSTATUS, size_of::<Registers>())?;
        let bytes: [u8; size_of::<Registers>()] = bytes.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        // SAFETY: the structure is the kernel's, and has only integers.
        Ok(unsafe { mem::transmute::<[u8; size_of::<Registers>()], Registers>(bytes) })
    }

    /// Sets them all in one step.
    pub fn set_registers(&self, registers: &Registers) -> io::Result<()> {
        let mut span =
            libc::iovec { iov_base: std::ptr::from_ref(registers).cast_mut().cast(), iov_len: size_of::<Registers>() };
        // SAFETY: the kernel reads the registers, and writes only the span's length.
        unsafe { self.request(libc::PTRACE_SETREGSET, NT_PRSTATUS, &raw mut span as usize) }.map(drop)
    }

    /// In a call such as `ppoll`, it is the mask that the call will put back.
    pub fn signal_mask(&self) -> io::Result<u64> {
        let mut mask = 0u64;
        // SAFETY: the kernel writes eight bytes.
        unsafe { self.request(PTRACE_GETSIGMASK, size_of::<u64>(), &raw mut mask as usize) }.map(|_| mask)
    }

    pub fn block_signals(&self) -> io::Result<()> {
        let mask = u64::MAX;
        // SAFETY: the kernel reads eight bytes.
        unsafe { self.request(PTRACE_SETSIGMASK, size_of::<u64>(), &raw const mask as usize) }.map(drop)
    }

    /// Whether it is in a sequence that the kernel starts over after a stop, as tcmalloc's are. The kernel would not do that
    /// for a thread that is sent elsewhere first.
    pub fn is_in_restartable_sequence(&self, process: &Process, registers: &Registers) -> bool {
        let mut configuration = [0u64; 3];
        let size = size_of_val(&configuration);
        // SAFETY: the kernel writes at most that size.
        let _ = unsafe { self.request(PTRACE_GET_RSEQ_CONFIGURATION, size, &raw mut configuration as usize) };
        let field = |structure: u64, index: u64| {
            process.word(structure.checked_add(8 * index).filter(|_| structure != 0)?).ok()
        };
        // A `struct rseq` points to the `struct rseq_cs` of the last sequence, which has its start and its length.
        let sequence = field(configuration[0], 1).and_then(|sequence| field(sequence, 1).zip(field(sequence, 2)));
        sequence.is_some_and(|(start, length)| registers.program_counter().wrapping_sub(start) < length)
    }

    /// The instructions of one of its seccomp filters.
    pub fn seccomp_filter(&self, index: usize) -> io::Result<Vec<u64>> {
        let mut filter = vec![0u64; libc::BPF_MAXINSNS as usize];
        // SAFETY: there is room for the longest filter that the kernel takes.
        let count = unsafe { self.request(PTRACE_SECCOMP_GET_FILTER, index, filter.as_mut_ptr() as usize)? };
        filter.truncate(count);
        Ok(filter)
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // Only a thread that is seen to be stopped is detached from. One that stops just now may have a signal to take.
        match self.look() {
            None | Some(Stop::Ended) => {}
            Some(Stop::Signal(signal)) => _ = self.command(libc::PTRACE_DETACH, signal as usize),
            Some(_) => _ = self.command(libc::PTRACE_DETACH, 0),
        }
    }
}
