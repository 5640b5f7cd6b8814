//! Adds up one kind of memory by call stack, over all processes.
//!
//! Copying every stack's share at each new peak would be too slow. Instead a stack saves its share when it first changes
//! after a new peak; until then, its share is what it holds.

use serde::{Deserialize, Serialize};

use super::curve::Level;
use super::trend::{Span, Trend};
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
        self.allocations = self.allocations.saturating_add(other.allocations);
        self.bytes_allocated = self.bytes_allocated.saturating_add(other.bytes_allocated);
        self.peak_bytes = self.peak_bytes.saturating_add(other.peak_bytes);
        self.leaked_bytes = self.leaked_bytes.saturating_add(other.leaked_bytes);
        self.leaked_blocks = self.leaked_blocks.saturating_add(other.leaked_blocks);
        self.short_lived = self.short_lived.saturating_add(other.short_lived);
    }
}

/// By how many bytes what a stack holds has changed.
#[derive(Clone, Copy)]
pub enum Step {
    Rise(u64),
    Fall(u64),
}

/// The part of a stack's leak that one allocating function returned. A suppression may name that function, which is
/// not on the stack itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct CallLeak {
    pub call: String,
    pub bytes: u64,
    pub blocks: u64,
}

/// What a ledger knows about one stack.
#[derive(Clone, Copy)]
pub struct StackRow<'a> {
    pub stack: Stack,
    pub totals: Totals,
    pub leaks: &'a [CallLeak],
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Row {
    totals: Totals,
    held: u64,
    /// Of a stack: the least that it has held after a gain in the trend's current step, inverted. So 0 means no change.
    #[serde(skip)]
    inverted_floor: u64,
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
    /// By stack: its row, and the ledger's peak when the row's `peak_bytes` was saved.
    stacks: Vec<(Row, u64)>,
    /// By stack.
    leaks_by_call: Vec<Vec<CallLeak>>,
    pub peak_time_ns: u64,
    /// The most that has been held since [`Ledger::advance`].
    high: u64,
    #[serde(skip)]
    trend: Trend,
    /// The stacks that have changed in the trend's current step, with what they held before it.
    #[serde(skip)]
    changed: Vec<(Stack, u64)>,
}

