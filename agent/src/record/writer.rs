//! The producer's end of one ring, and what it does when the ring is full.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::io::{self, Errno};
use trace::clock::{Clock, monotonic_ns};
use trace::drain::{Destination, Scratch, drain};
use trace::live::{MappedSlot, Producer, RING_WORDS, Slot};

use super::image::Image;
use crate::sys::arch::{LOADS_KEEP_ORDER, prefetch};
use crate::sys::settings::settings;
use crate::sys::thread::sleep_us;
use crate::sys::{fast_path, own_pages, sandbox};

/// After this long, the holder of the drain token is taken to be dead or off its core. Being wrong costs only a
/// repeated chunk.
const TOKEN_TIMEOUT_NS: u64 = 500_000;
/// How long a launcher takes to find a new image.
const DISCOVERY_NS: u64 = 50_000_000;
/// How long a thread that cannot write the trace waits for a launcher to do it.
const LAUNCHER_TIMEOUT_NS: u64 = 2_000_000_000;
/// How long a thread sleeps between two looks at a full ring.
const POLL_US: u32 = 20;
/// After a failure, this many events are only counted before writing is tried again.
const RETRY_AFTER: u32 = 1 << 14;
/// How much of a ring is used once the rings before it have taken up `RING_BUDGET`.
const SMALL_RING_WORDS: usize = 8 << 10;

/// Whether a timestamp must go through [`Clock::now`], which waits for earlier instructions and so costs twice as much.
///
/// A second thread sets this before its first event, and so before another can hear of its blocks. It is also set once the
/// CPU's counter is forbidden.
pub static NEEDS_FULL_CLOCK: AtomicBool = AtomicBool::new(false);

/// Has all later timestamps taken without the CPU's counter, which the program is about to forbid itself.
pub fn stop_reading_counter() {
    trace::clock::forbid_counter();
    NEEDS_FULL_CLOCK.store(true, SeqCst);
    fast_path::invalidate();
}

/// A failure to drain the ring.
#[derive(Clone, Copy)]
struct Stall {
    cause: Errno,
    /// Where the ring's tail was. If it moves, someone else drains the ring and the stall is over.
    tail: u64,
    events_until_retry: u32,
}

pub struct Writer {
    pub producer: Producer<'static>,
    pub clock: Clock,
    pub image: &'static Image,
    slot: MappedSlot,
    /// The ring's number in its image.
    index: u32,
    stall: Option<Stall>,
    /// Whether to leave the draining to a launcher that wants it. False once that has failed to keep up.
    waits_for_launcher: bool,
    /// Where the tail was when this writer last made room.
    last_tail: u64,
}

fn address_of(slot: &Slot) -> usize {
    std::ptr::from_ref(slot) as usize
}

impl Drop for Writer {
    fn drop(&mut self) {
        own_pages::remove(address_of(&self.slot));
    }
}

impl Writer {
    pub fn new(image: &'static Image, slot: MappedSlot, index: u32) -> Self {
        // SAFETY: the mapping stays in place for as long as `slot` lives, and the producer is dropped with it.
        let ring = unsafe { slot.unbound() }.ring();
        own_pages::add(address_of(&slot), size_of::<Slot>());
        let mut producer = Producer::new(ring);
        if settings().is_some_and(|settings| u64::from(index) * RING_WORDS as u64 * 8 > settings.ring_budget_bytes) {
            producer.capacity = SMALL_RING_WORDS;
        }
        Self { producer, clock: image.clock, image, slot, index, stall: None, waits_for_launcher: true, last_tail: 0 }
    }

