//! Follows the tensors on one device, and the segments that they lie in.
//!
//! A segment is a block that PyTorch has taken from the GPU's driver. A tensor that is in none, as on the CPU, is its own.

use std::collections::BTreeMap;

use trace::record::Kind;
use trace::tensor::Storage;

use crate::stacks::Stack;

#[derive(Clone, Copy)]
pub struct Block {
    pub address: u64,
    pub size: u64,
    pub stack: Stack,
}

impl Block {
    pub fn end(self) -> u64 {
        self.address.saturating_add(self.size)
    }
}

/// A row of the snapshot's trace.
pub struct Action {
    pub name: &'static str,
    pub block: Block,
    pub time_ns: u64,
}

struct Segment {
    block: Block,
    /// Whether it stands for one tensor, and ends with that.
    is_own: bool,
}

#[derive(Default)]
pub struct History {
    pub actions: Vec<Action>,
    /// Both by address.
    segments: BTreeMap<u64, Segment>,
    tensors: BTreeMap<u64, Block>,
}

impl History {
    fn log(&mut self, name: &'static str, block: Block, time_ns: u64) {
        self.actions.push(Action { name, block, time_ns });
    }

    /// `drivers_block` is the last block from the driver that starts at or before the tensor.
    pub fn add(&mut self, kind: Kind, storage: Storage, stack: Stack, drivers_block: Option<Block>, time_ns: u64) {
        let block = Block { address: storage.address, size: storage.size, stack };
        if kind == Kind::TensorFailed {
            return self.log("oom", block, time_ns);
        }
        if let Some(old) = self.tensors.remove(&block.address) {
            self.log("free_requested", old, time_ns);
            self.log("free_completed", old, time_ns);
            if self.segments.get(&old.address).is_some_and(|segment| segment.is_own) {
                self.free_segment(old.address, time_ns);
            }
        }
        if kind == Kind::TensorAlloc {
            let around = drivers_block.filter(|around| block.end() <= around.end());
            let segment = Segment { block: around.unwrap_or(block), is_own: around.is_none() };
            if !self.segments.contains_key(&segment.block.address) {
                self.log("segment_alloc", segment.block, time_ns);
                self.segments.insert(segment.block.address, segment);
            }
            self.log("alloc", block, time_ns);
            self.tensors.insert(block.address, block);
        }
    }

    pub fn free_segment(&mut self, address: u64, time_ns: u64) {
        if let Some(segment) = self.segments.remove(&address) {
            self.log("segment_free", segment.block, time_ns);
        }
    }

    /// Each segment that is left, cut into its tensors and the gaps between them. A tensor comes with `true`.
    pub fn segments(&self) -> impl Iterator<Item = (Block, Vec<(Block, bool)>)> {
        self.segments.values().map(|&Segment { block: segment, .. }| {
            let gap = |start: u64, end: u64| {
                (start < end).then(|| (Block { address: start, size: end - start, stack: Stack::default() }, false))
            };
            let mut parts = Vec::new();
            let mut done = segment.address;
            for (_, &tensor) in self.tensors.range(segment.address..segment.end()) {
                parts.extend(gap(done, tensor.address).into_iter().chain([(tensor, true)]));
                done = tensor.end();
            }
            parts.extend(gap(done, segment.end()));
            (segment, parts)
        })
    }
}
