//! Adds up one kind of memory by call stack, over all processes.
//!
//! What each stack held at the peak is not copied at every new peak. A stack saves it at its own first
//! change after one.

use serde::{Deserialize, Serialize};

use crate::stacks::Stack;

/// The sums for a call stack, a process or a trace. They saturate, whatever sizes a trace claims.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub allocations: u64,
    pub bytes_allocated: u64,
    /// For a stack, its part of the whole peak.
    pub peak_bytes: u64,
    pub leaked_bytes: u64,
    pub leaked_blocks: u64,
    /// Blocks that were freed before their thread allocated another.
    pub short_lived: u64,
}

/// One block, or the several that a sampled one stands for.
#[derive(Clone, Copy)]
pub struct Amount {
    pub blocks: u64,
    pub bytes: u64,
}

impl Amount {
    #[inline(always)]
    pub fn one(bytes: u64) -> Self {
        Self { blocks: 1, bytes }
    }
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        let Self { allocations, bytes_allocated, peak_bytes, leaked_bytes, leaked_blocks, short_lived } = self;
        let own = [allocations, bytes_allocated, peak_bytes, leaked_bytes, leaked_blocks, short_lived];
        let theirs = [
            other.allocations,
            other.bytes_allocated,
            other.peak_bytes,
            other.leaked_bytes,
            other.leaked_blocks,
            other.short_lived,
        ];
        own.into_iter().zip(theirs).for_each(|(sum, part)| *sum = sum.saturating_add(part));
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Row {
    totals: Totals,
    held: u64,
}

impl Row {
    #[inline(always)]
    fn gain(&mut self, amount: Amount) {
        self.totals.allocations = self.totals.allocations.wrapping_add(amount.blocks);
        self.totals.bytes_allocated = self.totals.bytes_allocated.saturating_add(amount.bytes);
        self.held = self.held.saturating_add(amount.bytes);
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    peak_bytes: u64,
    held: u64,
    processes: Vec<Row>,
    /// Each with the whole peak that its `peak_bytes` is a part of.
    stacks: Vec<(Row, u64)>,
    pub peak_time_ns: u64,
    /// The most that has been held since [`Ledger::take_high`].
    high: u64,
}

#[inline(always)]
pub fn grown<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    #[cold]
    fn grow<T: Default>(list: &mut Vec<T>, index: usize) {
        list.resize_with(index + 1, T::default);
    }
    if list.len() <= index {
        grow(list, index);
    }
    &mut list[index]
}

impl Ledger {
    #[inline(always)]
    fn rows_to_change(&mut self, process: usize, stack: Stack) -> [&mut Row; 2] {
        let (row, part_of) = grown(&mut self.stacks, stack.0 as usize);
        if *part_of != self.peak_bytes {
            (row.totals.peak_bytes, *part_of) = (row.held, self.peak_bytes);
        }
        [row, grown(&mut self.processes, process)]
    }

    #[inline(always)]
    pub fn gain(&mut self, process: usize, stack: Stack, amount: Amount, time_ns: u64) {
        let [own, process] = self.rows_to_change(process, stack);
        own.gain(amount);
        process.gain(amount);
        process.totals.peak_bytes = process.totals.peak_bytes.max(process.held);
        self.held = self.held.saturating_add(amount.bytes);
        if self.held > self.high {
            self.high = self.held;
            if self.held > self.peak_bytes {
                (self.peak_bytes, self.peak_time_ns) = (self.held, time_ns);
            }
        }
    }

    /// `short_lived` is how many of the blocks were that.
    #[inline(always)]
    pub fn release(&mut self, process: usize, stack: Stack, bytes: u64, short_lived: u64) {
        for row in self.rows_to_change(process, stack) {
            (row.held, row.totals.short_lived) =
                (row.held.saturating_sub(bytes), row.totals.short_lived.wrapping_add(short_lived));
        }
        self.held = self.held.saturating_sub(bytes);
    }

    /// Releases what is still held when its image ends. That is a leak, unless the process goes on.
    pub fn close(&mut self, process: usize, stack: Stack, amount: Amount, leaks: bool) {
        self.release(process, stack, amount.bytes, 0);
        let leak = Totals { leaked_blocks: amount.blocks, leaked_bytes: amount.bytes, ..Totals::default() };
        self.rows_to_change(process, stack).into_iter().filter(|_| leaks).for_each(|row| row.totals.add(&leak));
    }

