//! Remembers, for each stack that a thread has walked, the words that the walk read.
//!
//! The call site and stack pointer lead to a first entry. If one of its words differs, that word's
//! place and new value lead to the next entry, which is checked from there on. So the entries form a
//! tree, and each word of the stack is compared about once. The entry that a search last ended at is
//! tried before the tree. A hit is exact: no hash is trusted.
//!
//! An entry for the thread's own stack has only words of that stack, which can be read without asking. Entries for other
//! stacks have keys of their own, and are checked through a reader that asks the kernel about each page.

use hook::Registers;
use trace::record::{Owner, StackId};

use super::Stack;
use super::trail::Check;
use crate::record::python::Memo;
use crate::sys::arch::strip_signature;

/// Only a thread that has many stacks touches much of it.
const ARENA_WORDS: usize = 1 << 17;
/// Entries start at multiples of this many words, so that a header is one cache line and 16 bits can say where.
const UNIT_WORDS: usize = 8;
const SLOT_BITS: u32 = 12;
const SLOTS: usize = 1 << SLOT_BITS;
/// An entry is two words of key, its result and length, where the last search from it ended, a [`Memo`], and then its
/// checks. A check is a value in the upper 48 bits, and in the lower 16 its distance from the stack's base in words.
const HEADER_WORDS: usize = 8;
const MAX_ENTRY_WORDS: usize = 1 << 10;

/// What leads to an entry: a call site and the stack's base, or the value that a check has found and where that check is.
#[derive(Clone, Copy)]
pub struct Key([u64; 2]);

impl Key {
    #[inline(always)]
    fn first(registers: Registers, is_own_stack: bool) -> Self {
        Self([registers.return_address as u64, (registers.frame_pointer_slot as u64) << 2 | u64::from(!is_own_stack)])
    }

    #[inline(always)]
    fn after(failed_check: usize, value: u64) -> Self {
        Self([value, (failed_check as u64) << 2 | 2])
    }

