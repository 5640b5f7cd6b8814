//! Makes a [`Summary`] of events as they come.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;

use trace::message::Ending;
use trace::read::{Event, Image, Leaving, What};
use trace::record::{Kind, Owner, StackId};
use trace::residency::Residency;
use trace::tensor::Storage;

use super::curve::Level;
use super::functions::Functions;
use super::gpu::{self, Place};
use super::ledger::{Amount, grow_to};
use super::ranges::{Piece, Ranges, extent};
use super::tensors::{self, TensorEvent};
use super::{Account, Block, Blocks, Failure, Ledger, MAX_FAILURES, Process, Resident, Summary, Usage, Weights};
use crate::stacks::Stack;

/// How many blocks are listed for a process that was killed.
const LARGEST_BLOCKS: usize = 5;

/// What an image holds at the moment.
#[derive(Default)]
pub struct Holdings {
    process: usize,
    pub weights: Weights,
    pub blocks: Blocks,
    pub ranges: Ranges,
    /// Whether the range that an `mremap` has just unmapped was accessible. Its new range inherits that.
    moving: Option<bool>,
    gpu: gpu::Blocks,
    /// The blocks of Python's own allocator.
    objects: Blocks,
    tensors: tensors::Blocks,
    usage: Vec<Usage>,
    resident_bytes: u64,
}

#[derive(Default)]
pub struct Adder {
    pub summary: Summary,
    /// By image, while it runs.
    holdings: Vec<Option<Box<Holdings>>>,
    /// By space and process ID: the latest image, and its process.
    latest: HashMap<(u32, u32), (usize, usize)>,
    functions: Functions,
    /// By track: the address of the thread's latest allocation.
    last_blocks: Vec<u64>,
    /// The same for Python's own allocator.
    last_objects: Vec<u64>,
    keeps_accounts: bool,
    /// When the curve was last updated.
    plotted_ns: u64,
    /// When its current step ends, and it must be updated again.
    step_end_ns: u64,
    /// The RSS of all images together.
    resident: Level,
}

impl Summary {
    /// Changes a process's account, if it has one.
    #[inline(always)]
    fn charge(&mut self, process: usize, stack: Stack, change: impl FnOnce(&mut Ledger, Stack)) {
        if let Some(account) = &mut self.processes[process].account {
            let own = account.number(stack);
            change(&mut account.ledger, own);
        }
    }

    #[inline(always)]
    fn free(&mut self, held: &Holdings, block: Block, short_lived: u64) {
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
        for (part, piece) in held.ranges.remove(range).into_iter().filter(|(_, piece)| piece.owner == Owner::Program) {
            self.mapped.release(held.process, piece.stack, part.end - part.start, 0);
            if piece.is_accessible {
                self.set_accessible(held.process, &part, piece.stack, false);
            }
        }
    }

