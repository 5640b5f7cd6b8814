//! A table from hashes to numbers that hooks read without a lock. A search is one cache miss, however large it has grown.
//!
//! While it grows, a reader may miss an entry that is there. Under the lock, none is missed.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::mm;

use super::lock::{Guarded, Held};
use super::{memory, sandbox};

const FIRST_BITS: usize = 10;
/// The low bits of a page's address, which hold the logarithm of the count of slots.
const BITS_MASK: usize = 63;

/// It is empty while its number is 0.
struct Slot {
    hash: AtomicU64,
    number: AtomicU64,
}

pub struct NumberTable {
    /// The address of the slots, and the logarithm of their count. 0 before the first entry.
    slots: AtomicUsize,
    used: Guarded<usize>,
}

/// The slot that has a hash, or the empty one where it belongs.
#[inline(always)]
fn find(slots: &[Slot], hash: u64) -> Option<&Slot> {
    let mut probes = (0..slots.len()).map(|step| &slots[(hash as usize).wrapping_add(step) & (slots.len() - 1)]);
    probes.find(|slot| slot.number.load(Acquire) == 0 || slot.hash.load(Relaxed) == hash)
}

fn put(slots: &[Slot], hash: u64, number: u64) {
    if let Some(slot) = find(slots, hash) {
        slot.hash.store(hash, Relaxed);
        slot.number.store(number, Release);
    }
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
        Self { slots: AtomicUsize::new(0), used: Guarded::new(0) }
    }

    #[inline(always)]
    fn slots(&self) -> &'static [Slot] {
        // SAFETY: only `grow` stores the word.
        unsafe { slots_at(self.slots.load(Acquire)) }
    }

    #[inline(always)]
    pub fn get(&self, hash: u64) -> Option<u32> {
        let slot = find(self.slots(), hash)?;
        // The slot may have been empty, and another hash's since.
        Some(slot.number.load(Acquire) as u32).filter(|&number| number != 0 && slot.hash.load(Relaxed) == hash)
    }

    #[cold]
    fn grow(&self, _: Held<'_>) -> Option<()> {
        let old = self.slots();
        let bits = old.len().checked_ilog2().map_or(FIRST_BITS, |bits| bits as usize + 1);
        let word = memory::map_bytes(size_of::<Slot>() << bits).ok()?.as_ptr().expose_provenance() | bits;
        // SAFETY: the slots have just been mapped.
        let new = unsafe { slots_at(word) };
        let entries = old.iter().map(|slot| (slot.hash.load(Relaxed), slot.number.load(Relaxed)));
        entries.filter(|&(_, number)| number != 0).for_each(|(hash, number)| put(new, hash, number));
        self.slots.store(word, Release);
        let pages = old.as_ptr().cast_mut().cast();
        // SAFETY: the old slots stay mapped, and a reader that is still there finds empty ones.
        let _ = sandbox::unless_confined(|| unsafe { mm::madvise(pages, size_of_val(old), mm::Advice::LinuxDontNeed) });
        Some(())
    }

    /// Adds a hash that it lacks, with a number other than 0, unless memory has run out.
    pub fn insert(&'static self, held: Held<'_>, hash: u64, number: u32) {
        let mut used = self.used.borrow_mut(held);
        if *used < self.slots().len() / 4 * 3 || self.grow(held).is_some() {
            put(self.slots(), hash, number.into());
            *used += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::word_map::mix;

    #[test]
    fn a_reader_gets_the_right_number_or_none_while_it_grows() {
        static TABLE: NumberTable = NumberTable::new();
        let hash = |number: u32| mix(number.into(), 1);
        let numbers = 1..=200_000;
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| numbers.clone().for_each(|one| TABLE.insert(Held::assumed(), hash(one), one)));
            while !writer.is_finished() {
                assert!(numbers.clone().all(|one| TABLE.get(hash(one)).is_none_or(|found| found == one)));
            }
        });
        assert!(numbers.clone().all(|one| TABLE.get(hash(one)) == Some(one)));
        assert_eq!(TABLE.get(hash(0)), None);
    }
}
