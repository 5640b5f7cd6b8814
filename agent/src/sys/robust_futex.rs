//! The word of the agent's lock, which survives the death of its holder.
//!
//! A thread cannot die alone, but a child that shares the process's memory can, as after `vfork`. Such a child names itself
//! in the word and has the kernel watch it as a robust futex: if it dies, the kernel marks the word and wakes a waiter.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex::{self, Flags, OWNER_DIED, WAITERS};

use super::fork::{self, wiped_page};
use super::sandbox;
use super::thread::{self, static_thread_local};

const HOLDER_MASK: u32 = !(WAITERS | OWNER_DIED);
/// The holder's ID for any thread of the process itself. No task has it.
const OWN_PROCESS: u32 = HOLDER_MASK;

struct Local {
    /// The ID under which a task with this storage holds the lock, or 0. A child that was killed leaves its own here, until the next hold.
    holder: Cell<u32>,
    /// Whether a child has ever been given this thread's storage.
    is_shared: Cell<bool>,
}

static_thread_local!(Local, "inject_lock_local");

/// `struct robust_list_head`: an empty list, an offset of 0, and the lock's word as the pending operation.
static ROBUST_LIST: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; _];

/// Takes note that a child is about to run with the calling thread's storage.
pub fn prepare_to_share() {
    Local::current().is_shared.set(true);
}

fn own_id() -> u32 {
    if Local::current().is_shared.get() && !fork::is_own_process() { thread::tid() } else { OWN_PROCESS }
}

/// Whether the calling task may hold the lock. Unlike [`is_held_here`], it calls no function.
#[inline(always)]
pub fn may_be_held_here() -> bool {
    Local::current().holder.get() != 0
}

/// Whether the calling task holds the lock. Hooks then pass its calls on, since they are the agent's own.
#[inline(always)]
pub fn is_held_here() -> bool {
    #[cold]
    fn is_own_hold() -> bool {
        let local = Local::current();
        !local.is_shared.get() || local.holder.get() == own_id()
    }
    may_be_held_here() && is_own_hold()
}

/// Waits for the lock. Returns false if its last holder died with it.
pub(super) fn acquire() -> bool {
    let word = &wiped_page().lock;
    let id = own_id();
    if id != OWN_PROCESS && !sandbox::is_confined() {
        let head = ROBUST_LIST.as_ptr() as usize;
        ROBUST_LIST[0].store(head, Relaxed);
        ROBUST_LIST[2].store(word.as_ptr() as usize, Relaxed);
        // SAFETY: the list is static, and libc gives such a child none of its own.
        unsafe { hook::system_call(libc::SYS_set_robust_list, [head, size_of_val(&ROBUST_LIST), 0, 0, 0, 0]) };
    }
    let mut held_as = id;
    loop {
        let take_or_mark =
            |old: u32| Some(if old & HOLDER_MASK == 0 { held_as | old & WAITERS } else { old | WAITERS });
        let (Ok(old) | Err(old)) = word.fetch_update(Acquire, Relaxed, take_or_mark);
        if old & HOLDER_MASK == 0 {
            Local::current().holder.set(id);
            return old & OWNER_DIED == 0;
        }
        // The kernel's wake-up for a dead holder is not a private one. The time limit is for a waiter that was woken, and
        // killed before it could wake the next.
        let _ = futex::wait(
            word,
            Flags::empty(),
            old | WAITERS,
            Some(&futex::Timespec { tv_sec: 0, tv_nsec: 100_000_000 }),
        );
        held_as = id | WAITERS;
    }
}

pub(super) fn release() {
    let word = &wiped_page().lock;
    Local::current().holder.set(0);
    if word.swap(0, Release) & WAITERS != 0 {
        let _ = futex::wake(word, Flags::empty(), 1);
    }
}

/// Forgets the children that a fork has left behind.
pub(super) fn after_fork() {
    Local::current().is_shared.set(false);
}

/// An address in the calling thread's storage.
pub(super) fn storage_address() -> usize {
    std::ptr::from_ref(Local::current()) as usize
}
