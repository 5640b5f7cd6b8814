//! The producer's end of one ring, and what it does when the ring is full.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{self, Errno};
use rustix::thread::{Timespec, nanosleep};
use trace::clock::{Clock, monotonic_ns};
use trace::drain::{Scratch, drain};
use trace::live::{MappedSlot, Producer, RING_WORDS};

use super::Image;
use crate::arch::{LOADS_KEEP_ORDER, prefetch};
use crate::start::settings;

/// After this long, the holder of the drain token is taken to be dead or off its core. Being wrong costs only a
/// repeated chunk.
const TOKEN_LEASE_NS: u64 = 500_000;
/// How long a launcher takes to find a new image.
const DISCOVERY_NS: u64 = 50_000_000;
/// How long a thread that cannot write the trace waits for a launcher to do it.
const LAUNCHER_PATIENCE_NS: u64 = 2_000_000_000;
/// After a failure, this many events are only counted before writing is tried again.
const RETRY_AFTER: u32 = 1 << 14;

/// What a ring holds beyond `RING_BUDGET`.
const SMALL_RING_WORDS: usize = 8 << 10;

/// Whether a second thread has begun to record. Until then no stamp needs to wait for earlier instructions, which
/// doubles its cost. That thread sets this before its first event, and so before another can hear of its blocks.
pub(super) static HAS_RIVALS: AtomicBool = AtomicBool::new(false);

fn nap() {
    let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 20_000 });
}

#[derive(Clone, Copy)]
struct Stall {
    cause: Errno,
    tail: u64,
    events_until_retry: u32,
}

pub struct Writer {
    pub(super) producer: Producer<'static>,
    pub(super) clock: Clock,
    pub(super) image: &'static Image,
    slot: MappedSlot,
    index: u32,
    stall: Option<Stall>,
    /// Whether to leave the draining to a launcher that adds events up, as long as that does it.
    is_patient: bool,
    /// Where it last left the tail.
    own_tail: u64,
}

impl Writer {
    pub(super) fn new(image: &'static Image, slot: MappedSlot, index: u32) -> Self {
        // SAFETY: the mapping stays in place for as long as `slot` lives, and the producer goes with it.
        let ring = unsafe { slot.unbound() }.ring();
        let mut producer = Producer::new(ring);
        if settings().is_some_and(|settings| u64::from(index) * RING_WORDS as u64 * 8 > settings.ring_budget_bytes) {
            producer.capacity = SMALL_RING_WORDS;
        }
        Self { producer, clock: image.clock, image, slot, index, stall: None, is_patient: true, own_tail: 0 }
    }

    #[inline(always)]
    pub fn now(&self) -> u64 {
        match self.clock {
            Clock::Counter if LOADS_KEEP_ORDER && !HAS_RIVALS.load(Relaxed) => Clock::Counter.roughly_now(),
            Clock::Counter => Clock::Counter.now(),
            Clock::System => {
                hook::cold_path();
                Clock::System.now()
            }
        }
    }

    pub fn push<const N: usize>(&mut self, first: [u64; N], rest: &[u64]) -> bool {
        self.producer.push(first, rest)
    }

    #[inline(always)]
    pub fn push_quickly<const N: usize>(&mut self, make: impl FnOnce() -> [u64; N]) -> bool {
        prefetch(self.producer.upcoming());
        self.producer.push_quickly(make)
    }

    /// Makes whatever is still pushed go nowhere.
    pub fn disown(&mut self) {
        self.slot.detach();
        self.stall = Some(Stall { cause: Errno::INTR, tail: 0, events_until_retry: u32::MAX });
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

    /// Makes room for a record: drains the ring, or waits for the launcher if that is at it or if this
    /// process can no longer write the trace.
    pub fn make_room(&mut self, words: usize, scratch: &mut Scratch) -> io::Result<()> {
        if self.producer.has_room(words) {
            return Ok(());
        }
        self.check_stall()?;
        let (ring, start) = (self.producer.ring(), monotonic_ns());
        let (mut holder, mut failure) = (None, None);
        if settings().is_some_and(|settings| settings.aggregate) {
            while self.is_patient && !self.producer.has_room(words) && monotonic_ns() - start < LAUNCHER_PATIENCE_NS {
                nap();
            }
            self.is_patient = self.producer.has_room(words) || !self.is_patient && ring.tail() != self.own_tail;
        }
        while !self.producer.has_room(words) {
            let waited = monotonic_ns() - start;
            if let Some(cause) = failure {
                let patience = if self.image.status.is_watched() { LAUNCHER_PATIENCE_NS } else { DISCOVERY_NS };
                if self.stall.is_some() || waited > patience {
                    self.stall = Some(Stall { cause, tail: ring.tail(), events_until_retry: RETRY_AFTER });
                    return Err(cause);
                }
            } else {
                match ring.take_token(start | 1, holder.filter(|_| waited > TOKEN_LEASE_NS)) {
                    Ok(_token) => {
                        let drained = drain(ring, self.index, &self.image.files.events, self.clock, scratch);
                        failure = Some(drained.err().unwrap_or(Errno::BADMSG));
                        continue;
                    }
                    Err(current) => holder = Some(current),
                }
            }
            nap();
        }
        self.own_tail = ring.tail();
        if self.producer.capacity < RING_WORDS {
            self.slot.shed();
        }
        Ok(())
    }
}