    fn use_gpu(&mut self, image: &Image, held: &mut Holdings, event: &Event<'_>) {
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
            held.gpu.insert(memory.serial, gpu::Block { place, stack, size: memory.size, call });
            self.gpu.ledgers(place).for_each(|ledger| ledger.gain(held.process, stack, amount, time_ns));
            if !place.is_imported {
                self.charge(held.process, stack, |account, stack| account.gain(0, stack, amount, time_ns));
            }
        } else if let Some(gpu::Block { place, stack, size, .. }) = held.gpu.remove(&memory.serial) {
            self.gpu.ledgers(place).for_each(|ledger| ledger.release(held.process, stack, size, 0));
            if !place.is_imported {
                process.gpu_calls.frees += 1;
                self.charge(held.process, stack, |account, stack| account.release(0, stack, size, 0));
            }
        }
    }

    /// Releases all that an image still holds at its end.
    fn close_holdings(&mut self, image: &Image, held: &Holdings) {
        let process = held.process;
        // An exec frees everything and the process goes on, so nothing has leaked.
        let leaked_from = |call| (image.ending != Ending::Exec).then(|| image.call_name(call));
        let close_account = |summary: &mut Self, stack, amount, call| {
            summary.charge(process, stack, |account, stack| account.close(0, stack, amount, leaked_from(call)))
        };
        let mut weights = held.weights;
        for (_, Block { size, stack, call }) in held.blocks.all() {
            let amount = weights.amount(size);
            self.heap.close(process, stack, amount, leaked_from(call));
            close_account(self, stack, amount, call);
        }
        for (_, Block { size, stack, call }) in held.objects.all() {
            self.python.close(process, stack, weights.amount(size), leaked_from(call));
        }
        self.tensors.close(process, &held.tensors, leaked_from);
        let mut last = None;
        for (range, piece) in held.ranges.own() {
            // `mprotect` splits a mapping into pieces, which still count as one.
            let is_new = last.replace((range.end, piece.serial)) != Some((range.start, piece.serial));
            let bytes = range.end - range.start;
            self.mapped.close(process, piece.stack, Amount { blocks: is_new.into(), bytes }, leaked_from(piece.call));
            if piece.is_accessible {
                close_account(self, piece.stack, Amount::one(bytes), piece.call);
            }
        }
        for &gpu::Block { place, stack, size, call } in held.gpu.values() {
            for ledger in self.gpu.ledgers(place) {
                ledger.close(process, stack, Amount::one(size), leaked_from(call));
            }
            if !place.is_imported {
                close_account(self, stack, Amount::one(size), call);
            }
        }
    }

    /// Adds an image that has ended to its process.
    fn end(&mut self, image: &Image, held: &Holdings, functions: &Functions) {
        self.close_holdings(image, held);
        let process = &mut self.processes[held.process];
        for (function, usage) in functions.names.iter().zip(&held.usage).filter(|(_, usage)| usage.calls > 0) {
            process.usage.entry(function.clone()).or_default().add(usage);
        }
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
}

impl Adder {
    pub fn new(keeps_accounts: bool) -> Self {
        Self { keeps_accounts, ..Self::default() }
    }

    /// The index of an image's process, while that image runs.
    pub fn process_of(&self, image: usize) -> Option<usize> {
        Some(self.holdings.get(image)?.as_ref()?.process)
    }

    #[cold]
    fn begin(&mut self, images: &[Image], index: usize) -> Box<Holdings> {
        let mut image = images[index].clone();
        let processes = &mut self.summary.processes;
        let key = (image.name.space, image.name.pid);
        let weights = Weights::new(image.info.sample_bytes);
        if processes.is_empty() {
            self.summary.wall_ns = image.info.wall_ns.saturating_sub(image.start_ns);
        }
        image.info.calls = Vec::new();
        let process = match self.latest.get(&key) {
            Some(&(before, process)) if images[before].ending == Ending::Exec && !image.info.forked => {
                image.info.attached = processes[process].image.info.attached;
                processes[process].image = image;
                process
            }
            _ => {
                processes.push(Process::new(image, self.keeps_accounts.then(Account::default)));
                processes.len() - 1
            }
        };
        self.latest.insert(key, (index, process));
        Box::new(Holdings { process, weights, ..Holdings::default() })
    }

    #[cold]
    fn plot(&mut self, time_ns: u64) {
        let Summary { heap, mapped, gpu, python, tensors, curve, .. } = &mut self.summary;
        let levels = [
            heap.take_level(),
            mapped.take_level(),
            gpu.all.take_level(),
            self.resident,
            python.take_level(),
            tensors.all.take_level(),
        ];
        self.resident.high = self.resident.held;
        self.step_end_ns = curve.extend(self.plotted_ns, levels, time_ns);
        self.plotted_ns = time_ns;
    }