/// The item at an index, after growing the list with defaults if it is too short.
#[inline(always)]
pub fn grow_to<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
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
    fn note_change(&mut self, stack: Stack) {
        let (row, part_of) = grow_to(&mut self.stacks, stack.index());
        if *part_of != self.peak_bytes {
            row.totals.peak_bytes = row.held;
            *part_of = self.peak_bytes;
        }
        if row.inverted_floor == 0 {
            row.inverted_floor = 1;
            self.changed.push((stack, row.held));
        }
    }

    #[inline(always)]
    fn rows_to_change(&mut self, process: usize, stack: Stack) -> [&mut Row; 2] {
        self.note_change(stack);
        [&mut self.stacks[stack.index()].0, grow_to(&mut self.processes, process)]
    }

    #[inline(always)]
    fn hold_more(&mut self, bytes: u64, time_ns: u64) {
        self.held = self.held.saturating_add(bytes);
        if self.held > self.high {
            self.high = self.held;
            if self.held > self.peak_bytes {
                self.peak_bytes = self.held;
                self.peak_time_ns = time_ns;
            }
        }
    }

    #[inline(always)]
    pub fn gain(&mut self, process: usize, stack: Stack, amount: Amount, time_ns: u64) {
        let [own, process] = self.rows_to_change(process, stack);
        own.gain(amount);
        own.inverted_floor = own.inverted_floor.max(!own.held);
        process.gain(amount);
        process.totals.peak_bytes = process.totals.peak_bytes.max(process.held);
        self.hold_more(amount.bytes, time_ns);
    }

    /// Shows `visit` how the stacks have changed since the last call, with the falls first. A ledger that is asked this
    /// keeps no trend.
    #[inline(always)]
    pub fn take_steps(&mut self, mut visit: impl FnMut(Stack, Step)) {
        for &(stack, before) in &self.changed {
            if let fall @ 1.. = before.saturating_sub(self.stacks[stack.index()].0.held) {
                visit(stack, Step::Fall(fall));
            }
        }
        for &(stack, before) in &self.changed {
            let (row, _) = &mut self.stacks[stack.index()];
            if std::mem::take(&mut row.inverted_floor) > 1 {
                visit(stack, Step::Rise(row.held.saturating_sub(before)));
            }
        }
        self.changed.clear();
    }

    /// Follows a step of another ledger's. That tells on the peak and the trend, and [counts](Self::add_counts) nothing.
    #[inline(always)]
    pub fn follow(&mut self, stack: Stack, step: Step, time_ns: u64) {
        self.note_change(stack);
        let (row, _) = &mut self.stacks[stack.index()];
        match step {
            Step::Rise(bytes) => {
                row.held = row.held.saturating_add(bytes);
                row.inverted_floor = row.inverted_floor.max(!row.held);
                self.hold_more(bytes, time_ns);
            }
            Step::Fall(bytes) => {
                row.held = row.held.saturating_sub(bytes);
                self.held = self.held.saturating_sub(bytes);
            }
        }
    }

    /// Counts freed bytes, and how many of their blocks were short-lived.
    #[inline(always)]
    pub fn release(&mut self, process: usize, stack: Stack, bytes: u64, short_lived: u64) {
        for row in self.rows_to_change(process, stack) {
            row.held = row.held.saturating_sub(bytes);
            row.totals.short_lived = row.totals.short_lived.wrapping_add(short_lived);
        }
        self.held = self.held.saturating_sub(bytes);
    }

    /// Releases what is still held when its image ends. If that is a leak, `leaked_from` names the allocating function.
    pub fn close(&mut self, process: usize, stack: Stack, amount: Amount, leaked_from: Option<&str>) {
        self.release(process, stack, amount.bytes, 0);
        if let Some(call) = leaked_from {
            let leak = Totals { leaked_blocks: amount.blocks, leaked_bytes: amount.bytes, ..Totals::default() };
            self.rows_to_change(process, stack).into_iter().for_each(|row| row.totals.add(&leak));
            self.add_leak(stack, call, amount);
        }
    }

    fn add_leak(&mut self, stack: Stack, call: &str, Amount { blocks, bytes }: Amount) {
        let leaks = grow_to(&mut self.leaks_by_call, stack.index());
        match leaks.iter_mut().find(|leak| leak.call == call) {
            Some(leak) => {
                leak.bytes = leak.bytes.saturating_add(bytes);
                leak.blocks = leak.blocks.saturating_add(blocks);
            }
            None => leaks.push(CallLeak { call: call.into(), bytes, blocks }),
        }
    }

    /// Brings the trend up to a time. Returns the most that has been held since the last call, and what is held now.
    #[cold]
    pub fn advance(&mut self, time_ns: u64) -> Level {
        let level = Level { high: std::mem::replace(&mut self.high, self.held), held: self.held };
        let end_step = |(stack, before): (Stack, u64)| {
            let (row, _) = &mut self.stacks[stack.index()];
            let span = Span { floor: row.held.min(!std::mem::take(&mut row.inverted_floor)), close: row.held };
            (span.floor != before || span.close != before).then_some((stack, span))
        };
        self.trend.advance(level, time_ns, || self.changed.drain(..).filter_map(end_step).collect());
        level
    }

    #[inline(always)]
    pub fn trend(&self) -> &Trend {
        &self.trend
    }

    /// The totals of all processes. Their peak is the most that all processes held at one time.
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

    /// One more than the highest index of a stack that it has counted.
    pub fn stacks_counted(&self) -> usize {
        self.stacks.len()
    }

    pub fn stacks(&self) -> impl Iterator<Item = (Stack, Totals)> {
        let used = (0..).zip(&self.stacks).filter(|(_, (row, _))| row.totals.allocations > 0);
        used.map(|(index, &(row, part_of))| {
            let peak_bytes = if part_of == self.peak_bytes { row.totals.peak_bytes } else { row.held };
            (Stack(index), Totals { peak_bytes, ..row.totals })
        })
    }

    /// As [`Ledger::stacks`], with each stack's leaks by allocating function.
    pub fn rows(&self) -> impl Iterator<Item = StackRow<'_>> {
        self.stacks().map(|(stack, totals)| self.row_with(stack, totals))
    }

    /// A row with these totals, whose leaks are from the same functions as that stack's here.
    pub fn row_with(&self, stack: Stack, totals: Totals) -> StackRow<'_> {
        StackRow { stack, totals, leaks: self.leaks_by_call.get(stack.index()).map_or(&[], Vec::as_slice) }
    }

    /// A finished ledger of these rows, each with its process. Its peak is the sum of theirs.
    pub fn of<'a>(rows: impl IntoIterator<Item = (usize, StackRow<'a>)>) -> Self {
        let mut ledger = Self::default();
        for (process, StackRow { stack, totals, leaks }) in rows {
            grow_to(&mut ledger.processes, process).totals.add(&totals);
            grow_to(&mut ledger.stacks, stack.index()).0.totals.add(&totals);
            *grow_to(&mut ledger.leaks_by_call, stack.index()) = leaks.to_vec();
            ledger.peak_bytes = ledger.peak_bytes.saturating_add(totals.peak_bytes);
        }
        ledger.stacks.iter_mut().for_each(|(_, part_of)| *part_of = ledger.peak_bytes);
        ledger
    }

    /// Gives each process the index at its old one in `numbers`. The peak of several with one index is the highest.
    pub fn renumber_processes(&mut self, numbers: &[usize]) {
        for (row, &number) in std::mem::take(&mut self.processes).into_iter().zip(numbers) {
            let sum = grow_to(&mut self.processes, number);
            let peak_bytes = sum.totals.peak_bytes.max(row.totals.peak_bytes);
            sum.totals.add(&row.totals);
            sum.totals.peak_bytes = peak_bytes;
            sum.held = sum.held.saturating_add(row.held);
        }
    }

    /// Adds all but the peak of a finished ledger, whose processes come after `processes` others. `renumbered` gives the
    /// number that each of its stacks has here.
    pub fn add_counts(&mut self, other: &Self, processes: usize, renumbered: &dyn Fn(Stack) -> Stack) {
        self.processes.resize(processes, Row::default());
        self.processes.extend(&other.processes);
        for StackRow { stack, totals, leaks } in other.rows() {
            let stack = renumbered(stack);
            grow_to(&mut self.stacks, stack.index()).0.totals.add(&Totals { peak_bytes: 0, ..totals });
            for CallLeak { call, bytes, blocks } in leaks {
                self.add_leak(stack, call, Amount { blocks: *blocks, bytes: *bytes });
            }
        }
    }

    /// [`Self::add_counts`], and the peak too. The two peaks are assumed to coincide.
    pub fn absorb(&mut self, other: &Self, processes: usize, renumbered: &dyn Fn(Stack) -> Stack) {
        let all = self.stacks().chain(other.stacks().map(|(stack, totals)| (renumbered(stack), totals)));
        let shares = Vec::from_iter(all.map(|(stack, totals)| (stack, totals.peak_bytes)));
        self.add_counts(other, processes, renumbered);
        self.peak_bytes = self.peak_bytes.saturating_add(other.peak_bytes);
        self.peak_time_ns = self.peak_time_ns.max(other.peak_time_ns);
        self.changed = Vec::new();
        for (row, part_of) in &mut self.stacks {
            *row = Row { totals: Totals { peak_bytes: 0, ..row.totals }, ..Row::default() };
            *part_of = self.peak_bytes;
        }
        for (stack, bytes) in shares {
            self.stacks[stack.index()].0.totals.add(&Totals { peak_bytes: bytes, ..Totals::default() });
        }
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
            let mut ledger = Ledger::default();
            let mut held = [0u64; 5];
            let mut snapshot = [0u64; 5];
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
                prop_assert_eq!(totals.peak_bytes, snapshot[stack.index()]);
            }
        }
    }
}
