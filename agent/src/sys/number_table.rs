//! A table from hashes to numbers that hooks read and write without a lock. A search is one cache miss, however large it has grown.
//!
//! It never gives a wrong number, but it can miss one: while it grows, or if two threads write to one slot at once.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::mm;

use super::lock::Held;
use super::{memory, sandbox};

const FIRST_BITS: usize = 10;
/// The low bits of a page's address, which hold the logarithm of the count of slots.
const BITS_MASK: usize = 63;

/// It is empty while its number is 0.
struct Slot {
    /// The exclusive or of the hash and the number. So halves of two entries stand for no hash that will be asked for.
    key: AtomicU64,
    number: AtomicU64,
}

impl Slot {
    /// Its hash and its number.
    #[inline(always)]
    fn load(&self) -> (u64, u64) {
        let number = self.number.load(Acquire);
        (self.key.load(Relaxed) ^ number, number)
    }
}

pub struct NumberTable {
    /// The address of the slots, and the logarithm of their count. 0 before the first entry.
    slots: AtomicUsize,
    used: AtomicUsize,
}

/// The slot that has a hash, or the empty one where it belongs, with its number.
#[inline(always)]
fn find(slots: &[Slot], hash: u64) -> Option<(&Slot, u64)> {
    let mut probes = (0..slots.len()).map(|step| &slots[(hash as usize).wrapping_add(step) & (slots.len() - 1)]);
    probes.find_map(|slot| {
        let (found, number) = slot.load();
        (number == 0 || found == hash).then_some((slot, number))
    })
}

/// Returns whether the entry is a new one.
#[inline(always)]
fn put(slots: &[Slot], hash: u64, number: u64) -> bool {
    find(slots, hash).is_some_and(|(slot, old)| {
        slot.key.store(hash ^ number, Relaxed);
        slot.number.store(number, Release);
        old == 0
    })
}

/// # Safety
///
/// `word` must be 0, or lead to slots that this module has mapped.
#[inline(always)]
unsafe fn slots_at(word: usize) -> &'static [Slot] {
    if word == 0 {
        return &[];
    }
    // SAFETY: there are that many slots there, zeros are valid ones, and they are never unmapped.
    unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(word & !BITS_MASK), 1 << (word & BITS_MASK)) }
}

impl NumberTable {
    pub const fn new() -> Self {
        Self { slots: AtomicUsize::new(0), used: AtomicUsize::new(0) }
    }

    #[inline(always)]
    fn slots(&self) -> &'static [Slot] {
        // SAFETY: only `make_room` stores the word.
        unsafe { slots_at(self.slots.load(Acquire)) }
    }

    #[inline(always)]
    pub fn get(&self, hash: u64) -> Option<u64> {
        find(self.slots(), hash).map(|(_, number)| number).filter(|&number| number != 0)
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.used.load(Relaxed) >= self.slots().len() / 4 * 3
    }

    /// Grows if it is full, unless memory has run out.
    #[cold]
    pub fn make_room(&self, _: Held<'_>) {
        let old = self.slots();
        let bits = old.len().checked_ilog2().map_or(FIRST_BITS, |bits| bits as usize + 1);
        let Some(Ok(start)) = self.is_full().then(|| memory::map_bytes(size_of::<Slot>() << bits)) else { return };
        let word = start.as_ptr().expose_provenance() | bits;
        // SAFETY: the slots have just been mapped.
        let new = unsafe { slots_at(word) };
        let entries = old.iter().map(Slot::load).filter(|&(_, number)| number != 0);
        entries.for_each(|(hash, number)| _ = put(new, hash, number));
        self.slots.store(word, Release);
        let pages = old.as_ptr().cast_mut().cast();
        // SAFETY: the old slots stay mapped, and whoever still uses them finds empty ones.
        let _ = sandbox::unless_confined(|| unsafe { mm::madvise(pages, size_of_val(old), mm::Advice::LinuxDontNeed) });
    }

    /// Gives a hash a number other than 0, unless it is new and the table is full.
    #[inline(always)]
    pub fn set(&self, hash: u64, number: u64) {
        if (!self.is_full() || self.get(hash).is_some()) && put(self.slots(), hash, number) {
            self.used.fetch_add(1, Relaxed);
        }
    }

    /// Those that have a number.
    pub fn hashes(&self) -> impl Iterator<Item = u64> {
        self.slots().iter().map(Slot::load).filter(|&(_, number)| number != 0).map(|(hash, _)| hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::word_map::mix;

    fn hash(number: u64) -> u64 {
        mix(number, 1)
    }

    #[test]
    fn a_reader_gets_the_right_number_or_none_while_it_grows() {
        static TABLE: NumberTable = NumberTable::new();
        let numbers = 1..=200_000;
        let insert = |one: u64| {
            TABLE.make_room(Held::assumed());
            TABLE.set(hash(one), one);
        };
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| numbers.clone().for_each(insert));
            while !writer.is_finished() {
                assert!(numbers.clone().all(|one| TABLE.get(hash(one)).is_none_or(|found| found == one)));
            }
        });
        assert!(numbers.clone().all(|one| TABLE.get(hash(one)) == Some(one)));
        assert_eq!(TABLE.get(hash(0)), None);
    }

    #[test]
    fn halves_of_two_entries_give_neither_number() {
        let table = NumberTable::new();
        table.make_room(Held::assumed());
        let [one, other] = [hash(1), hash(1) ^ 1 << 40];
        table.set(one, 1);
        let (slot, _) = find(table.slots(), one).unwrap();
        slot.key.store(other ^ 2, Relaxed);
        assert_eq!([one, other].map(|hash| table.get(hash)), [None; 2]);
        slot.number.store(2, Relaxed);
        assert_eq!([one, other].map(|hash| table.get(hash)), [None, Some(2)]);
    }
}
