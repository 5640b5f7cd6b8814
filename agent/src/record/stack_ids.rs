//! Gives each distinct stack a number, and defines it in the trace the first time.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use trace::record::Kind;

use super::ProcessRecorder;
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::number_table::NumberTable;
use crate::sys::word_map::mix;

/// The stacks that events refer to.
pub static MIXED_AND_NATIVE: Numbering = Numbering(Guarded::new(0));
/// The Python stacks that mixed ones refer to.
pub static PYTHON: Numbering = Numbering(Guarded::new(0));

/// Each stack's number, by a 64-bit hash of its record and the generation. Among a million stacks, the chance that any two
/// are taken for one is 3 in 100 million.
static NUMBERS: NumberTable = NumberTable::new();
static GENERATION: AtomicU64 = AtomicU64::new(1);

/// Changes whenever a stack's number may no longer be used: in a new image, or when its addresses may mean other code.
#[inline(always)]
pub fn generation() -> u64 {
    GENERATION.load(Acquire)
}

/// Has every stack defined anew when it next occurs.
pub fn forget_stacks() {
    GENERATION.fetch_add(1, Release);
}

/// The last number that was given out.
pub struct Numbering(Guarded<u32>);

impl Numbering {
    /// The number of the stack that a record with these operands defines, unless that record was lost.
    pub fn intern(&'static self, kind: Kind, operands: &[u64]) -> Option<u32> {
        let hash = operands.iter().fold(mix(generation(), kind as u64), |hash, &word| mix(hash, word));
        let known = || NUMBERS.get(hash);
        let define = |held: Held<'_>| {
            let mut last = self.0.borrow_mut(held);
            let number = last.checked_add(1)?;
            // The definition is in the ring before any other thread can learn the number.
            ProcessRecorder::get(held)?.push_list(kind, number, operands).then_some(())?;
            *last = number;
            NUMBERS.insert(held, hash, number);
            Some(number)
        };
        known().or_else(|| lock::with(|held| known().or_else(|| define(held)))?)
    }
}
