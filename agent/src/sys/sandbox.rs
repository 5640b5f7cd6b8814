//! Keeps the agent from system calls that the program's seccomp filter would punish.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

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
    (0..1000).take_while(|_| USERS.load(SeqCst) != 0).for_each(|_| sleep_us(500));
    before
}

/// Undoes [`confine`].
pub fn restore(before: u32) {
    CONFINED.store(before, SeqCst);
}
