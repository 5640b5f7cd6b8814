//! Adds up one kind of memory by call stack, over all processes.
//!
//! What each stack held at the peak is not copied at every new peak. A stack saves it at its own first
//! change after one.

use crate::stacks::Stack;

/// The sums for a call stack, a process or a trace. They saturate, whatever sizes a trace claims.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub allocations: u64,
    pub bytes_allocated: u64,
    /// For a stack, its part of the whole peak.
    pub peak_bytes: u64,
    pub leaked_bytes: u64,
    pub leaked_blocks: u64,
}

impl Totals {
    #[inline]
    fn count(&mut self, bytes: u64) {
        self.allocations += 1;
        self.bytes_allocated = self.bytes_allocated.saturating_add(bytes);
    }

    fn leak(&mut self, bytes: u64) {
        self.leaked_blocks += 1;
        self.leaked_bytes = self.leaked_bytes.saturating_add(bytes);
    }

    pub fn add(&mut self, other: &Self) {
        self.allocations += other.allocations;
        self.bytes_allocated = self.bytes_allocated.saturating_add(other.bytes_allocated);
        self.peak_bytes = self.peak_bytes.saturating_add(other.peak_bytes);
        self.leaked_bytes = self.leaked_bytes.saturating_add(other.leaked_bytes);
        self.leaked_blocks += other.leaked_blocks;
    }
}

#[derive(Clone, Copy, Default)]
struct Row {
    totals: Totals,
    held: u64,
}

impl Row {
    /// Says whether this is a new peak.
    #[inline]
    fn gain(&mut self, bytes: u64) -> bool {
        self.totals.count(bytes);
        self.held = self.held.saturating_add(bytes);
        let is_peak = self.held > self.totals.peak_bytes;
        self.totals.peak_bytes = self.totals.peak_bytes.max(self.held);
        is_peak
    }
}

pub struct Ledger {
    whole: Row,
    processes: Vec<Row>,
    /// Each with the whole peak that its `peak_bytes` is a part of.
    stacks: Vec<(Row, u64)>,
    pub peak_time_ns: u64,
}

impl Ledger {
    pub fn new(processes: usize) -> Self {
        Self { whole: Row::default(), processes: vec![Row::default(); processes], stacks: Vec::new(), peak_time_ns: 0 }
    }

    #[inline]
    fn stack_to_change(&mut self, stack: Stack) -> &mut Row {
        if self.stacks.len() <= stack.0 as usize {
            self.stacks.resize(stack.0 as usize + 1, Default::default());
        }
        let (row, part_of) = &mut self.stacks[stack.0 as usize];
        if *part_of != self.whole.totals.peak_bytes {
            (row.totals.peak_bytes, *part_of) = (row.held, self.whole.totals.peak_bytes);
        }
        row
    }

    #[inline(always)]
    pub fn gain(&mut self, process: usize, stack: Stack, bytes: u64, time_ns: u64) {
        let row = self.stack_to_change(stack);
        row.totals.count(bytes);
        row.held = row.held.saturating_add(bytes);
        self.processes[process].gain(bytes);
        if self.whole.gain(bytes) {
            self.peak_time_ns = time_ns;
        }
    }

    #[inline]
    pub fn release(&mut self, process: usize, stack: Stack, bytes: u64) {
        self.each_row(process, stack, |row| row.held = row.held.saturating_sub(bytes));
    }

    /// Counts a block as still held when its process ended.
    pub fn leak(&mut self, process: usize, stack: Stack, bytes: u64) {
        self.each_row(process, stack, |row| row.totals.leak(bytes));
    }

    #[inline]
    fn each_row(&mut self, process: usize, stack: Stack, change: impl Fn(&mut Row)) {
        change(self.stack_to_change(stack));
        change(&mut self.processes[process]);
        change(&mut self.whole);
    }

    /// The peak is the most that all processes held at one time.
    pub fn whole(&self) -> Totals {
        self.whole.totals
    }

    pub fn process(&self, process: usize) -> Totals {
        self.processes[process].totals
    }

    pub fn stacks(&self) -> impl Iterator<Item = (Stack, Totals)> {
        let used = (0..).zip(&self.stacks).filter(|(_, (row, _))| row.totals.allocations > 0);
        used.map(|(index, &(row, part_of))| {
            let peak_bytes = if part_of == self.whole.totals.peak_bytes { row.totals.peak_bytes } else { row.held };
            (Stack(index), Totals { peak_bytes, ..row.totals })
        })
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
            let (mut ledger, mut held, mut snapshot) = (Ledger::new(1), [0u64; 5], [0u64; 5]);
            for (index, bytes, gains) in steps {
                if gains {
                    ledger.gain(0, Stack(index as u32), bytes, 0);
                    held[index] += bytes;
                } else {
                    ledger.release(0, Stack(index as u32), bytes.min(held[index]));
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
