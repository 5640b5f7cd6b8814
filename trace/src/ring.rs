//! A lock-free queue of words with one producer and any number of drainers, in any processes.
//!
//! A position counts every word that the ring has ever held. The producer owns `head` and writes
//! only below `tail + capacity`. A drainer copies words from `tail`, checks that `tail` stood still
//! meanwhile, stores the copy with its position, and only then moves `tail`. So a drainer may die or
//! stall at any point, and two may store the same words: the drain token only saves them the double work.

// `tests/ring_model.rs` builds this file with loom's atomics.
use crate::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::atomic::{AtomicU64, fence};

/// A counter on a cache line of its own.
#[derive(Default)]
#[repr(C, align(128))]
struct CachePadded(AtomicU64);

impl std::ops::Deref for CachePadded {
    type Target = AtomicU64;

    #[inline(always)]
    fn deref(&self) -> &AtomicU64 {
        &self.0
    }
}

/// A ring's shared counters. All zeros is an empty ring.
#[derive(Default)]
#[repr(C)]
pub struct Control {
    head: CachePadded,
    tail: CachePadded,
    /// The drain token: 0 if it is free, or else a number that its holder chose.
    token: CachePadded,
    /// 0, or the stamp of a record whose effect others may see before it is published.
    pending: CachePadded,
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
        self.control.head.load(Acquire)
    }

    /// The position of the first word that is not known to be stored.
    pub fn tail(self) -> u64 {
        self.control.tail.load(Acquire)
    }

    /// Copies the oldest words, and returns their position and the copy.
    pub fn peek(self, into: &mut [u64]) -> (u64, &[u64]) {
        loop {
            let tail = self.tail();
            let count = self.head().saturating_sub(tail).min(into.len().min(WORDS) as u64) as usize;
            let (wrapped, oldest) = self.words.split_at(tail as usize % WORDS);
            let (first, second) = into[..count].split_at_mut(count.min(oldest.len()));
            for (copy, words) in [(first, oldest), (second, wrapped)] {
                copy.iter_mut().zip(words).for_each(|(place, word)| *place = word.load(Relaxed));
            }
            // Pairs with the fence in `has_room`: whoever saw an overwritten word also sees the moved tail.
            fence(Acquire);
            // The head goes back only when a process is let go, and zeros take the place of its ring under a drainer.
            if self.control.tail.load(Relaxed) == tail && (count == 0 || self.head() >= tail + count as u64) {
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

    /// The stamp of a record that is not published yet, though its event may have happened.
    pub fn pending(self) -> Option<u64> {
        Some(self.control.pending.load(Acquire)).filter(|&stamp| stamp != 0)
    }

    /// Announces a record that is not published yet, by its stamp. 0 withdraws the announcement.
    #[inline(always)]
    pub fn set_pending(self, stamp: u64) {
        self.control.pending.store(stamp, Release);
    }

    /// Lets the producer reuse the words before `position`, which must be stored by now.
    pub fn release(self, position: u64) {
        self.control.tail.fetch_max(position, Release);
    }

    /// Takes the drain token under the non-zero name `holder`, if it is free or still with `overdue`.
    /// Otherwise returns who has it.
    pub fn take_token(self, holder: u64, overdue: Option<u64>) -> Result<Token<'a>, u64> {
        let token = &self.control.token;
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

/// The right to drain a ring, until it is dropped.
pub struct Token<'a> {
    token: &'a AtomicU64,
    holder: u64,
}

impl Drop for Token<'_> {
    fn drop(&mut self) {
        // Another drainer may have taken the token over as overdue, and then keeps it.
        let _ = self.token.compare_exchange(self.holder, 0, Relaxed, Relaxed);
    }
}

/// The writing end of a ring. A ring must have only one.
pub struct Producer<'a, const WORDS: usize> {
    ring: Ring<'a, WORDS>,
    head: u64,
    /// Words may be written up to here without a look at the tail.
    limit: u64,
    /// The most words that the producer lets the ring hold.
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

    /// A word that the producer will write soon, to prefetch: its cache line is with the drainer's core.
    #[inline(always)]
    pub fn upcoming(&self) -> &'a AtomicU64 {
        self.upcoming_after(0)
    }

    /// The same, once it has written this many more words.
    #[inline(always)]
    pub fn upcoming_after(&self, words: usize) -> &'a AtomicU64 {
        self.ring.word(self.head + words as u64 + 64)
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

    /// Publishes the record that `make` returns, if it fits without a look at the tail and without wrapping around.
    #[inline(always)]
    #[must_use]
    pub fn push_quickly<const N: usize>(&mut self, make: impl Fn() -> [u64; N]) -> bool {
        let Ring { control, words } = self.ring;
        let start = self.head as usize % WORDS;
        let end = self.head + N as u64;
        let Some(places) = words.get(start..start + N).filter(|_| end <= self.limit) else { return false };
        let record = make();
        for (index, place) in places.iter().enumerate() {
            place.store(record[index], Relaxed);
        }
        self.head = end;
        control.head.store(end, Release);
        true
    }

    /// Publishes the records that are staged.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.ring.control.head.store(self.head, Release);
    }

    /// Takes back the last `length` words, if they are staged and `is_unwanted`, which is shown the first `N` of them.
    #[inline(always)]
    pub fn retract<const N: usize>(&mut self, length: usize, is_unwanted: impl FnOnce([u64; N]) -> bool) -> bool {
        let start = self.head.wrapping_sub(length as u64);
        let first = || std::array::from_fn(|index| self.ring.word(start + index as u64).load(Relaxed));
        self.head - self.ring.head() >= length as u64 && is_unwanted(first()) && {
            self.head = start;
            true
        }
    }

    /// Writes a record that is published along with the next one that is pushed. Returns false if it does not fit.
    #[inline(always)]
    #[must_use]
    pub fn stage<const N: usize>(&mut self, first: [u64; N], rest: &[u64]) -> bool {
        self.stage_from(first, rest.iter().copied())
    }

    /// [`Self::stage`], for a record whose last words are still to be gathered.
    #[inline(always)]
    #[must_use]
    pub fn stage_from<const N: usize>(&mut self, first: [u64; N], rest: impl ExactSizeIterator<Item = u64>) -> bool {
        if !self.has_room(N + rest.len()) {
            return false;
        }
        let ring = self.ring;
        let mut head = self.head;
        for &word in &first {
            ring.word(head).store(word, Relaxed);
            head += 1;
        }
        for word in rest {
            ring.word(head).store(word, Relaxed);
            head += 1;
        }
        self.head = head;
        true
    }
}
