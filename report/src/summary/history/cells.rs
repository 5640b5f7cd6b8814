//! A history as rows for a reader that makes its own selections.

use super::{History, Key, LANE_SHIFT, Tick};
use crate::stacks::Stack;
use crate::summary::SPACES;

/// What happened in one period to the blocks that one thread had allocated from one stack in one period.
#[derive(Clone, Copy, Default)]
pub struct Cell {
    /// By its index in [`SPACES`].
    pub space: usize,
    pub stack: Stack,
    pub process: u32,
    /// `None` for threads that are not told apart.
    pub tid: Option<u32>,
    pub born: u8,
    pub period: u8,
    /// Blocks and bytes that were allocated, bytes that went, bytes that an ended process left, and short-lived blocks.
    pub amounts: [u64; 5],
}

impl History {
    /// The start, and the end of each period, since the trace began.
    pub fn moments_ns(&self) -> Vec<u64> {
        (0..=self.periods.len()).map(|index| self.start_ns(index).saturating_add(self.offset_ns)).collect()
    }

    /// For each period, the one between other `moments_ns` that it counts in. A narrowed summary chooses the same.
    fn periods_among(&self, moments_ns: &[u64]) -> Vec<u8> {
        let inner = moments_ns.get(1..moments_ns.len().saturating_sub(1)).unwrap_or_default();
        let starts =
            Vec::from_iter(inner.iter().map(|time_ns| self.boundary_near(time_ns.saturating_sub(self.offset_ns))));
        (0..self.periods.len()).map(|period| starts.partition_point(|&start| start <= period) as u8).collect()
    }

    fn space_of(&self, key: Key) -> Option<usize> {
        let pool = self.pools.get(usize::from(key.pool)).filter(|pool| pool.within.is_none())?;
        SPACES.iter().position(|&name| name == pool.space)
    }

    /// The threads of a process that it tells apart.
    pub fn threads_of(&self, process: usize) -> &[u32] {
        self.lanes.iter().flat_map(|lanes| lanes.get(process)).next().map_or(&[], Vec::as_slice)
    }

    /// Its cells, in the periods between some moments.
    pub fn cells(&self, moments_ns: &[u64]) -> Vec<Cell> {
        let numbers = self.periods_among(moments_ns);
        let tick_mask = if self.lanes.is_some() { (1 << LANE_SHIFT) - 1 } else { Tick::MAX };
        let mut cells = Vec::new();
        for (period, &number) in self.periods.iter().zip(&numbers) {
            cells.extend(period.flows.iter().filter_map(|&(key, flow)| {
                let after = self.periods.partition_point(|period| period.first_tick <= key.born & tick_mask);
                Some(Cell {
                    space: self.space_of(key)?,
                    stack: key.stack,
                    process: key.process,
                    tid: self.threads_of(key.process as usize).get(usize::from(key.born >> LANE_SHIFT)).copied(),
                    born: numbers[after.saturating_sub(1)],
                    period: number,
                    amounts: [flow.allocations, flow.bytes, flow.gone_bytes, flow.left_bytes, flow.short_lived],
                })
            }));
        }
        cells
    }

    /// What each stack held at its process's own peak: the space, the process, the stack and the bytes.
    pub fn peaks(&self) -> impl Iterator<Item = (usize, u32, Stack, u64)> {
        self.peaks.iter().filter_map(|&(key, bytes)| Some((self.space_of(key)?, key.process, key.stack, bytes)))
    }

    /// The RSS of each running process at each of some moments: the moment's index, the process and the bytes.
    pub fn resident_at(&self, moments_ns: &[u64]) -> Vec<(usize, u32, u64)> {
        let own = |(index, time_ns): (usize, &u64)| {
            let period = self.boundary_near(time_ns.checked_sub(self.offset_ns)?).checked_sub(1)?;
            Some(self.periods[period].resident.iter().map(move |&(process, bytes)| (index, process, bytes)))
        };
        moments_ns.iter().enumerate().filter_map(own).flatten().filter(|&(.., bytes)| bytes > 0).collect()
    }
}
