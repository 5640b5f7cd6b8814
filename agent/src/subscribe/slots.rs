//! The subscriptions, in a fixed table that dispatch reads without a lock.
//!
//! A slot's state counts the threads in its callback. Whoever brings it to zero, once the subscription
//! has ended and its handle is given back, releases the context and frees the slot.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release as Publish, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, compiler_fence};

use rustix::io::{self, Errno};

use super::abi::{self, Callback, Event, Release};
use super::{Local, deferred, shared_lock, watchdog};
use crate::sys::thread::{keeping_errno, sleep_us};
use crate::sys::{fast_path, lock};

const SLOTS: usize = 64;
/// A flag in a slot's state: threads may enter its callback.
const LIVE: u32 = 1 << 31;
/// A flag in a slot's state: its handle has not been given back.
const HELD: u32 = 1 << 30;
/// The rest of a slot's state counts the threads in its callback.
const ENTERED: u32 = HELD - 1;
/// A flag in a slot's key: the priority is not negative.
const AFTER: u64 = 1 << 63;

/// What a slot calls.
#[derive(Clone, Copy)]
pub struct Subscriber {
    pub kinds: u32,
    /// Set for a subscription to particular functions, which keep its slot's bit in place of [`WANTED`]. It takes the
    /// slot's index, and has them drop that bit.
    pub detach: Option<fn(usize)>,
    pub callback: Option<Callback>,
    pub context: *mut c_void,
    pub release: Option<Release>,
}

#[repr(align(64))]
struct Slot {
    state: AtomicU32,
    locked: AtomicBool,
    keeps_stacks: AtomicBool,
    /// The priority and then a serial number, so that keys are in the order of calls.
    key: AtomicU64,
    subscriber: UnsafeCell<Subscriber>,
}

// SAFETY: `subscriber` is written only by the thread that has claimed the slot, while its state is 0.
unsafe impl Sync for Slot {}

