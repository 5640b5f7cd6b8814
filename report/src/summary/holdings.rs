//! What an image holds at the moment, and how a change in that is counted in a [`Summary`].

use std::cmp::Reverse;
use std::ops::Range;

use trace::read::{Event, Image, What};
use trace::record::{Kind, Owner};

use super::functions::{Functions, ImageCalls};
use super::gpu::{self, Place};
use super::history::{Loss, Whose, Within};
use super::ledger::Amount;
use super::ranges::{Piece, Ranges, extent};
use super::threads::Threads;
use super::{Account, Block, Blocks, Failure, Ledger, MAX_FAILURES, Summary, Weights, tensors};
use super::{GPU, HEAP, MAPPED, PYTHON};
use crate::stacks::Stack;

/// How many blocks are listed for a process that was killed.
const LARGEST_BLOCKS: usize = 5;

/// What an image holds at the moment.
#[derive(Default)]
pub struct Holdings {
    pub process: usize,
    pub weights: Weights,
    pub blocks: Blocks,
    pub ranges: Ranges,
    /// Whether the range that an `mremap` has just unmapped was accessible. Its new range inherits that.
    moving: Option<bool>,
    gpu: gpu::Blocks,
    /// The blocks of Python's own allocator.
    pub objects: Blocks,
    pub tensors: tensors::Blocks,
    pub calls: ImageCalls,
    pub threads: Threads,
    pub resident_bytes: u64,
}

impl Holdings {
    pub fn new(process: usize, weights: Weights, threads: Threads) -> Self {
        Self { process, weights, threads, ..Self::default() }
    }
}

impl Summary {
    /// Changes a process's account, if it has one.
    #[inline(always)]
    pub(super) fn charge(&mut self, process: usize, stack: Stack, change: impl FnOnce(&mut Ledger, Stack)) {
        if let Some(account) = &mut self.processes[process].account {
            let own = account.number(stack);
            change(&mut account.ledger, own);
        }
    }

    #[inline(always)]
    pub(super) fn free(&mut self, held: &Holdings, block: Block, short_lived: u64) {
        let bytes = held.weights.bytes(block.size);
        self.heap.release(held.process, block.stack, bytes, short_lived);
        self.charge(held.process, block.stack, |account, stack| account.release(0, stack, bytes, 0));
    }

    /// Counts a range of the program's as accessible from now on, or as no longer so.
    fn set_accessible(&mut self, process: usize, range: &Range<u64>, stack: Stack, is_accessible: bool) {
        let bytes = range.end - range.start;
        self.charge(process, stack, |account, stack| {
            if is_accessible {
                account.gain(0, stack, Amount::one(bytes), 0)
            } else {
                account.release(0, stack, bytes, 0)
            }
        });
    }

    fn unmap(&mut self, held: &mut Holdings, range: Range<u64>) {
        let mut parts =
            held.ranges.remove(range).into_iter().filter(|(_, piece)| piece.owner == Owner::Program).peekable();
        while let Some((part, piece)) = parts.next() {
            // A mapping goes with its last part, and becomes two if it loses its middle.
            let has_left = held.ranges.continues_at(&piece, part.start.wrapping_sub(1));
            let has_right = held.ranges.continues_at(&piece, part.end)
                || parts.peek().is_some_and(|(next, other)| next.start == part.end && other.serial == piece.serial);
            let blocks = 1u64.wrapping_sub(u64::from(has_left) + u64::from(has_right));
            let amount = Amount { blocks, bytes: part.end - part.start };
            self.journal.lose(Whose::new(held.process, MAPPED, piece.stack), piece.born, amount, Loss::Dropped);
            self.mapped.release(held.process, piece.stack, part.end - part.start, 0);
            if piece.is_accessible {
                self.set_accessible(held.process, &part, piece.stack, false);
            }
        }
    }

    pub(super) fn use_gpu(&mut self, image: &Image, held: &mut Holdings, event: &Event<'_>) {
        let Event { what: What::Gpu { kind, call, memory, stack }, time_ns, .. } = *event else { return };
        let memory = &memory.get();
        let stack = self.stacks.find(event.image, stack);
        let process = &mut self.processes[held.process];
        let amount = Amount::one(memory.size);
        if kind == Kind::GpuFailed {
            process.gpu_calls.failures += 1;
            process.gpu_failures.push_back(Failure::new(&held.gpu, image.call_name(call), memory, stack, time_ns));
            process.gpu_failures.drain(..process.gpu_failures.len().saturating_sub(MAX_FAILURES));
        } else if kind == Kind::GpuAlloc {
            let place = Place::of(memory);
            let born = self.journal.tick();
            held.gpu.insert(memory.serial, gpu::Block { place, stack, size: memory.size, call, born });
            self.journal.gain(Whose::new(held.process, GPU, stack).within(Within::Gpu(place)), amount, time_ns);
            self.gpu.ledgers(place).for_each(|ledger| ledger.gain(held.process, stack, amount, time_ns));
            if !place.is_imported {
                self.charge(held.process, stack, |account, stack| account.gain(0, stack, amount, time_ns));
            }
        } else if let Some(gpu::Block { place, stack, size, born, .. }) = held.gpu.remove(&memory.serial) {
            let whose = Whose::new(held.process, GPU, stack).within(Within::Gpu(place));
            self.journal.lose(whose, born, Amount::one(size), Loss::Freed { short_lived: 0 });
            self.gpu.ledgers(place).for_each(|ledger| ledger.release(held.process, stack, size, 0));
            if !place.is_imported {
                process.gpu_calls.frees += 1;
                self.charge(held.process, stack, |account, stack| account.release(0, stack, size, 0));
            }
        }
    }

