//! The GPU memory that the process holds. Some calls free memory that they do not name, and others name memory
//! that they do not free.

use std::collections::{BTreeMap, BTreeSet};

use trace::gpu::Memory;

use super::place::Place;
use crate::sys::lock::Guarded;

/// One for each `Vendor`, with serial numbers that never meet.
pub static TRACKERS: Guarded<[Tracker; 2]> = Guarded::new([Tracker::new(0), Tracker::new(1 << 48)]);

/// What the program calls a block by. A pointer and a handle may have the same value, so the kind is part of it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Pointer(usize),
    Registration(usize),
    Array(usize),
    Handle(usize),
}

#[derive(Clone, Copy)]
pub struct Block {
    pub name: Name,
    pub memory: Memory,
    /// The context whose destruction frees it, if there is one.
    pub context: Option<usize>,
    /// How many handles, openings and mappings keep it alive.
    pub references: u32,
}

/// A mapped range: its start, and its block's serial number if that is known.
type Mapping = (usize, Option<u64>);

/// What a call takes away, kept so that it can be put back if the call fails.
#[derive(Default)]
pub struct PendingRelease {
    /// The blocks that have lost references, each with how many.
    shares: Vec<Block>,
    pub freed: Vec<Memory>,
    mappings: Vec<Mapping>,
}

pub struct Tracker {
    last_serial: u64,
    blocks: BTreeMap<u64, Block>,
    serials: BTreeMap<Name, u64>,
    mappings: BTreeMap<usize, Option<u64>>,
    /// Every other context is a device's primary one, or a part of that.
    pub created_contexts: BTreeSet<usize>,
    /// How often each device's primary context is retained.
    pub retained: BTreeMap<u32, u32>,
    /// Where the memory of each pool is.
    pub pools: BTreeMap<usize, Place>,
}

impl Tracker {
    const fn new(last_serial: u64) -> Self {
        Self {
            last_serial,
            blocks: BTreeMap::new(),
            serials: BTreeMap::new(),
            mappings: BTreeMap::new(),
            created_contexts: BTreeSet::new(),
            retained: BTreeMap::new(),
            pools: BTreeMap::new(),
        }
    }

    /// Forgets everything, as the driver has.
    pub fn clear(&mut self) {
        *self = Self::new(self.last_serial);
    }

    fn put(&mut self, block: Block) {
        self.serials.insert(block.name, block.memory.serial);
        self.blocks.entry(block.memory.serial).and_modify(|held| held.references += block.references).or_insert(block);
    }

    /// Adds a new block, and gives it a serial number. Also returns the one that was at its address, whose free was missed.
    pub fn add(&mut self, mut block: Block) -> (Memory, Option<Memory>) {
        let stale = self.serials.get(&block.name).filter(|_| !matches!(block.name, Name::Handle(_)));
        let stale = stale.and_then(|serial| self.blocks.remove(serial)).map(|stale| stale.memory);
        self.last_serial += 1;
        block.memory.serial = self.last_serial;
        self.put(block);
        (block.memory, stale)
    }

    /// Adds a reference to a block, if there is one of that name.
    pub fn share(&mut self, name: Name) -> Option<Memory> {
        let block = self.blocks.get_mut(self.serials.get(&name)?)?;
        block.references += 1;
        Some(block.memory)
    }

    pub fn map(&mut self, address: usize, handle: usize) -> Option<Memory> {
        let memory = self.share(Name::Handle(handle));
        self.mappings.insert(address, memory.map(|memory| memory.serial));
        memory
    }

    fn take(&mut self, serial: u64, most: u32, pending: &mut PendingRelease) {
        let Some(block) = self.blocks.get_mut(&serial) else { return };
        let share = Block { references: block.references.min(most), ..*block };
        block.references -= share.references;
        if block.references == 0 {
            self.blocks.remove(&serial);
            self.serials.extract_if(share.name..=share.name, |_, named| *named == serial).for_each(drop);
            pending.freed.push(share.memory);
        }
        pending.shares.push(share);
    }

    /// Takes one reference from a block. Returns `None` if none has that name.
    pub fn release(&mut self, name: Name) -> Option<PendingRelease> {
        let mut pending = PendingRelease::default();
        self.take(*self.serials.get(&name)?, 1, &mut pending);
        Some(pending)
    }

    pub fn unmap(&mut self, address: usize, size: usize) -> PendingRelease {
        let mut pending = PendingRelease::default();
        let mappings = Vec::from_iter(self.mappings.extract_if(address..address.saturating_add(size), |_, _| true));
        mappings.iter().filter_map(|&(_, serial)| serial).for_each(|serial| self.take(serial, 1, &mut pending));
        PendingRelease { mappings, ..pending }
    }

    fn take_all(&mut self, goes: impl Fn(&Self, usize, &Memory) -> bool) -> PendingRelease {
        let mut pending = PendingRelease::default();
        let is_going = |block: &&Block| block.context.is_some_and(|context| goes(self, context, &block.memory));
        let serials = Vec::from_iter(self.blocks.values().filter(is_going).map(|block| block.memory.serial));
        serials.into_iter().for_each(|serial| self.take(serial, u32::MAX, &mut pending));
        pending
    }

    pub fn end_context(&mut self, context: usize) -> PendingRelease {
        self.take_all(|_, own, _| own == context)
    }

    pub fn end_primary(&mut self, device: Option<u32>) -> PendingRelease {
        self.take_all(|all, context, memory| !all.created_contexts.contains(&context) && memory.device == device)
    }

    pub fn put_back(&mut self, pending: &PendingRelease) {
        pending.shares.iter().for_each(|&share| self.put(share));
        self.mappings.extend(pending.mappings.iter().copied());
    }
}