    /// The most that has been held since the last call, and what is held now.
    pub fn take_high(&mut self) -> [u64; 2] {
        [std::mem::replace(&mut self.high, self.held), self.held]
    }

    /// The peak is the most that all processes held at one time.
    pub fn whole(&self) -> Totals {
        let mut sum = Totals::default();
        self.processes.iter().for_each(|row| sum.add(&row.totals));
        Totals { peak_bytes: self.peak_bytes, ..sum }
    }

    pub fn process(&self, process: usize) -> Totals {
        self.processes.get(process).map(|row| row.totals).unwrap_or_default()
    }

    /// What a process holds now.
    pub fn held_by(&self, process: usize) -> u64 {
        self.processes.get(process).map_or(0, |row| row.held)
    }

    pub fn stacks(&self) -> impl Iterator<Item = (Stack, Totals)> {
        let used = (0..).zip(&self.stacks).filter(|(_, (row, _))| row.totals.allocations > 0);
        used.map(|(index, &(row, part_of))| {
            let peak_bytes = if part_of == self.peak_bytes { row.totals.peak_bytes } else { row.held };
            (Stack(index), Totals { peak_bytes, ..row.totals })
        })
    }

    /// Adds a finished ledger, whose processes come after `processes` others. Their peaks are taken to coincide.
    pub fn absorb(&mut self, other: &Self, processes: usize, renumbered: impl Fn(Stack) -> Stack) {
        let rows =
            Vec::from_iter(self.stacks().chain(other.stacks().map(|(stack, totals)| (renumbered(stack), totals))));
        self.processes.resize(processes, Row::default());
        self.processes.extend(&other.processes);
        (self.peak_bytes, self.stacks) = (self.peak_bytes.saturating_add(other.peak_bytes), Vec::new());
        self.peak_time_ns = self.peak_time_ns.max(other.peak_time_ns);
        for (stack, totals) in rows {
            let (row, part_of) = grown(&mut self.stacks, stack.0 as usize);
            row.totals.add(&totals);
            *part_of = self.peak_bytes;
        }
    }
}

/// All that one process holds, of every kind that a budget covers.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Account {
    pub ledger: Ledger,
    /// The ledger numbers them by their place here, so that its size is not that of a whole job's.
    stacks: indexmap::IndexSet<Stack, foldhash::fast::RandomState>,
}

impl Account {
    /// Its own number for a stack.
    pub fn number(&mut self, stack: Stack) -> Stack {
        Stack(self.stacks.insert_full(stack).0 as u32)
    }

    pub fn whole(&self) -> Totals {
        self.ledger.whole()
    }

    pub fn stacks(&self) -> impl Iterator<Item = (Stack, Totals)> {
        self.ledger.stacks().filter_map(|(own, totals)| Some((*self.stacks.get_index(own.0 as usize)?, totals)))
    }

    pub fn renumber(&mut self, renumbered: impl Fn(Stack) -> Stack) {
        self.stacks = self.stacks.iter().copied().map(renumbered).collect();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_stacks_part_of_the_peak_is_what_a_snapshot_shows(
            steps in prop::collection::vec((0..5usize, 0..100u64, any::<bool>()), 0..200),
        ) {
            let (mut ledger, mut held, mut snapshot) = (Ledger::default(), [0u64; 5], [0u64; 5]);
            for (index, bytes, gains) in steps {
                if gains {
                    ledger.gain(0, Stack(index as u32), Amount::one(bytes), 0);
                    held[index] += bytes;
                } else {
                    ledger.release(0, Stack(index as u32), bytes.min(held[index]), 0);
                    held[index] -= bytes.min(held[index]);
                }
                if held.iter().sum::<u64>() > snapshot.iter().sum() {
                    snapshot = held;
                }
            }
            prop_assert_eq!(ledger.whole().peak_bytes, snapshot.iter().sum::<u64>());
            for (stack, totals) in ledger.stacks() {
                prop_assert_eq!(totals.peak_bytes, snapshot[stack.0 as usize]);
            }
        }
    }
}
