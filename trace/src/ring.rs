//! A lock-free queue of words with one producer and any number of drainers, in any processes.
//!
//! A position counts every word that the ring has ever held. The producer owns `head` and writes
//! only below `tail + capacity`. A drainer copies words from `tail`, checks that `tail` stood still
//! meanwhile, stores the copy with its position, and only then moves `tail`. So a drainer may die or
//! stall at any point, and two may store the same words: the token merely saves them the double work.

// `tests/ring_model.rs` builds this file with loom's atomics.
use crate::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::atomic::{AtomicU64, fence};

#[derive(Default)]
#[repr(C, align(128))]
struct OwnLine(AtomicU64);

/// A ring's shared counters. All zeros is an empty ring.
#[derive(Default)]
#[repr(C)]
pub struct Control {
    head: OwnLine,
    tail: OwnLine,
    /// 0, or a number that its holder chose.
    token: OwnLine,
    /// 0, or the stamp of a record whose effect others may see before it is published.
    pending: OwnLine,
}

/// A view of a ring.
#[derive(Clone, Copy)]
pub struct Ring<'a, const WORDS: usize> {
    control: &'a Control,
    words: &'a [AtomicU64; WORDS],
}

impl<'a, const WORDS: usize> Ring<'a, WORDS> {
    /// The ring that these two parts make up.
    pub fn new(control: &'a Control, words: &'a [AtomicU64; WORDS]) -> Self {
        Self { control, words }
    }

    /// The position after the last published word.
    pub fn head(self) -> u64 {
        self.control.head.0.load(Acquire)
    }

    /// The position of the first word that is not known to be stored.
    pub fn tail(self) -> u64 {
        self.control.tail.0.load(Acquire)
    }

    /// Copies the oldest words, and returns their position and the copy.
    pub fn peek(self, into: &mut [u64]) -> (u64, &[u64]) {
        loop {
            let tail = self.tail();
            let count = self.head().wrapping_sub(tail).min(into.len().min(WORDS) as u64) as usize;
            let (wrapped, oldest) = self.words.split_at(tail as usize % WORDS);
            let (first, second) = into[..count].split_at_mut(count.min(oldest.len()));
            for (copy, words) in [(first, oldest), (second, wrapped)] {
                copy.iter_mut().zip(words).for_each(|(place, word)| *place = word.load(Relaxed));
            }
            // Pairs with the fence in `has_room`: whoever saw an overwritten word also sees the moved tail.
            fence(Acquire);
            if self.control.tail.0.load(Relaxed) == tail {
                return (tail, &into[..count]);
            }
        }
    }

    /// Copies the newest words, whether they are stored or not. Only the producer's thread gets a true copy.
    pub fn recent(self, most: usize) -> Vec<u64> {
        (self.head().saturating_sub(most as u64)..self.head())
            .map(|position| self.word(position).load(Relaxed))
            .collect()
    }

    /// The stamp of a record that is still to come, though what it tells of may have happened.
    pub fn pending(self) -> Option<u64> {
        Some(self.control.pending.0.load(Acquire)).filter(|&stamp| stamp != 0)
    }

    /// Announces such a record, or with 0 that it has come.
    #[inline(always)]
    pub fn set_pending(self, stamp: u64) {
        self.control.pending.0.store(stamp, Release);
    }

    /// Lets the producer reuse the words before `position`, which must be stored by now.
    pub fn release(self, position: u64) {
        self.control.tail.0.fetch_max(position, Release);
    }

    /// Takes the drain token under the non-zero name `holder`, if it is free or still with `overdue`.
    /// Otherwise returns who has it.
    pub fn take_token(self, holder: u64, overdue: Option<u64>) -> Result<Token<'a>, u64> {
        let token = &self.control.token.0;
        let current = token.load(Relaxed);
        if current != 0 && Some(current) != overdue {
            return Err(current);
        }
        token.compare_exchange(current, holder, Relaxed, Relaxed).map(|_| Token { token, holder })
    }

    #[inline(always)]
    fn word(self, position: u64) -> &'a AtomicU64 {
        &self.words[position as usize % WORDS]
    }
}