static TABLE: [Slot; SLOTS] = [const {
    let subscriber =
        UnsafeCell::new(Subscriber { kinds: 0, detach: None, callback: None, context: ptr::null_mut(), release: None });
    Slot {
        state: AtomicU32::new(0),
        locked: AtomicBool::new(false),
        keeps_stacks: AtomicBool::new(false),
        key: AtomicU64::new(0),
        subscriber,
    }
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

/// The slot that a handle names.
pub fn index_of(handle: i64) -> usize {
    handle as usize % SLOTS
}

fn find(handle: i64) -> Option<(usize, u64)> {
    let index = index_of(handle);
    Some((index, TABLE[index].key.load(Relaxed))).filter(|&(index, key)| handle_of(index, key) == handle)
}

/// Puts a subscriber in a free slot, and returns its handle. The `flags` are `abi`'s.
pub fn add(subscriber: Subscriber, priority: i32, flags: u32) -> io::Result<i64> {
    let with_one_more = |claimed: u64| Some(claimed | claimed.checked_add(1)?);
    let index =
        CLAIMED.fetch_update(Acquire, Relaxed, with_one_more).map_err(|_| Errno::USERS)?.trailing_ones() as usize;
    let slot = &TABLE[index];
    let key = ((priority as u64) << 32 ^ AFTER) | u64::from(SERIAL.fetch_add(1, Relaxed).max(1));
    // SAFETY: the slot is claimed, and nobody can enter it yet.
    unsafe { *slot.subscriber.get() = subscriber };
    // Whoever sees the new key sees whether to lock.
    slot.locked.store(flags & abi::LOCKED != 0, Relaxed);
    slot.keeps_stacks.store(flags & abi::KEEP_STACKS != 0, Relaxed);
    slot.key.store(key, Publish);
    slot.state.store(LIVE | HELD, Publish);
    let kinds = if subscriber.detach.is_some() { 0 } else { subscriber.kinds };
    (0..abi::KINDS).filter(|bit| kinds >> bit & 1 == 1).for_each(|bit| _ = WANTED[bit].fetch_or(1 << index, AcqRel));
    fast_path::invalidate();
    Ok(handle_of(index, key))
}

/// Whether a subscription wants the call stacks of its queued events.
pub(super) fn keeps_stacks(handle: i64) -> bool {
    TABLE[index_of(handle)].keeps_stacks.load(Relaxed)
}

/// Stops further calls of a slot.
fn end(index: usize) {
    TABLE[index].state.fetch_and(!LIVE, AcqRel);
    WANTED.iter().for_each(|wanted| _ = wanted.fetch_and(!(1 << index), Relaxed));
}

/// Stops further calls of a subscription, without waiting and without running any code of its own.
pub fn silence(handle: i64) {
    find(handle).inspect(|&(index, _)| end(index));
}

/// The handles of the subscriptions that are being called.
pub fn live_handles() -> Vec<i64> {
    let live = TABLE.iter().enumerate().filter(|(_, slot)| slot.state.load(Acquire) & LIVE != 0);
    live.map(|(index, slot)| handle_of(index, slot.key.load(Relaxed))).collect()
}

/// Frees a slot that no thread is in, and whose handle has been given back.
#[cold]
fn finish(index: usize) {
    // SAFETY: the slot is still claimed, and its callback will never run again.
    unsafe {
        let Subscriber { detach, context, release, .. } = *TABLE[index].subscriber.get();
        if let Some(detach) = detach {
            detach(index);
        }
        if let Some(release) = release {
            release(context);
        }
    }
    CLAIMED.fetch_and(!(1 << index), Publish);
}

/// Ends a subscription. Unless the caller is in a callback, it waits until no thread is in this one.
pub extern "C" fn remove(handle: i64) {
    let Some((index, _)) = find(handle).filter(|&(index, _)| TABLE[index].state.load(Acquire) & HELD != 0) else {
        return;
    };
    lock::notice_fork();
    end(index);
    let state = &TABLE[index].state;
    while !Local::current().is_in_callback() && state.load(Acquire) & ENTERED != 0 {
        sleep_us(20);
    }
    if state.fetch_and(!HELD, AcqRel) == HELD {
        finish(index);
    }
}

/// Counts only this thread as being in callbacks: the fork has left the others behind.
pub(super) fn after_fork() {
    let thread = Local::current();
    for (index, slot) in TABLE.iter().enumerate() {
        let own =
            thread.running[..thread.depth.get().into()].iter().filter(|running| usize::from(running.get()) == index);
        slot.state.store(slot.state.load(Relaxed) & !ENTERED | own.count() as u32, Relaxed);
    }
}

/// The slots that want one of these kinds, as bits.
#[inline(always)]
pub fn slots_wanting(kinds: u32) -> u64 {
    let mut rest = kinds;
    let mut slots = 0;
    while rest != 0 {
        slots |= WANTED[rest.trailing_zeros() as usize % abi::KINDS].load(Relaxed);
        rest &= rest - 1;
    }
    slots
}

/// Whether any subscriber wants one of these kinds.
#[inline(always)]
pub fn wants(kinds: u32) -> bool {
    slots_wanting(kinds) != 0
}

/// Runs a slot's callback, if it is still that of `key`.
#[inline(always)]
fn call(thread: &Local, index: usize, key: u64, event: &mut Event) {
    let slot = &TABLE[index % SLOTS];
    let depth = thread.depth.get();
    let Some(running) = thread.running.get(usize::from(depth)) else { return };
    if slot.state.fetch_update(Acquire, Relaxed, |state| (state & LIVE != 0).then(|| state + 1)).is_err() {
        return;
    }
    // A signal handler's callback uses the same entries until the depth is raised, and reads them from then on.
    let current_event = &thread.events[usize::from(depth)];
    current_event.set(event);
    compiler_fence(SeqCst);
    thread.depth.set(depth + 1);
    compiler_fence(SeqCst);
    running.set(index as u8);
    current_event.set(event);
    // SAFETY: this thread is counted in the slot's state, so the slot is not freed or written.
    let Subscriber { kinds, callback, context, .. } = unsafe { *slot.subscriber.get() };
    if let Some(callback) = callback.filter(|_| slot.key.load(Relaxed) == key && kinds & event.kind != 0) {
        let stop = keeping_errno(
            #[inline(always)]
            // SAFETY: the context was given with the callback, and is not released while a thread is in the slot.
            || unsafe { watchdog::run(callback, event, context) },
        );
        if stop != 0 {
            end(index);
        }
    }
    if slot.state.fetch_sub(1, AcqRel) == 1 {
        finish(index);
    }
    thread.depth.set(depth);
}

/// Runs one subscription's callback, at once.
pub(super) fn deliver_to(handle: i64, event: &mut Event) {
    if let Some((index, key)) = find(handle) {
        call(Local::current(), index, key, event);
    }
}

/// Shows an event to its subscribers, in order.
#[inline(always)]
pub fn publish(event: &mut Event, phase: Phase) {
    publish_to_all::<false>(event, phase);
}

/// [`publish`] with the code for a single subscriber in place, which is larger and saves a function's frame.
#[inline(always)]
pub fn publish_inline(event: &mut Event, phase: Phase) {
    publish_to_all::<true>(event, phase);
}

#[inline(always)]
fn publish_to_all<const INLINE: bool>(event: &mut Event, phase: Phase) {
    let slots = WANTED[event.kind.trailing_zeros() as usize % abi::KINDS].load(Acquire);
    if slots.is_power_of_two() && phase == Phase::Any {
        let index = slots.trailing_zeros() as usize;
        let key = TABLE[index].key.load(Acquire);
        if INLINE { deliver_inline(index, key, event) } else { deliver(index, key, event) }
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
    deliver_inline(index, key, event);
}

#[inline(always)]
fn deliver_inline(index: usize, key: u64, event: &mut Event) {
    if TABLE[index % SLOTS].locked.load(Relaxed) {
        shared_lock::deliver(handle_of(index, key), event);
    } else {
        let thread = Local::current();
        lock::notice_fork();
        call(thread, index, key, event);
        deferred::release(thread);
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
