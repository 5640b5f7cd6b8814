//! Keeps the agent from system calls that the program's seccomp filter would punish.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rustix::io::{self, Errno};

use super::fork;
use super::thread::{pid, sleep_us};

/// Who is confined: [`NOBODY`], [`EVERYBODY`], or the ID of a child that shares this memory, whose filter is not its parent's.
static CONFINED: AtomicU32 = AtomicU32::new(NOBODY);
const NOBODY: u32 = 0;
const EVERYBODY: u32 = u32::MAX;
/// How many threads are in [`unless_confined`].
static USERS: AtomicU32 = AtomicU32::new(0);

/// Runs work that opens files, or makes any other system call beyond the few that a hook needs. Fails with `EPERM`
/// instead if the process is confined.
pub fn unless_confined<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    USERS.fetch_add(1, SeqCst);
    let result = if is_confined() { Err(Errno::PERM) } else { work() };
    USERS.fetch_sub(1, SeqCst);
    result
}

pub fn is_confined() -> bool {
    match CONFINED.load(SeqCst) {
        NOBODY => false,
        EVERYBODY => true,
        child => child == pid(),
    }
}

/// Confines the calling process, and returns what [`restore`] needs. It waits for the threads that are at such work, since
/// a filter can apply to them all at once. The wait is bounded, as a fork may have left one behind.
pub fn confine() -> u32 {
    let before = CONFINED.load(SeqCst);
    if before != EVERYBODY {
        CONFINED.store(if fork::shares_memory() { pid() } else { EVERYBODY }, SeqCst);
    }
    wait_for_none(&USERS);
    before
}

fn wait_for_none(users: &AtomicU32) {
    (0..1000).take_while(|_| users.load(SeqCst) != 0).for_each(|_| sleep_us(500));
}

/// Undoes [`confine`].
pub fn restore(before: u32) {
    CONFINED.store(before, SeqCst);
}

/// A system call that only one feature needs, so that a filter which forbids it costs only that feature.
pub struct Permit {
    is_withdrawn: AtomicBool,
    users: AtomicU32,
}

/// For reading a thread's CPU clock.
pub static CPU_CLOCK: Permit = Permit::new();
/// For `process_vm_readv`.
pub static KERNEL_COPY: Permit = Permit::new();
/// For `mincore`.
pub static RESIDENT_PAGES: Permit = Permit::new();

impl Permit {
    const fn new() -> Self {
        Self { is_withdrawn: AtomicBool::new(false), users: AtomicU32::new(0) }
    }

    /// Runs `work`, which makes the call, unless that has been forbidden.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.users.fetch_add(1, SeqCst);
        let result = (!self.is_withdrawn.load(SeqCst)).then(work);
        self.users.fetch_sub(1, SeqCst);
        result
    }

    /// Forbids the call for good, and waits as [`confine`] does for the threads that are making it.
    pub fn withdraw(&self) {
        if !self.is_withdrawn.swap(true, SeqCst) {
            wait_for_none(&self.users);
        }
    }
}
