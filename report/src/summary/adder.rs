//! Makes a [`Summary`] of events as they come.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;

use trace::message::Ending;
use trace::read::{Event, Image, Leaving, Tail, What};
use trace::record::{Kind, Owner, StackId};
use trace::residency::Residency;
use trace::tensor::Storage;

use super::curve::Level;
use super::folding::Folding;
use super::functions::{Functions, ImageCalls};
use super::gpu::{self, Place};
use super::history::{Journal, Loss, Whose, Within};
use super::ledger::{Amount, grow_to};
use super::ranges::{Piece, Ranges, extent};
use super::tensors::{self, TensorEvent};
use super::threads::Threads;
use super::{Account, Block, Blocks, Failure, Ledger, MAX_FAILURES, Process, Resident, Summary, Weights};
use super::{GPU, HEAP, MAPPED, PYTHON};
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
    calls: ImageCalls,
    threads: Threads,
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
    /// Present if ended processes are folded.
    folding: Option<Folding>,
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
    fn close_holdings(&mut self, image: &Image, held: &Holdings) {
        let process = held.process;
        // An exec frees everything and the process goes on, so nothing has leaked.
        let leaked_from = |call| (image.ending != Ending::Exec).then(|| image.call_name(call));
        let close_account = |summary: &mut Self, stack, amount, call| {
            summary.charge(process, stack, |account, stack| account.close(0, stack, amount, leaked_from(call)))
        };
        let loss = Loss::at_end(image.ending != Ending::Exec);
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
    fn end(&mut self, image: &Image, held: &Holdings, functions: &Functions) {
        self.close_holdings(image, held);
        let process = &mut self.processes[held.process];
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
}

fn resident_by_process(holdings: &[Option<Box<Holdings>>]) -> Vec<(u32, u64)> {
    holdings.iter().flatten().map(|held| (held.process as u32, held.resident_bytes)).collect()
}

impl Adder {
    pub fn new(keeps_accounts: bool) -> Self {
        Self { keeps_accounts, ..Self::default() }
    }

    /// Has a new adder keep a history.
    pub fn with_history(mut self) -> Self {
        self.summary.journal = Journal::turned_on();
        self
    }

    /// An adder that keeps a history, and whose summary does not grow with the processes that come and go.
    pub fn for_long_run() -> Self {
        Self { folding: Some(Folding::default()), ..Self::new(true) }.with_history()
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
        // The end of the image before may not have been shown yet. If it has, another image may have its index.
        let has_execed = |before: usize, process: &Process| {
            let is_there = before != index && images[before].name == process.image.name;
            (if is_there { &images[before] } else { &process.image }).ending == Ending::Exec
        };
        let process = match self.latest.get(&key) {
            Some(&(before, process)) if has_execed(before, &processes[process]) && !image.info.forked => {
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
        Box::new(Holdings { process, weights, threads: Threads::new(self.folding.is_some()), ..Holdings::default() })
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
        self.summary.journal.advance(time_ns, || resident_by_process(&self.holdings));
        self.step_end_ns = self.step_end_ns.min(self.summary.journal.due_ns());
    }

    /// Folds ended processes, if that is due now that an image of this one has ended.
    fn fold(&mut self, process: usize) {
        let running = self.holdings.iter().flatten().map(|held| held.process);
        let Some(folding) = &mut self.folding else { return };
        let Some(numbers) = folding.after_end(&mut self.summary, process, running) else { return };
        self.holdings.iter_mut().flatten().for_each(|held| held.process = numbers[held.process]);
        self.latest.retain(|_, (_, process)| {
            *process = numbers[*process];
            self.summary.processes[*process].folded == 0
        });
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
                if let Some(old) =
                    held.blocks.insert(address, Block { size, stack, call, born: summary.journal.tick() })
                {
                    let amount = Amount::one(held.weights.bytes(old.size));
                    summary.journal.lose(Whose::new(held.process, HEAP, old.stack), old.born, amount, Loss::Dropped);
                    summary.free(held, old, 0);
                }
                summary.journal.gain(Whose::new(held.process, HEAP, stack), amount, event.time_ns);
                summary.heap.gain(held.process, stack, amount, event.time_ns);
                summary.charge(held.process, stack, |account, stack| account.gain(0, stack, amount, event.time_ns));
                *grow_to(&mut self.last_blocks, event.track) = address;
                held.threads.allocated(event.tid, amount);
                self.functions.allocated(event.track, amount.bytes);
            }
            What::Free { address, .. } => match held.blocks.remove(address) {
                Some(block) => {
                    let calls = &mut summary.processes[held.process].calls;
                    let amount = held.weights.amount(block.size);
                    calls.frees = calls.frees.wrapping_add(amount.blocks);
                    let is_short_lived = self.last_blocks.get(event.track) == Some(&address) && held.weights.is_exact();
                    let loss = Loss::Freed { short_lived: is_short_lived.into() };
                    summary.journal.lose(Whose::new(held.process, HEAP, block.stack), block.born, amount, loss);
                    summary.free(held, block, is_short_lived.into());
                }
                // A forked child may free what it inherited.
                None if images[event.image].info.forked => {}
                None if images[event.image].info.attached => summary.processes[held.process].calls.earlier_frees += 1,
                None => summary.processes[held.process].calls.unmatched_frees += 1,
            },
            What::PythonAlloc { call, address, size, stack } => {
                let stack = summary.stacks.find(event.image, stack);
                if let Some(old) =
                    held.objects.insert(address, Block { size, stack, call, born: summary.journal.tick() })
                {
                    let amount = Amount::one(held.weights.bytes(old.size));
                    summary.journal.lose(Whose::new(held.process, PYTHON, old.stack), old.born, amount, Loss::Dropped);
                    summary.python.release(held.process, old.stack, amount.bytes, 0);
                }
                let amount = held.weights.amount(size);
                summary.journal.gain(Whose::new(held.process, PYTHON, stack), amount, event.time_ns);
                summary.python.gain(held.process, stack, amount, event.time_ns);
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
                    let loss = Loss::Freed { short_lived: is_short_lived.into() };
                    summary.journal.lose(Whose::new(held.process, PYTHON, block.stack), block.born, amount, loss);
                    summary.python.release(held.process, block.stack, amount.bytes, is_short_lived.into());
                }
            }
            What::Enter { .. } => self.functions.enter(&mut held.calls, event),
            What::Leave { callee, how, .. } => {
                let elapsed_ns = self.functions.leave(&mut held.calls, &images[event.image].info, event).unwrap_or(0);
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
                    let amount = Amount::one(range.end - range.start);
                    summary.journal.gain(Whose::new(held.process, MAPPED, stack), amount, event.time_ns);
                    summary.mapped.gain(held.process, stack, amount, event.time_ns);
                    if is_accessible {
                        summary.set_accessible(held.process, &range, stack, true);
                    }
                }
                held.ranges.insert(range, mapping.owner, stack, call, is_accessible, summary.journal.tick());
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
                    &mut summary.journal,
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
            What::ThreadName(named) => held.threads.named(named.tid, &named.name),
            What::OffCpu(nanoseconds) => self.functions.waited(&mut held.calls, event.track, nanoseconds),
            What::CallCost(nanoseconds) => held.calls.call_cost_ns = Some(nanoseconds),
            What::Hooked(_) | What::Unhooked(_) | What::Remark(_) => summary.coverage.observe(image, &event.what),
            What::End => {
                summary.end(image, &held, &self.functions);
                summary.stacks.observe(event);
                self.set_resident(&mut held, 0);
                return self.fold(held.process);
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
        if self.summary.journal.is_on() {
            summary.histories = vec![self.summary.journal.so_far(self.plotted_ns, resident_by_process(&self.holdings))];
        }
        summary.running = summary.processes.iter().any(|process| process.image.running);
        Summary { gaps, remarks: [remarks, summary.coverage.warnings(images)].concat(), ..summary }
    }

    /// Brings the curve and the history up to the last event, or up to `now_ns` if that is later.
    fn advance(&mut self, now_ns: u64) {
        self.plot(self.summary.duration_ns.max(self.plotted_ns).max(now_ns));
    }

    /// Marks in the history the moment that a tail has come to.
    pub fn mark(&mut self, tail: &Tail) {
        self.advance(tail.shown_ns());
        self.summary.journal.mark(self.plotted_ns, resident_by_process(&self.holdings));
    }

    /// The summary of what a tail has shown, as if its open images had ended now. It asks whether each `is_running`.
    pub fn so_far(&mut self, tail: &Tail, is_running: impl Fn(&Image) -> bool) -> Summary {
        let (running, stopped): (Vec<_>, Vec<_>) = tail.open_images().partition(|image| is_running(image));
        self.advance(if running.is_empty() { 0 } else { tail.shown_ns() });
        let mut summary = self.summary.clone();
        if !running.is_empty() {
            summary.duration_ns = self.plotted_ns;
        }
        for (image, held) in tail.images().iter().zip(&self.holdings) {
            if let Some(held) = held {
                summary.processes[held.process].image.running |= is_running(image);
            }
        }
        let gaps = tail.gaps().into_iter().chain(stopped.into_iter().map(Image::unsealed_warning)).collect();
        let summary = self.settle(summary, tail.images(), gaps, tail.remarks());
        Summary { running: !running.is_empty(), ..summary }
    }

    pub fn finish(mut self, images: &[Image], gaps: Vec<String>, remarks: Vec<String>) -> Summary {
        self.advance(0);
        let mut summary = std::mem::take(&mut self.summary);
        std::mem::swap(&mut summary.journal, &mut self.summary.journal);
        self.settle(summary, images, gaps, remarks)
    }
}
