//! The subscriptions, in a fixed table that dispatch reads without a lock.
//!
//! A slot's state counts the threads in its callback. Whoever brings it to zero, once the subscription
//! has ended and its handle is given back, releases the context and frees the slot.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release as Publish};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use rustix::io::{self, Errno};
use rustix::thread::{Timespec, nanosleep};

use super::{ThreadHub, lock, watchdog};
use crate::abi::{self, Callback, Event, Release};
use crate::thread::Thread;
use crate::{functions, heap, state};

const SLOTS: usize = 64;
/// In a state: threads may enter.
const LIVE: u32 = 1 << 31;
/// In a state: its handle has not been given back.
const HELD: u32 = 1 << 30;
const ENTERED: u32 = HELD - 1;
/// In a key: the priority is not negative.
const AFTER: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub struct Subscriber {
    pub kinds: u32,
    /// Whether it is named by the functions that it is attached to, and not in [`WANTED`].
    pub attached: bool,
    pub callback: Option<Callback>,
    pub context: *mut c_void,
    pub release: Option<Release>,
}

#[repr(align(64))]
struct Slot {
    state: AtomicU32,
    locked: AtomicBool,
    /// The priority and then a serial number, so that keys are in the order of calls.
    key: AtomicU64,
    subscriber: UnsafeCell<Subscriber>,
}

// SAFETY: `subscriber` is written only by the thread that has claimed the slot, while its state is 0.
unsafe impl Sync for Slot {}

static TABLE: [Slot; SLOTS] = [const {
    let subscriber = UnsafeCell::new(Subscriber {
        kinds: 0,
        attached: false,
        callback: None,
        context: ptr::null_mut(),
        release: None,
    });
    Slot { state: AtomicU32::new(0), locked: AtomicBool::new(false), key: AtomicU64::new(0), subscriber }
}; SLOTS];
/// A bit for each slot that is not free.
static CLAIMED: AtomicU64 = AtomicU64::new(0);
/// For each kind of event, a bit for each slot that wants it.
static WANTED: [AtomicU64; abi::KINDS] = [const { AtomicU64::new(0) }; abi::KINDS];
static SERIAL: AtomicU32 = AtomicU32::new(1);

/// Which subscribers to call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Any,
    /// Those of negative priority.
    Before,
    /// The others.
    After,
}

/// A handle is the serial number and the slot, so one that is out of date names nothing.
fn handle_of(index: usize, key: u64) -> i64 {
    i64::from(key as u32) * SLOTS as i64 + index as i64
}

pub fn index_of(handle: i64) -> usize {
    handle as usize % SLOTS
}

fn find(handle: i64) -> Option<(usize, u64)> {
    let index = index_of(handle);
    Some((index, TABLE[index].key.load(Relaxed))).filter(|&(index, key)| handle_of(index, key) == handle)
}

pub fn add(subscriber: Subscriber, priority: i32, locked: bool) -> io::Result<i64> {
    let with_one_more = |claimed: u64| Some(claimed | claimed.checked_add(1)?);
    let index =
        CLAIMED.fetch_update(Acquire, Relaxed, with_one_more).map_err(|_| Errno::USERS)?.trailing_ones() as usize;
    let (slot, key) =
        (&TABLE[index], ((priority as u64) << 32 ^ AFTER) | u64::from(SERIAL.fetch_add(1, Relaxed).max(1)));
    // SAFETY: the slot is claimed, and nobody can enter it yet.
    unsafe { *slot.subscriber.get() = subscriber };
    // Whoever sees the new key sees whether to lock.
    slot.locked.store(locked, Relaxed);
    slot.key.store(key, Publish);
    slot.state.store(LIVE | HELD, Publish);
    let kinds = if subscriber.attached { 0 } else { subscriber.kinds };
    (0..abi::KINDS).filter(|bit| kinds >> bit & 1 == 1).for_each(|bit| _ = WANTED[bit].fetch_or(1 << index, AcqRel));
    state::end_era();
    Ok(handle_of(index, key))
}

fn end(index: usize) {
    TABLE[index].state.fetch_and(!LIVE, AcqRel);
    WANTED.iter().for_each(|wanted| _ = wanted.fetch_and(!(1 << index), Relaxed));
}

#[cold]
fn finish(index: usize) {
    // SAFETY: the slot is still claimed, and its callback will never run again.
    unsafe {
        let Subscriber { attached, context, release, .. } = *TABLE[index].subscriber.get();
        if attached {
            functions::detach(index);
        }
        if let Some(release) = release {
            release(context);
        }
    }
    CLAIMED.fetch_and(!(1 << index), Publish);
}

