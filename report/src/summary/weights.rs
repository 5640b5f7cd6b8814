//! Scales a sampled block up to the blocks that it stands for, by dividing by its chance of being sampled.

use super::blocks::{Block, Blocks};
use super::ledger::Amount;

/// The scaling for one image's sampling interval.
#[derive(Clone, Copy, Default)]
pub struct Weights {
    /// 0 if every block is recorded.
    interval_bytes: u64,
    /// What rounding has added to the counts so far, to be taken from the next.
    excess: f64,
}

impl Weights {
    pub fn new(interval_bytes: u64) -> Self {
        Self { interval_bytes, excess: 0.0 }
    }

    #[inline(always)]
    pub fn is_exact(self) -> bool {
        self.interval_bytes == 0
    }

    fn factor(self, size: u64) -> f64 {
        -1.0 / (-(size.max(1) as f64) / self.interval_bytes as f64).exp_m1()
    }

    #[inline(always)]
    pub fn bytes(self, size: u64) -> u64 {
        if self.interval_bytes == 0 { size } else { (size as f64 * self.factor(size)).round() as u64 }
    }

    /// Shows `visit` each block with what it stands for. Rounding carries over from one to the next, so they go by address:
    /// a trace then always gives the same report.
    pub fn weigh_all(mut self, blocks: &Blocks, mut visit: impl FnMut(Block, Amount)) {
        if self.is_exact() {
            return blocks.all().for_each(|(_, block)| visit(block, Amount::one(block.size)));
        }
        let mut sampled = Vec::from_iter(blocks.all());
        sampled.sort_unstable_by_key(|&(address, _)| address);
        sampled.into_iter().for_each(|(_, block)| visit(block, self.amount(block.size)));
    }

    #[inline(always)]
    pub fn amount(&mut self, size: u64) -> Amount {
        if self.interval_bytes == 0 {
            return Amount::one(size);
        }
        let exact = self.factor(size) - self.excess;
        let blocks = exact.round().max(1.0);
        self.excess = blocks - exact;
        Amount { blocks: blocks as u64, bytes: self.bytes(size) }
    }
}