    #[inline(always)]
    pub fn add(&mut self, images: &[Image], event: &Event<'_>) {
        if event.time_ns >= self.step_end_ns {
            self.plot(event.time_ns);
        }
        let Some(Some(held)) = self.holdings.get_mut(event.image) else { return self.add_uncommon(images, event) };
        let summary = &mut self.summary;
        match event.what {
            What::Alloc { call, address, size, stack } => {
                let stack = summary.stacks.find(event.image, stack);
                let amount = held.weights.amount(size);
                // An allocator can drop a whole arena without a call for each block.
                if let Some(old) = held.blocks.insert(address, Block { size, stack, call }) {
                    summary.free(held, old, 0);
                }
                summary.heap.gain(held.process, stack, amount, event.time_ns);
                summary.charge(held.process, stack, |account, stack| account.gain(0, stack, amount, event.time_ns));
                *grow_to(&mut self.last_blocks, event.track) = address;
                self.functions.allocated(event.track, amount.bytes);
            }
            What::Free { address, .. } => match held.blocks.remove(address) {
                Some(block) => {
                    let calls = &mut summary.processes[held.process].calls;
                    let blocks = held.weights.amount(block.size).blocks;
                    calls.frees = calls.frees.wrapping_add(blocks);
                    let is_short_lived = self.last_blocks.get(event.track) == Some(&address) && held.weights.is_exact();
                    summary.free(held, block, is_short_lived.into());
                }
                // A forked child may free what it inherited.
                None if images[event.image].info.forked => {}
                None if images[event.image].info.attached => summary.processes[held.process].calls.earlier_frees += 1,
                None => summary.processes[held.process].calls.unmatched_frees += 1,
            },
            What::PythonAlloc { call, address, size, stack } => {
                let stack = summary.stacks.find(event.image, stack);
                if let Some(old) = held.objects.insert(address, Block { size, stack, call }) {
                    summary.python.release(held.process, old.stack, held.weights.bytes(old.size), 0);
                }
                summary.python.gain(held.process, stack, held.weights.amount(size), event.time_ns);
                *grow_to(&mut self.last_objects, event.track) = address;
            }
            // A block that the trace does not have is from before a fork, or from before the allocator was wrapped.
            What::PythonFree { address, .. } => {
                if let Some(block) = held.objects.remove(address) {
                    let amount = held.weights.amount(block.size);
                    let calls = &mut summary.processes[held.process].python_calls;
                    calls.frees = calls.frees.wrapping_add(amount.blocks);
                    let is_short_lived =
                        self.last_objects.get(event.track) == Some(&address) && held.weights.is_exact();
                    summary.python.release(held.process, block.stack, amount.bytes, is_short_lived.into());
                }
            }
            What::Enter { callee, resumed } => self.functions.enter(&mut held.usage, event, callee, resumed),
            What::Leave { callee, how } => {
                let elapsed_ns = self.functions.leave(&mut held.usage, event).unwrap_or(0);
                if how == Leaving::Ended && images[event.image].ending.is_sudden() {
                    let open = summary.processes[held.process].open_calls.entry(event.tid).or_default();
                    open.push((callee.function.clone(), elapsed_ns));
                }
            }
            _ => self.add_uncommon(images, event),
        }
    }

    fn change_ranges(&mut self, image: &Image, held: &mut Holdings, event: &Event<'_>) {
        let summary = &mut self.summary;
        let moving = held.moving.take();
        let pages = |call, address: u64, size: u64| {
            extent(address, size, if image.call_name(call) == "brk" { 1 } else { image.info.page_size })
        };
        let is_accessible_at = |held: &Holdings, address: u64| {
            held.ranges.within(address..address.saturating_add(1)).first().is_none_or(|(_, piece)| piece.is_accessible)
        };
        match event.what {
            What::Map { call, address, size, stack, mapping } => {
                let range = pages(call, address, size);
                let stack = summary.stacks.find(event.image, stack);
                let is_accessible = if mapping.remapped {
                    moving.unwrap_or_else(|| is_accessible_at(held, address.wrapping_sub(1)))
                } else {
                    mapping.prot != 0
                };
                summary.unmap(held, range.clone());
                if mapping.owner == Owner::Program {
                    summary.mapped.gain(held.process, stack, Amount::one(range.end - range.start), event.time_ns);
                    if is_accessible {
                        summary.set_accessible(held.process, &range, stack, true);
                    }
                }
                held.ranges.insert(range, mapping.owner, stack, call, is_accessible);
            }
            What::Unmap { call, address, size, stays_mapped } => {
                held.moving = (image.call_name(call) == "mremap").then(|| is_accessible_at(held, address));
                if !stays_mapped {
                    summary.unmap(held, pages(call, address, size));
                }
            }
            What::Protect { call, address, size, prot } => {
                for (part, piece) in held.ranges.within(pages(call, address, size)) {
                    if piece.owner == Owner::Program && piece.is_accessible != (prot != 0) {
                        summary.set_accessible(held.process, &part, piece.stack, prot != 0);
                        held.ranges.put(part, Piece { is_accessible: prot != 0, ..piece });
                    }
                }
            }
            _ => {}
        }
    }

