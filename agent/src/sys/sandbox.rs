//! Keeps the agent from system calls that the program's seccomp filter would punish.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rustix::io::{self, Errno};

use super::thread::sleep_us;

static IS_CONFINED: AtomicBool = AtomicBool::new(false);
/// How many threads are in [`unless_confined`].
static USERS: AtomicU32 = AtomicU32::new(0);

/// Runs work that opens files, or makes any other system call beyond the few that a hook needs. Fails with `EPERM`
/// instead if the process is confined.
pub fn unless_confined<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    USERS.fetch_add(1, SeqCst);
    let result = if IS_CONFINED.load(SeqCst) { Err(Errno::PERM) } else { work() };
    USERS.fetch_sub(1, SeqCst);
    result
}

pub fn is_confined() -> bool {
    IS_CONFINED.load(SeqCst)
}

/// Confines the process, or lifts that. It waits for the threads that are at such work, since a filter can apply to them
/// all at once. The wait is bounded, as a fork may have left one behind.
pub fn set_confined(on: bool) {
    IS_CONFINED.store(on, SeqCst);
    (0..1000).take_while(|_| USERS.load(SeqCst) != 0).for_each(|_| sleep_us(500));
}