/// The turn to drain a ring.
pub struct Token<'a> {
    token: &'a AtomicU64,
    holder: u64,
}

impl Drop for Token<'_> {
    fn drop(&mut self) {
        // It is no longer ours if we were taken for dead.
        let _ = self.token.compare_exchange(self.holder, 0, Relaxed, Relaxed);
    }
}

/// The writing end of a ring. A ring must have only one.
pub struct Producer<'a, const WORDS: usize> {
    ring: Ring<'a, WORDS>,
    head: u64,
    /// Words may be written up to here without a look at the tail.
    limit: u64,
    /// How many words it lets the ring hold.
    pub capacity: usize,
}

impl<'a, const WORDS: usize> Producer<'a, WORDS> {
    /// Starts writing where the ring's last record ends.
    pub fn new(ring: Ring<'a, WORDS>) -> Self {
        let head = ring.head();
        Self { ring, head, limit: head, capacity: WORDS }
    }

    /// The ring that it writes.
    pub fn ring(&self) -> Ring<'a, WORDS> {
        self.ring
    }

    /// A word that it will write soon. The drainer's core has read it last, and a store would wait for it.
    #[inline(always)]
    pub fn upcoming(&self) -> &'a AtomicU64 {
        self.ring.word(self.head + 64)
    }

    /// Whether a record of this length fits now.
    #[inline(always)]
    pub fn has_room(&mut self, words: usize) -> bool {
        self.head + words as u64 <= self.limit || {
            self.limit = self.ring.tail() + self.capacity as u64;
            fence(Release);
            self.head + words as u64 <= self.limit
        }
    }

    /// Publishes a record, made of two parts, all at once. Returns false if it does not fit.
    #[inline(always)]
    #[must_use]
    pub fn push<const N: usize>(&mut self, first: [u64; N], rest: &[u64]) -> bool {
        self.stage(first, rest) && {
            self.publish();
            true
        }
    }

    /// The same for a record that `make` gives, if it is known to fit, and in one piece.
    #[inline(always)]
    #[must_use]
    pub fn push_quickly<const N: usize>(&mut self, make: impl FnOnce() -> [u64; N]) -> bool {
        let (Ring { control, words }, start, end) = (self.ring, self.head as usize % WORDS, self.head + N as u64);
        let Some(places) = words.get(start..start + N).filter(|_| end <= self.limit) else { return false };
        let record = make();
        for (index, place) in places.iter().enumerate() {
            place.store(record[index], Relaxed);
        }
        self.head = end;
        control.head.0.store(end, Release);
        true
    }

    /// Publishes the records that are staged.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.ring.control.head.0.store(self.head, Release);
    }

    /// Takes back the last record, if it is staged and `unwanted`. All staged records must have its length.
    #[inline(always)]
    pub fn retract<const N: usize>(&mut self, unwanted: impl FnOnce([u64; N]) -> bool) -> bool {
        let start = self.head.wrapping_sub(N as u64);
        let last = || std::array::from_fn(|index| self.ring.word(start + index as u64).load(Relaxed));
        self.head > self.ring.head() && unwanted(last()) && {
            self.head = start;
            true
        }
    }

    /// Writes a record that is published along with the next one that is pushed. Returns false if it does not fit.
    #[inline(always)]
    #[must_use]
    pub fn stage<const N: usize>(&mut self, first: [u64; N], rest: &[u64]) -> bool {
        if !self.has_room(N + rest.len()) {
            return false;
        }
        let (ring, mut head) = (self.ring, self.head);
        for part in [&first[..], rest] {
            for &word in part {
                ring.word(head).store(word, Relaxed);
                head += 1;
            }
        }
        self.head = head;
        true
    }
}
