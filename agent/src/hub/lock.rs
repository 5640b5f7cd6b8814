//! The lock that callbacks share with the rest of the program.
//!
//! There is one for the whole process. With two, the holder of each could cause an event that needs the
//! other. Its word names its holder, so that a signal handler can tell at any instruction whether that is
//! its own thread.

use std::ffi::CString;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use rustix::thread::futex;

use super::slots::deliver_to;
use crate::abi::{self, Event};
use crate::queue::Queue;
use crate::thread::Thread;
use crate::{heap, state};

/// In the word: the holder has events in [`QUEUE`].
const PENDING: u32 = 1;
/// In the word: someone may be waiting.
const CONTENDED: u32 = 2;
const FLAGS: u32 = PENDING | CONTENDED;

static WORD: AtomicU32 = AtomicU32::new(0);
static NEXT_SERIAL: AtomicU32 = AtomicU32::new(0);
/// Each with its subscription, and a copy of a name that would not last.
static QUEUE: Queue<(i64, Event, Option<CString>)> = Queue::new();

fn own_name() -> u32 {
    let serial = &Thread::current().hub.serial;
    while serial.get() == 0 {
        serial.set(NEXT_SERIAL.fetch_add(FLAGS + 1, Relaxed));
    }
    serial.get()
}

fn is_held_here() -> bool {
    WORD.load(Relaxed) & !FLAGS == own_name()
}

pub extern "C" fn acquire() {
    let (thread, name) = (&Thread::current().hub, own_name());
    state::notice_fork();
    thread.holds.update(|holds| holds + 1);
    if is_held_here() {
        thread.nested.update(|nested| nested + 1);
    } else if WORD.compare_exchange(0, name, Acquire, Relaxed).is_err() {
        let take_or_mark = |word: u32| Some(if word == 0 { name } else { word } | CONTENDED);
        while let Ok(word @ 1..) = WORD.fetch_update(Acquire, Relaxed, take_or_mark) {
            let _ = futex::wait(&WORD, futex::Flags::PRIVATE, word | CONTENDED, None);
        }
    }
}

fn let_go() {
    // One step both finds the queue empty and lets go, so a signal handler's event cannot be left in it.
    loop {
        match WORD.fetch_update(Release, Relaxed, |word| (word & PENDING == 0).then_some(0)) {
            Ok(word) if word & CONTENDED == 0 => return,
            Ok(_) => break,
            Err(_) => _ = WORD.fetch_and(!PENDING, SeqCst),
        }
        while let Some((handle, mut event, _name)) = QUEUE.pop() {
            deliver_to(handle, &mut event);
        }
    }
    let _ = futex::wake(&WORD, futex::Flags::PRIVATE, 1);
}

/// # Safety
///
/// The thread must hold it, and use nothing that it guards after its last release.
pub unsafe extern "C" fn release() {
    let thread = &Thread::current().hub;
    match thread.nested.get() {
        0 => let_go(),
        nested => thread.nested.set(nested - 1),
    }
    thread.holds.update(|holds| holds.saturating_sub(1));
    heap::hand_over(Thread::current());
}

/// Runs a callback under the lock, or queues its event if this thread is the holder.
#[inline(never)]
pub fn deliver(handle: i64, event: &mut Event) {
    if is_held_here() {
        // SAFETY: an event's name is a string.
        let copy = || unsafe { std::ffi::CStr::from_ptr(event.name) }.to_owned();
        let path = (event.kind & (abi::LOAD | abi::UNLOAD) != 0).then(copy);
        QUEUE.push((handle, Event { name: path.as_ref().map_or(event.name, |path| path.as_ptr()), ..*event }, path));
        WORD.fetch_or(PENDING, SeqCst);
        return;
    }
    acquire();
    deliver_to(handle, event);
    // SAFETY: it was taken above.
    unsafe { release() };
}

pub fn begin_child() {
    if !is_held_here() {
        WORD.store(0, Relaxed);
    }
}
