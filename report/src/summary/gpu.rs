//! Adds up GPU memory: all of it, and that in each place.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use trace::gpu::{Memory, Space};

use super::{Calls, Ledger};
use crate::stacks::Stack;

/// How many of its last failures are kept for a process, and how many holders for each.
const MAX_FAILURES: usize = 3;
const MAX_HOLDERS: usize = 5;

/// A space, and its device. Pinned memory is the host's, whichever device it was for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub space: Space,
    pub device: Option<u32>,
}

impl Place {
    fn of(memory: &Memory) -> Self {
        Self { space: memory.space, device: memory.device.filter(|_| memory.space != Space::Pinned) }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(self.space.name())?;
        self.device.map_or(Ok(()), |device| write!(out, " {device}"))
    }
}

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

/// An image's blocks, by serial number.
#[derive(Default)]
pub struct Blocks(HashMap<u64, (Place, Stack, u64)>);

pub struct Gpu {
    pub all: Ledger,
    pub places: BTreeMap<Place, Ledger>,
    /// For each process.
    pub calls: Vec<Calls>,
    pub failures: Vec<VecDeque<Failure>>,
}

impl Gpu {
    pub fn new(processes: usize) -> Self {
        let failures = (0..processes).map(|_| VecDeque::new()).collect();
        Self {
            all: Ledger::new(processes),
            places: BTreeMap::new(),
            calls: vec![Calls::default(); processes],
            failures,
        }
    }

    pub fn is_used(&self) -> bool {
        !self.places.is_empty() || self.calls.iter().any(|calls| calls.failures > 0)
    }

    fn ledgers(&mut self, place: Place) -> [&mut Ledger; 2] {
        [&mut self.all, self.places.entry(place).or_insert_with(|| Ledger::new(self.calls.len()))]
    }

    pub fn allocate(&mut self, process: usize, blocks: &mut Blocks, memory: &Memory, stack: Stack, time_ns: u64) {
        blocks.0.insert(memory.serial, (Place::of(memory), stack, memory.size));
        self.ledgers(Place::of(memory))
            .into_iter()
            .for_each(|ledger| ledger.gain(process, stack, memory.size, time_ns));
    }

    pub fn free(&mut self, process: usize, blocks: &mut Blocks, memory: &Memory) {
        if let Some((place, stack, size)) = blocks.0.remove(&memory.serial) {
            self.calls[process].frees += 1;
            self.ledgers(place).into_iter().for_each(|ledger| ledger.release(process, stack, size));
        }
    }

    pub fn fail(
        &mut self,
        process: usize,
        blocks: &Blocks,
        (call, memory): (&str, &Memory),
        stack: Stack,
        time_ns: u64,
    ) {
        let (place, mut held) = (Place::of(memory), HashMap::<Stack, u64>::default());
        for &(_, stack, size) in blocks.0.values().filter(|block| block.0 == place) {
            held.entry(stack).and_modify(|sum| *sum = sum.saturating_add(size)).or_insert(size);
        }
        let (held_bytes, mut holders) = (held.values().copied().fold(0, u64::saturating_add), Vec::from_iter(held));
        holders.sort_by_key(|&(stack, bytes)| (Reverse(bytes), stack.0));
        holders.truncate(MAX_HOLDERS);
        self.calls[process].failures += 1;
        let (failures, error) = (&mut self.failures[process], memory.serial as u32);
        failures.push_back(Failure {
            call: call.into(),
            error,
            size: memory.size,
            place,
            stack,
            time_ns,
            held_bytes,
            holders,
        });
        failures.drain(..failures.len().saturating_sub(MAX_FAILURES));
    }

    /// Shows `close` each block that an image has left, in each ledger that has it.
    pub fn end(&mut self, blocks: Blocks, close: impl Fn(&mut Ledger, Stack, u64)) {
        for (place, stack, size) in blocks.0.into_values() {
            self.ledgers(place).into_iter().for_each(|ledger| close(ledger, stack, size));
        }
    }
}
