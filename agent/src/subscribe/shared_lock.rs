//! The lock that callbacks share with the rest of the program.
//!
//! There is one for the whole process. With two, the holder of each could cause an event that needs the
//! other. Its word names its holder, so that a signal handler can tell at any instruction whether that is
//! its own thread.

use std::ffi::CString;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use rustix::thread::futex;

use super::abi::{self, Event};
use super::call_stack;
use super::slots::{deliver_to, keeps_stacks};
use super::{Local, deferred};
use crate::sys::lock;
use crate::sys::queue::Queue;

/// A flag in the lock's word: the holder has events in [`QUEUE`].
const PENDING: u32 = 1;
/// A flag in the lock's word: someone may be waiting.
const CONTENDED: u32 = 2;
const FLAGS: u32 = PENDING | CONTENDED;

/// 0 if the lock is free, and otherwise its holder's ID with the flags.
static WORD: AtomicU32 = AtomicU32::new(0);
static NEXT_ID: AtomicU32 = AtomicU32::new(0);
/// The events that the holder has caused, for callbacks that need the lock. They are delivered when it unlocks.
static QUEUE: Queue<Queued> = Queue::new();

struct Queued {
    handle: i64,
    event: Event,
    /// A copy of the module's path, if the event's name is one. The original would not last.
    _path: Option<CString>,
    /// The frames that the event's origin points to.
    _stack: Vec<usize>,
}

fn own_id() -> u32 {
    let id = &Local::current().lock_id;
    while id.get() == 0 {
        id.set(NEXT_ID.fetch_add(FLAGS + 1, Relaxed));
    }
    id.get()
}

fn is_held_here() -> bool {
    WORD.load(Relaxed) & !FLAGS == own_id()
}

/// Counts a hold, and takes the lock unless another thread has it. Returns whether this thread has it now.
#[inline(always)]
fn begin_hold() -> bool {
    let thread = Local::current();
    let id = own_id();
    lock::notice_fork();
    thread.holds.update(|holds| holds + 1);
    if is_held_here() {
        thread.nested_holds.update(|nested| nested + 1);
        return true;
    }
    WORD.compare_exchange(0, id, Acquire, Relaxed).is_ok()
}

/// Waits for the lock. The thread may hold it already.
pub extern "C" fn acquire() {
    if !begin_hold() {
        let id = own_id();
        let take_or_mark = |word: u32| Some(if word == 0 { id } else { word } | CONTENDED);
        while let Ok(word @ 1..) = WORD.fetch_update(Acquire, Relaxed, take_or_mark) {
            let _ = futex::wait(&WORD, futex::Flags::PRIVATE, word | CONTENDED, None);
        }
    }
}

/// Takes the lock unless another thread holds it, and returns whether it has.
pub extern "C" fn try_acquire() -> bool {
    let is_taken = begin_hold();
    if !is_taken {
        Local::current().holds.update(|holds| holds - 1);
    }
    is_taken
}

fn unlock() {
    // One step both finds the queue empty and unlocks, so a signal handler's event cannot be left in it.
    loop {
        match WORD.fetch_update(Release, Relaxed, |word| (word & PENDING == 0).then_some(0)) {
            Ok(word) if word & CONTENDED == 0 => return,
            Ok(_) => break,
            Err(_) => _ = WORD.fetch_and(!PENDING, SeqCst),
        }
        while let Some(mut queued) = QUEUE.pop() {
            deliver_to(queued.handle, &mut queued.event);
            // A signal handler must not find this thread inside the agent's heap.
            lock::hold(|| drop(queued));
        }
    }
    let _ = futex::wake(&WORD, futex::Flags::PRIVATE, 1);
}

/// Undoes one [`acquire`].
///
/// # Safety
///
/// The thread must hold it, and use nothing that it guards after its last release.
pub unsafe extern "C" fn release() {
    let thread = Local::current();
    match thread.nested_holds.get() {
        0 => unlock(),
        nested => thread.nested_holds.set(nested - 1),
    }
    thread.holds.update(|holds| holds.saturating_sub(1));
    deferred::release(thread);
}

/// Runs a callback under the lock, or queues its event if this thread is the holder.
#[inline(never)]
pub fn deliver(handle: i64, event: &mut Event) {
    if is_held_here() {
        // SAFETY: an event's name is a string.
        let copy = || unsafe { std::ffi::CStr::from_ptr(event.name) }.to_owned();
        let path = (event.kind & (abi::LOAD | abi::UNLOAD) != 0).then(|| lock::hold(copy));
        let mut event = Event { name: path.as_ref().map_or(event.name, |path| path.as_ptr()), ..*event };
        let stack = call_stack::save(&mut event, keeps_stacks(handle));
        QUEUE.push(Queued { handle, event, _path: path, _stack: stack });
        WORD.fetch_or(PENDING, SeqCst);
        return;
    }
    acquire();
    deliver_to(handle, event);
    // SAFETY: this thread has just acquired the lock.
    unsafe { release() };
}

/// Frees the lock if its holder is a thread that the fork has left behind.
pub(super) fn after_fork() {
    if !is_held_here() {
        WORD.store(0, Relaxed);
    }
}