    fn set_resident(&mut self, held: &mut Holdings, bytes: u64) {
        let before = std::mem::replace(&mut held.resident_bytes, bytes);
        self.resident.held = self.resident.held.saturating_sub(before).saturating_add(bytes);
        self.resident.high = self.resident.high.max(self.resident.held);
    }

    /// Keeps a reading of RSS, broken down by what the image holds now.
    fn explain(&mut self, image: &Image, held: &Holdings, event: &Event<'_>, reading: &Residency) {
        let Summary { processes, stacks, .. } = &mut self.summary;
        let process = &mut processes[held.process];
        process.peak_resident_bytes = process.peak_resident_bytes.max(reading.resident_bytes);
        if !reading.areas.is_empty() {
            let before = process.resident.replace(Resident::of(
                reading,
                &image.info,
                held,
                stacks.loaded(event.image),
                event.time_ns,
            ));
            let most = process.most_resident.take().into_iter().chain(before).max_by_key(|resident| resident.total);
            process.most_resident = most.filter(|most| most.total > reading.resident_bytes);
        }
    }

    #[inline(never)]
    fn add_uncommon(&mut self, images: &[Image], event: &Event<'_>) {
        let Some(mut held) = grow_to(&mut self.holdings, event.image).take() else {
            self.holdings[event.image] = Some(self.begin(images, event.image));
            return self.add(images, event);
        };
        let image = &images[event.image];
        let summary = &mut self.summary;
        summary.duration_ns = event.time_ns;
        match event.what {
            What::AllocFailed { .. } => summary.processes[held.process].calls.failures += 1,
            What::Map { .. } | What::Unmap { .. } | What::Protect { .. } => self.change_ranges(image, &mut held, event),
            What::Gpu { .. } => summary.use_gpu(image, &mut held, event),
            What::Tensor { kind, call, storage, stack } => {
                let stack = summary.stacks.find(event.image, stack);
                let event =
                    TensorEvent { kind, call, storage: Storage::from_words(storage), stack, time_ns: event.time_ns };
                summary.tensors.add(
                    held.process,
                    &mut summary.processes[held.process].tensors,
                    &mut held.tensors,
                    event,
                );
            }
            What::Residency(reading) => {
                self.set_resident(&mut held, reading.resident_bytes);
                self.explain(image, &held, event, reading);
            }
            What::Crash(crash) => {
                summary.processes[held.process].crash =
                    Some((event.tid, summary.stacks.find(event.image, StackId(crash.stack))))
            }
            What::Hooked(_) | What::Unhooked(_) | What::Remark(_) => summary.coverage.observe(image, &event.what),
            What::End => {
                summary.end(image, &held, &self.functions);
                summary.stacks.observe(event);
                return self.set_resident(&mut held, 0);
            }
            _ => summary.stacks.observe(event),
        }
        self.holdings[event.image] = Some(held);
    }

    /// Ends the images that are still running, and adds the warnings.
    fn settle(&self, mut summary: Summary, images: &[Image], gaps: Vec<String>, remarks: Vec<String>) -> Summary {
        for (image, held) in images.iter().zip(&self.holdings) {
            if let Some(held) = held {
                summary.end(image, held, &self.functions);
            }
        }
        Summary { gaps, remarks: [remarks, summary.coverage.warnings(images)].concat(), ..summary }
    }

    /// The summary, as if the images that are running had ended now.
    pub fn so_far(&mut self, images: &[Image], gaps: Vec<String>, remarks: Vec<String>) -> Summary {
        self.plot(self.summary.duration_ns.max(self.plotted_ns));
        self.settle(self.summary.clone(), images, gaps, remarks)
    }

    pub fn finish(mut self, images: &[Image], gaps: Vec<String>, remarks: Vec<String>) -> Summary {
        self.plot(self.summary.duration_ns.max(self.plotted_ns));
        let summary = std::mem::take(&mut self.summary);
        self.settle(summary, images, gaps, remarks)
    }
}