    #[inline(always)]
    fn slot(self) -> usize {
        ((self.0[0] ^ self.0[1].rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize
    }
}

/// A stack that was found, and where its entry is.
#[derive(Clone, Copy)]
pub struct Hit {
    pub stack: Stack,
    at: usize,
}

/// The stacks that one recorder has captured. All zeros is an empty cache.
#[repr(C, align(64))]
pub struct StackCache {
    arena: [u64; ARENA_WORDS],
    /// The store's generation that the entries were made in; that is never 0.
    generation: u64,
    used: usize,
    entries: usize,
    /// Where entries start, in units, by open addressing. 0 is an empty slot.
    slots: [u16; SLOTS],
}

impl StackCache {
    pub fn invalidate(&mut self) {
        self.generation = 0;
    }

    #[inline(always)]
    fn find(&self, key: Key) -> Option<usize> {
        let mut slot = key.slot();
        loop {
            let at = usize::from(self.slots[slot % SLOTS]) * UNIT_WORDS;
            if at == 0 {
                return None;
            }
            if self.arena[at % ARENA_WORDS] == key.0[0] && self.arena[(at + 1) % ARENA_WORDS] == key.0[1] {
                return Some(at);
            }
            slot += 1;
        }
    }

    /// The stack that `registers` lead to, or where to keep it once it has been walked.
    ///
    /// `read` returns the word at an address, or `None` if that cannot be read. With `is_own_stack` it is asked only for
    /// words of the thread's own stack.
    #[inline(always)]
    pub fn look_up(
        &mut self,
        registers: Registers,
        generation: u64,
        is_own_stack: bool,
        mut read: impl FnMut(usize) -> Option<usize>,
    ) -> Result<Hit, Key> {
        let mut key = Key::first(registers, is_own_stack);
        let base = registers.frame_pointer_slot;
        if self.generation != generation {
            self.clear(generation);
        }
        let root = self.find(key).ok_or(key)?;
        let mut at = self.arena[(root + 3) % ARENA_WORDS] as usize;
        let mut mismatch = self.compare(at, 0, base, &mut read);
        if mismatch.is_some() && at != root {
            at = root;
            mismatch = self.compare(root, 0, base, &mut read);
        }
        while let Some((index, value)) = mismatch {
            if value >> 48 != 0 {
                // No check can hold this value, so the walk will not be kept.
                return Err(key);
            }
            key = Key::after(at + HEADER_WORDS + index, value);
            at = self.find(key).ok_or(key)?;
            mismatch = self.compare(at, index + 1, base, &mut read);
        }
        self.arena[(root + 3) % ARENA_WORDS] = at as u64;
        let result = self.arena[(at + 2) % ARENA_WORDS];
        Ok(Hit { stack: Stack { id: StackId(result as u32), caller: Owner::from_bits(result >> 32) }, at })
    }

    /// What is kept with the latest hit.
    #[inline(always)]
    pub fn memo(&mut self, hit: Hit) -> &mut Memo {
        const { assert!(size_of::<Memo>() == 8 * (HEADER_WORDS - 4)) };
        // SAFETY: a memo is that many words with no padding, and any values are valid for them.
        unsafe { &mut *self.arena[hit.at + 4..hit.at + HEADER_WORDS].as_mut_ptr().cast() }
    }

    /// The first of an entry's checks that fails, from number `first` on, and the value that is there.
    #[inline(always)]
    fn compare(
        &self,
        at: usize,
        first: usize,
        base: usize,
        read: &mut impl FnMut(usize) -> Option<usize>,
    ) -> Option<(usize, u64)> {
        let count = (self.arena[(at + 2) % ARENA_WORDS] >> 48) as usize;
        let checks = self.arena.get(at + HEADER_WORDS + first..at + HEADER_WORDS + count)?;
        // Four at a time, the loop itself costs next to nothing.
        let (blocks, rest) = checks.as_chunks::<4>();
        for (index, block) in blocks.iter().enumerate() {
            if let Some(mismatch) = first_mismatch(block, first + 4 * index, base, read) {
                return Some(mismatch);
            }
        }
        first_mismatch(rest, first + 4 * blocks.len(), base, read)
    }

    #[cold]
    fn clear(&mut self, generation: u64) {
        // Not `fill`: that calls libc, which uses registers that a hook's entry does not save.
        // SAFETY: each pointer is from a reference.
        self.slots
            .as_chunks_mut::<8>()
            .0
            .iter_mut()
            .for_each(|slots| unsafe { std::ptr::write_volatile(slots, [0; 8]) });
        self.generation = generation;
        // An entry at 0 would look like an empty slot.
        self.used = UNIT_WORDS;
        self.entries = 0;
    }

    /// Keeps the walk that `look_up` has just asked for, unless an entry cannot express it.
    pub fn insert(
        &mut self,
        registers: Registers,
        is_own_stack: bool,
        mut key: Key,
        checks: &[Check],
        stack: Stack,
        memo: Memo,
    ) {
        if self.used + MAX_ENTRY_WORDS > ARENA_WORDS || self.entries >= SLOTS / 2 {
            self.clear(self.generation);
            key = Key::first(registers, is_own_stack);
        }
        let at = self.used;
        let base = registers.frame_pointer_slot;
        let Some((header, body)) = self.arena[at..][..MAX_ENTRY_WORDS].split_first_chunk_mut::<HEADER_WORDS>() else {
            return;
        };
        let mut excess = usize::from(checks.len() > body.len());
        for (word, &Check { address, value }) in body.iter_mut().zip(checks) {
            let distance = address.wrapping_sub(base) / 8;
            excess |= distance >> 16 | value >> 48;
            *word = (value << 16 | distance) as u64;
        }
        let result = u64::from(stack.id.0) | (stack.caller as u64) << 32 | (checks.len() as u64) << 48;
        *header = [key.0[0], key.0[1], result, at as u64, 0, 0, 0, 0];
        let start = key.slot();
        let free = (start..start + SLOTS).map(|slot| slot % SLOTS).find(|&slot| self.slots[slot] == 0);
        if let Some(slot) = free.filter(|_| excess == 0) {
            self.slots[slot] = (at / UNIT_WORDS) as u16;
            self.used += (HEADER_WORDS + checks.len()).next_multiple_of(UNIT_WORDS);
            self.entries += 1;
            *self.memo(Hit { stack, at }) = memo;
        }
    }
}

/// [`StackCache::compare`] for some of an entry's checks, which start with number `first`.
#[inline(always)]
fn first_mismatch(
    checks: &[u64],
    first: usize,
    base: usize,
    read: &mut impl FnMut(usize) -> Option<usize>,
) -> Option<(usize, u64)> {
    for (index, &check) in checks.iter().enumerate() {
        // A word that cannot be read gets a value that no check can hold.
        let value = read(base + size_of::<usize>() * (check as u16 as usize))
            .map_or(u64::MAX, |word| strip_signature(word) as u64);
        if value != check >> 16 {
            return Some((first + index, value));
        }
    }
    None
}
