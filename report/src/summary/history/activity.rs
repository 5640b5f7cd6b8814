//! What each stack holds now, and how fast that changes.

use foldhash::HashMap;

use super::{Flow, History, Key};
use crate::stacks::Stack;

/// Growth is measured over about this time, or over the later half of a younger run.
const GROWTH_WINDOW_NS: u64 = 60_000_000_000;
/// The rate of allocation is measured over about this time.
const RATE_WINDOW_NS: u64 = 2_000_000_000;

/// Which blocks to count.
pub struct Selection<'a> {
    pub space: &'a str,
    /// By its index in the summary.
    pub process: Option<usize>,
    /// Only the blocks that were allocated after the mark. Without a mark, that is none.
    pub since_mark: bool,
    /// Whether what ended processes have left counts as held.
    pub with_left: bool,
}

/// The figures of one stack, or of several.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub bytes: u64,
    pub blocks: u64,
    pub growth_per_second: f64,
    pub allocations_per_second: f64,
    pub bytes_per_second: f64,
}

impl Activity {
    pub fn add(&mut self, other: &Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.blocks = self.blocks.saturating_add(other.blocks);
        self.growth_per_second += other.growth_per_second;
        self.allocations_per_second += other.allocations_per_second;
        self.bytes_per_second += other.bytes_per_second;
    }
}

impl History {
    fn selector(&self, selection: &Selection<'_>) -> Option<impl Fn(&Key) -> bool> {
        let pool = self.pool_of(selection.space)?;
        let first_tick = if selection.since_mark { self.mark? } else { 0 };
        let process = selection.process;
        Some(move |key: &Key| {
            key.pool == pool && key.born >= first_tick && process.is_none_or(|process| process == key.process as usize)
        })
    }

    /// The first of the last periods that together last at least `length_ns`, and one over the seconds that they last.
    /// They do not reach back beyond `earliest_ns`.
    fn window(&self, length_ns: u64, earliest_ns: u64) -> (usize, f64) {
        let start_ns = self.end_ns().saturating_sub(length_ns.min(self.end_ns() / 2)).max(earliest_ns);
        let first = self.periods.partition_point(|period| period.end_ns <= start_ns);
        let elapsed_ns = self.end_ns().saturating_sub(self.start_ns(first));
        (first, if elapsed_ns == 0 { 0.0 } else { 1e9 / elapsed_ns as f64 })
    }

    /// Adds the figures of each stack that has selected blocks to `rows`.
    pub fn add_activity(&self, selection: &Selection<'_>, rows: &mut HashMap<Stack, Activity>) {
        let Some(is_selected) = self.selector(selection) else { return };
        let earliest_ns = self.mark_ns().filter(|_| selection.since_mark).unwrap_or(0);
        let (first_for_growth, growth_scale) = self.window(GROWTH_WINDOW_NS, earliest_ns);
        let (first_for_rate, rate_scale) = self.window(RATE_WINDOW_NS, earliest_ns);
        let mut sums = HashMap::<Stack, (Flow, Activity)>::default();
        for (index, period) in self.periods.iter().enumerate() {
            for &(key, flow) in period.flows.iter().filter(|(key, _)| is_selected(key)) {
                let (sum, row) = sums.entry(key.stack).or_default();
                sum.add(flow);
                if index >= first_for_growth {
                    row.growth_per_second += flow.change(selection.with_left) as f64;
                }
                if index >= first_for_rate {
                    row.allocations_per_second += flow.allocations as f64 * rate_scale;
                    row.bytes_per_second += flow.bytes as f64 * rate_scale;
                }
            }
        }
        for (stack, (sum, row)) in sums {
            let (blocks, bytes) = sum.held(selection.with_left);
            let growth_per_second = row.growth_per_second * growth_scale;
            rows.entry(stack).or_default().add(&Activity { bytes, blocks, growth_per_second, ..row });
        }
    }

    /// When each period ends.
    pub fn times_ns(&self) -> impl Iterator<Item = u64> {
        self.periods.iter().map(|period| period.end_ns)
    }

    /// The selected bytes that each stack held at each of the [`Self::times_ns`].
    pub fn held_by_stack(&self, selection: &Selection<'_>) -> HashMap<Stack, Vec<u64>> {
        let Some(is_selected) = self.selector(selection) else { return HashMap::default() };
        let mut changes = HashMap::<Stack, Vec<i64>>::default();
        for (index, period) in self.periods.iter().enumerate() {
            for (key, flow) in period.flows.iter().filter(|(key, _)| is_selected(key)) {
                let change = &mut changes.entry(key.stack).or_insert_with(|| vec![0; self.periods.len()])[index];
                *change = change.wrapping_add(flow.change(selection.with_left));
            }
        }
        let add = |held: &mut i64, change: i64| {
            *held = held.wrapping_add(change);
            Some((*held).max(0) as u64)
        };
        changes.into_iter().map(|(stack, changes)| (stack, changes.into_iter().scan(0, add).collect())).collect()
    }

    /// At the end of each period in which a process ran, or any did: the time, the bytes held in a space, and the RSS.
    pub fn course(&self, space: &str, process: Option<usize>) -> Vec<[u64; 3]> {
        let selection = Selection { space, process, since_mark: false, with_left: false };
        let Some(is_selected) = self.selector(&selection) else { return Vec::new() };
        let mut sum = Flow::default();
        let mut points = Vec::new();
        for period in &self.periods {
            let before = sum;
            period.flows.iter().filter(|(key, _)| is_selected(key)).for_each(|&(_, flow)| sum.add(flow));
            let own = period.resident.iter().filter(|&&(number, _)| process.is_none_or(|own| own == number as usize));
            let resident = own.map(|&(_, bytes)| bytes).reduce(u64::saturating_add);
            if resident.is_some() || sum != before {
                points.push([period.end_ns, sum.held(false).1, resident.unwrap_or(0)]);
            }
        }
        points
    }
}