pub extern "C" fn remove(handle: i64) {
    let Some((index, _)) = find(handle).filter(|&(index, _)| TABLE[index].state.load(Acquire) & HELD != 0) else {
        return;
    };
    state::notice_fork();
    end(index);
    let state = &TABLE[index].state;
    while !Thread::current().hub.is_sheltered() && state.load(Acquire) & ENTERED != 0 {
        let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 20_000 });
    }
    if state.fetch_and(!HELD, AcqRel) == HELD {
        finish(index);
    }
}

pub fn begin_child() {
    let thread = &Thread::current().hub;
    for (index, slot) in TABLE.iter().enumerate() {
        let own =
            thread.running[..thread.depth.get().into()].iter().filter(|running| usize::from(running.get()) == index);
        slot.state.store(slot.state.load(Relaxed) & !ENTERED | own.count() as u32, Relaxed);
    }
}

/// The slots that want one of these kinds, as bits.
#[inline(always)]
pub fn wanting(kinds: u32) -> u64 {
    let (mut rest, mut slots) = (kinds, 0);
    while rest != 0 {
        slots |= WANTED[rest.trailing_zeros() as usize % abi::KINDS].load(Relaxed);
        rest &= rest - 1;
    }
    slots
}

/// Whether there is one.
#[inline(always)]
pub fn wants(kinds: u32) -> bool {
    wanting(kinds) != 0
}

/// Runs a slot's callback, if it is still that of `key`.
#[inline(always)]
fn call(thread: &ThreadHub, index: usize, key: u64, event: &mut Event) {
    let (slot, depth) = (&TABLE[index % SLOTS], thread.depth.get());
    let Some(running) = thread.running.get(usize::from(depth)) else { return };
    if slot.state.fetch_update(Acquire, Relaxed, |state| (state & LIVE != 0).then(|| state + 1)).is_err() {
        return;
    }
    thread.depth.set(depth + 1);
    running.set(index as u8);
    // SAFETY: the slot is entered, so its subscriber stands still; `errno` is this thread's.
    unsafe {
        let Subscriber { kinds, callback, context, .. } = *slot.subscriber.get();
        if let Some(callback) = callback.filter(|_| slot.key.load(Relaxed) == key && kinds & event.kind != 0) {
            let errno = libc::__errno_location();
            let saved = *errno;
            if watchdog::run(callback, event, context) != 0 {
                end(index);
            }
            *errno = saved;
        }
    }
    if slot.state.fetch_sub(1, AcqRel) == 1 {
        finish(index);
    }
    thread.depth.set(depth);
}

/// Runs one subscription's callback, at once.
pub fn deliver_to(handle: i64, event: &mut Event) {
    if let Some((index, key)) = find(handle) {
        call(&Thread::current().hub, index, key, event);
    }
}

/// Shows an event to its subscribers, in order.
#[inline(always)]
pub fn publish(event: &mut Event, phase: Phase) {
    let slots = WANTED[event.kind.trailing_zeros() as usize % abi::KINDS].load(Acquire);
    if slots.is_power_of_two() && phase == Phase::Any {
        let index = slots.trailing_zeros() as usize;
        deliver(index, TABLE[index].key.load(Acquire), event);
    } else if slots != 0 {
        publish_in_order(slots, event, phase);
    }
}

/// Shows an event to those of some slots that want its kind, in order.
pub fn publish_among(slots: u64, event: &mut Event) {
    publish_in_order(slots, event, Phase::Any);
}

#[inline(never)]
fn deliver(index: usize, key: u64, event: &mut Event) {
    if TABLE[index % SLOTS].locked.load(Relaxed) {
        lock::deliver(handle_of(index, key), event);
    } else {
        state::notice_fork();
        call(&Thread::current().hub, index, key, event);
        heap::hand_over(Thread::current());
    }
}

#[inline(never)]
fn publish_in_order(mut slots: u64, event: &mut Event, phase: Phase) {
    while slots != 0 {
        let mut rest = slots;
        let each = std::iter::from_fn(|| {
            let index = (rest != 0).then(|| rest.trailing_zeros() as usize % SLOTS)?;
            rest &= rest - 1;
            Some((TABLE[index].key.load(Acquire), index))
        });
        let Some((key, index)) = each.min_by_key(|&(key, _)| key) else { return };
        slots &= !(1 << index);
        if phase == Phase::Any || (phase == Phase::After) == (key >= AFTER) {
            deliver(index, key, event);
        }
    }
}
