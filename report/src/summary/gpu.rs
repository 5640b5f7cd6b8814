//! Adds up GPU memory: all of it, and that in each place.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use trace::gpu::{IMPORTED, Memory, Space};
use trace::record::CallId;

use super::Ledger;
use super::history::Tick;
use crate::stacks::Stack;

/// How many holders are kept for a failure.
const MAX_HOLDERS: usize = 5;

/// A space, and its device. Pinned memory is the host's, whichever device it was for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    /// Whether the memory is another process's. It then counts in no total.
    #[serde(default)]
    pub is_imported: bool,
    pub space: Space,
    pub device: Option<u32>,
}

impl Place {
    pub fn of(memory: &Memory) -> Self {
        let &Memory { is_imported, space, device, .. } = memory;
        Self { is_imported, space, device: device.filter(|_| space != Space::Pinned) }
    }

    pub fn space_name(self) -> &'static str {
        if self.is_imported { IMPORTED } else { self.space.name() }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(self.space_name())?;
        self.device.map_or(Ok(()), |device| write!(out, " {device}"))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Failure {
    pub call: String,
    pub error: u32,
    pub size: u64,
    pub place: Place,
    pub stack: Stack,
    pub time_ns: u64,
    /// What the process held in that place then, and the stacks that held the most.
    pub held_bytes: u64,
    pub holders: Vec<(Stack, u64)>,
}

#[derive(Clone, Copy)]
pub struct Block {
    pub place: Place,
    pub stack: Stack,
    pub size: u64,
    pub call: CallId,
    pub born: Tick,
}

/// An image's blocks, by serial number.
pub type Blocks = HashMap<u64, Block>;

/// The sum of blocks, each a stack and a size, and the stacks that have the most.
pub fn largest_holders(blocks: impl Iterator<Item = (Stack, u64)>) -> (u64, Vec<(Stack, u64)>) {
    let mut held = HashMap::<Stack, u64>::default();
    for (stack, size) in blocks {
        held.entry(stack).and_modify(|sum| *sum = sum.saturating_add(size)).or_insert(size);
    }
    let held_bytes = held.values().copied().fold(0, u64::saturating_add);
    let mut holders = Vec::from_iter(held);
    holders.sort_by_key(|&(stack, bytes)| (Reverse(bytes), stack));
    holders.truncate(MAX_HOLDERS);
    (held_bytes, holders)
}

impl Failure {
    pub fn new(blocks: &Blocks, call: &str, memory: &Memory, stack: Stack, time_ns: u64) -> Self {
        let place = Place::of(memory);
        let there = blocks.values().filter(|block| block.place == place);
        let (held_bytes, holders) = largest_holders(there.map(|block| (block.stack, block.size)));
        Self {
            call: call.into(),
            error: memory.serial as u32,
            size: memory.size,
            place,
            stack,
            time_ns,
            held_bytes,
            holders,
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Gpu {
    pub all: Ledger,
    pub places: BTreeMap<Place, Ledger>,
}

impl Gpu {
    /// The ledgers that count a block in this place.
    pub fn ledgers(&mut self, place: Place) -> impl Iterator<Item = &mut Ledger> {
        (!place.is_imported).then_some(&mut self.all).into_iter().chain([self.places.entry(place).or_default()])
    }
}