    /// Releases all that an image still holds at its end.
    fn close_holdings(&mut self, image: &Image, has_execed: bool, held: &Holdings) {
        let process = held.process;
        // An exec frees everything and the process goes on, so nothing has leaked.
        let leaked_from = |call| (!has_execed).then(|| image.call_name(call));
        let close_account = |summary: &mut Self, stack, amount, call| {
            summary.charge(process, stack, |account, stack| account.close(0, stack, amount, leaked_from(call)))
        };
        let loss = Loss::at_end(!has_execed);
        held.weights.weigh_all(&held.blocks, |Block { stack, call, born, .. }, amount| {
            self.journal.lose(Whose::new(process, HEAP, stack), born, amount, loss);
            self.heap.close(process, stack, amount, leaked_from(call));
            close_account(self, stack, amount, call);
        });
        held.weights.weigh_all(&held.objects, |Block { stack, call, born, .. }, amount| {
            self.journal.lose(Whose::new(process, PYTHON, stack), born, amount, loss);
            self.python.close(process, stack, amount, leaked_from(call));
        });
        self.tensors.close(process, &held.tensors, &mut self.journal, leaked_from);
        let mut last = None;
        for (range, piece) in held.ranges.own() {
            // `mprotect` splits a mapping into pieces, which still count as one.
            let is_new = last.replace((range.end, piece.serial)) != Some((range.start, piece.serial));
            let bytes = range.end - range.start;
            let amount = Amount { blocks: is_new.into(), bytes };
            self.journal.lose(Whose::new(process, MAPPED, piece.stack), piece.born, amount, loss);
            self.mapped.close(process, piece.stack, amount, leaked_from(piece.call));
            if piece.is_accessible {
                close_account(self, piece.stack, Amount::one(bytes), piece.call);
            }
        }
        for &gpu::Block { place, stack, size, call, born } in held.gpu.values() {
            self.journal.lose(
                Whose::new(process, GPU, stack).within(Within::Gpu(place)),
                born,
                Amount::one(size),
                loss,
            );
            for ledger in self.gpu.ledgers(place) {
                ledger.close(process, stack, Amount::one(size), leaked_from(call));
            }
            if !place.is_imported {
                close_account(self, stack, Amount::one(size), call);
            }
        }
    }

    /// Adds an image that has ended to its process.
    pub(super) fn end(&mut self, image: &Image, has_execed: bool, held: &Holdings, functions: &Functions) {
        self.close_holdings(image, has_execed, held);
        let process = &mut self.processes[held.process];
        process.account.iter_mut().for_each(Account::settle);
        functions.settle(&held.calls, &mut process.usage, &mut process.timing);
        held.threads.settle(&mut process.threads);
        if image.ending.is_sudden() {
            let mut blocks = Vec::from_iter(held.blocks.all().map(|(_, block)| block));
            blocks.sort_unstable_by_key(|block| (Reverse(block.size), block.stack));
            process.largest_blocks = blocks.into_iter().take(LARGEST_BLOCKS).collect();
        }
        if process.image.name == image.name {
            process.image.ending = image.ending;
            process.image.sealed = image.sealed;
        }
        self.lost_events = self.lost_events.saturating_add(image.lost_events);
    }

    /// Counts an event that maps, unmaps or protects a range.
    pub(super) fn change_ranges(&mut self, image: &Image, held: &mut Holdings, event: &Event<'_>) {
        let moving = held.moving.take();
        let pages = |call, address: u64, size: u64| extent(address, size, image.grain_of(call));
        let is_accessible_at = |held: &Holdings, address: u64| {
            held.ranges.within(address..address.saturating_add(1)).first().is_none_or(|(_, piece)| piece.is_accessible)
        };
        match event.what {
            What::Map { call, address, size, stack, mapping } => {
                let range = pages(call, address, size);
                let stack = self.stacks.find(event.image, stack);
                let is_accessible = if mapping.remapped {
                    moving.unwrap_or_else(|| is_accessible_at(held, address.wrapping_sub(1)))
                } else {
                    mapping.prot != 0
                };
                self.unmap(held, range.clone());
                if mapping.owner == Owner::Program {
                    let amount = Amount::one(range.end - range.start);
                    self.journal.gain(Whose::new(held.process, MAPPED, stack), amount, event.time_ns);
                    self.mapped.gain(held.process, stack, amount, event.time_ns);
                    if is_accessible {
                        self.set_accessible(held.process, &range, stack, true);
                    }
                }
                held.ranges.insert(range, mapping.owner, stack, call, is_accessible, self.journal.tick());
            }
            What::Unmap { call, address, size, stays_mapped } => {
                held.moving = (image.call_name(call) == "mremap").then(|| is_accessible_at(held, address));
                if !stays_mapped {
                    self.unmap(held, pages(call, address, size));
                }
            }
            What::Protect { call, address, size, prot } => {
                for (part, piece) in held.ranges.within(pages(call, address, size)) {
                    if piece.owner == Owner::Program && piece.is_accessible != (prot != 0) {
                        self.set_accessible(held.process, &part, piece.stack, prot != 0);
                        held.ranges.put(part, Piece { is_accessible: prot != 0, ..piece });
                    }
                }
            }
            _ => {}
        }
    }
}