    /// A timestamp that is ordered with other threads' timestamps.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        match self.clock {
            Clock::Counter if LOADS_KEEP_ORDER && !NEEDS_FULL_CLOCK.load(Relaxed) => Clock::Counter.roughly_now(),
            Clock::Counter => Clock::Counter.now(),
            Clock::System => {
                hook::cold_path();
                Clock::System.now()
            }
        }
    }

    /// Pushes the words of `first` and then of `rest`. Returns false if there is no room.
    pub fn push<const N: usize>(&mut self, first: [u64; N], rest: &[u64]) -> bool {
        self.producer.push(first, rest)
    }

    /// Pushes records that span several cache lines. Returns false if there is no room.
    #[inline(always)]
    pub fn push_many(&mut self, words: &[u64]) -> bool {
        (0..words.len()).step_by(8).for_each(|further| prefetch(self.producer.upcoming_after(further)));
        self.producer.push([], words)
    }

    /// Pushes what `make` returns, if the producer already knows of room for it. It calls no function.
    #[inline(always)]
    pub fn push_if_room<const N: usize>(&mut self, make: impl Fn() -> [u64; N]) -> bool {
        prefetch(self.producer.upcoming());
        self.producer.push_quickly(make)
    }

    /// Stages the words of `first` and then of `rest`, for which there must be room. It calls no function.
    #[inline(always)]
    pub fn stage(&mut self, first: [u64; 3], rest: impl ExactSizeIterator<Item = u64>) {
        prefetch(self.producer.upcoming());
        let _ = self.producer.stage_from(first, rest);
    }

    /// Makes whatever is still pushed go nowhere.
    pub fn disconnect(&mut self) {
        self.slot.detach();
        self.stall = Some(Stall { cause: Errno::INTR, tail: 0, events_until_retry: u32::MAX });
    }

    /// Gives up the first ring's file. The page of the status stays, as zeros, since other writers may still look at it.
    pub fn close_first(self) {
        let start = address_of(&self.slot);
        let page_bytes = hook::page_size();
        self.slot.detach();
        std::mem::forget(self);
        own_pages::remove(start);
        own_pages::add(start, page_bytes);
        // SAFETY: the rest of a first slot is used only through this writer and the spares, under the agent's lock.
        let _ = unsafe { rustix::mm::munmap((start + page_bytes) as *mut _, size_of::<Slot>() - page_bytes) };
    }

    /// Fails at once if the ring has not moved since it last could not be drained.
    pub fn check_stall(&mut self) -> io::Result<()> {
        self.stall = self.stall.filter(|stall| stall.tail == self.producer.ring().tail());
        match &mut self.stall {
            Some(stall) if stall.events_until_retry > 0 => {
                stall.events_until_retry -= 1;
                Err(stall.cause)
            }
            _ => Ok(()),
        }
    }

    /// Makes room for a record. It drains the ring, or waits for the launcher if that is draining it or if this
    /// process can no longer write the trace.
    pub fn make_room(&mut self, words: usize, scratch: &mut Scratch) -> io::Result<()> {
        if self.producer.has_room(words) {
            return Ok(());
        }
        self.check_stall()?;
        let ring = self.producer.ring();
        let start = monotonic_ns();
        if self.image.status.is_drain_reserved() || settings().is_some_and(|settings| settings.aggregate) {
            self.wait_for_launcher(words, start);
        }
        let mut token_holder = None;
        let mut failure = None;
        while !self.producer.has_room(words) {
            if self.image.is_over() {
                return Err(Errno::CANCELED);
            }
            let waited = monotonic_ns() - start;
            if let Some(cause) = failure {
                let timeout = if self.image.status.is_watched() { LAUNCHER_TIMEOUT_NS } else { DISCOVERY_NS };
                if self.stall.is_some() || waited > timeout {
                    self.stall = Some(Stall { cause, tail: ring.tail(), events_until_retry: RETRY_AFTER });
                    return Err(cause);
                }
            } else {
                match ring.take_token(start | 1, token_holder.filter(|_| waited > TOKEN_TIMEOUT_NS)) {
                    Ok(_token) => {
                        let drained = sandbox::unless_confined(|| {
                            self.check_max_trace()?;
                            let Image { files, status, .. } = self.image;
                            drain(
                                ring,
                                self.index,
                                Destination { events: &files.events, status, clock: self.clock },
                                scratch,
                            )
                        });
                        failure = Some(drained.err().unwrap_or(Errno::BADMSG));
                        continue;
                    }
                    Err(current) => token_holder = Some(current),
                }
            }
            sleep_us(POLL_US);
        }
        self.last_tail = ring.tail();
        if self.producer.capacity < RING_WORDS && !sandbox::is_confined() {
            self.slot.shed();
        }
        Ok(())
    }

    /// Keeps this image by itself within `--max-trace`, where no launcher looks after the whole trace.
    fn check_max_trace(&self) -> io::Result<()> {
        let Some(max_bytes) = settings().map(|settings| settings.max_trace_bytes).filter(|&bytes| bytes > 0) else {
            return Ok(());
        };
        let events_bytes = rustix::fs::stat(&*self.image.files.events)?.st_blocks as u64 * 512;
        // Each ring takes its own space, and as much again at most when it is drained for the seal.
        let rings_bytes = u64::from(self.image.status.rings()) * 2 * size_of::<Slot>() as u64;
        if events_bytes + rings_bytes.min(max_bytes / 2) < max_bytes { Ok(()) } else { Err(Errno::DQUOT) }
    }

    /// A launcher that adds events up takes them straight from the ring, which keeps them off the disk. One that limits
    /// the trace's size has to know of all that is written.
    fn wait_for_launcher(&mut self, words: usize, start: u64) {
        let image = self.image;
        let may_come = || !image.is_over() && monotonic_ns() - start < LAUNCHER_TIMEOUT_NS;
        while self.waits_for_launcher && !self.producer.has_room(words) && may_come() {
            sleep_us(POLL_US);
        }
        let has_resumed = !self.waits_for_launcher && self.producer.ring().tail() != self.last_tail;
        self.waits_for_launcher = self.producer.has_room(words) || has_resumed;
    }
}
