//! Makes a [`Summary`] of events as they come.

use foldhash::HashMap;
use trace::message::Ending;
use trace::read::{Event, Image, Leaving, Tail, What};
use trace::record::StackId;
use trace::residency::Residency;
use trace::tensor::Storage;

use super::curve::Level;
use super::folding::Folding;
use super::functions::Functions;
use super::history::{Journal, Loss, Whose};
use super::holdings::Holdings;
use super::ledger::{Amount, grow_to};
use super::tensors::TensorEvent;
use super::threads::Threads;
use super::{Account, Block, HEAP, PYTHON, Process, Resident, Summary, Weights};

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
    end_ns: Option<u64>,
    /// Present if ended processes are folded.
    folding: Option<Folding>,
    /// When the curve was last updated.
    plotted_ns: u64,
    /// When its current step ends, and it must be updated again.
    step_end_ns: u64,
    /// The RSS of all images together.
    resident: Level,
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

    /// Has it keep one with equal periods and with threads, of a run that spans this time.
    pub fn with_equal_periods(mut self, span_ns: std::ops::Range<u64>) -> Self {
        self.summary.journal = Journal::with_equal_periods(span_ns);
        self
    }

    /// Has it take the trace to end at this time, if there is one. Its events must have been cut off there.
    pub fn ending_at(self, end_ns: Option<u64>) -> Self {
        Self { end_ns, ..self }
    }

    /// An adder that keeps a history, and whose summary does not grow with the processes that come and go.
    pub fn for_long_run() -> Self {
        Self { folding: Some(Folding::default()), ..Self::new(true) }.with_history()
    }

    /// An adder for some of a trace's processes. It leaves the curve and the trends to another, which follows its steps.
    pub(super) fn for_shard(keeps_accounts: bool) -> Self {
        Self { step_end_ns: u64::MAX, ..Self::new(keeps_accounts) }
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
                processes[process].scan = None;
                process
            }
            _ => {
                processes.push(Process::new(image, self.keeps_accounts.then(Account::default)));
                processes.len() - 1
            }
        };
        self.latest.insert(key, (index, process));
        Box::new(Holdings::new(process, weights, Threads::new(self.folding.is_some())))
    }

    #[cold]
    fn plot(&mut self, time_ns: u64) {
        let Summary { heap, mapped, gpu, python, tensors, curve, .. } = &mut self.summary;
        let levels = [
            heap.advance(time_ns),
            mapped.advance(time_ns),
            gpu.all.advance(time_ns),
            self.resident,
            python.advance(time_ns),
            tensors.all.advance(time_ns),
        ];
        self.resident.high = self.resident.held;
        self.step_end_ns = curve.extend(self.plotted_ns, levels, time_ns);
        self.plotted_ns = time_ns;
        self.summary.journal.advance(time_ns, || resident_by_process(&self.holdings));
        self.step_end_ns = self.step_end_ns.min(self.summary.journal.due_ns()).min(self.summary.heap.trend().due_ns());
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

    /// Must come before each change, with the time of that.
    #[inline(always)]
    pub(super) fn come_to(&mut self, time_ns: u64) {
        if time_ns >= self.step_end_ns {
            self.plot(time_ns);
        }
    }

    #[inline(always)]
    pub fn add(&mut self, images: &[Image], event: &Event<'_>) {
        self.come_to(event.time_ns);
        let Some(Some(held)) = self.holdings.get_mut(event.image) else { return self.add_uncommon(images, event) };
        let summary = &mut self.summary;
        summary.journal.turn_to(held.process, event.tid, || images[event.image].info.pid);
        if self.keeps_accounts
            && let Some(Account { ledger, .. }) = &mut summary.processes[held.process].account
            && event.time_ns >= ledger.trend().due_ns()
        {
            ledger.advance(event.time_ns);
        }
        match event.what {
            What::Alloc { call, address, size, stack, .. } => {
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

    /// The RSS of all images together.
    pub(super) fn resident_bytes(&self) -> u64 {
        self.resident.held
    }

    /// Changes a part of that.
    pub(super) fn set_resident(&mut self, part: &mut u64, bytes: u64) {
        let before = std::mem::replace(part, bytes);
        self.resident.held = self.resident.held.saturating_sub(before).saturating_add(bytes);
        self.resident.high = self.resident.high.max(self.resident.held);
    }

    /// Keeps a reading of RSS, broken down by what the image holds now.
    fn explain(&mut self, image: &Image, held: &Holdings, event: &Event<'_>, reading: &Residency) {
        let Summary { processes, stacks, .. } = &mut self.summary;
        let process = &mut processes[held.process];
        // The kernel's highest figure for a process that was attached to may be from before that.
        let highest_bytes = if image.info.attached { 0 } else { reading.highest_bytes };
        process.peak_resident_bytes = process.peak_resident_bytes.max(reading.resident_bytes).max(highest_bytes);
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
            What::Map { .. } | What::Unmap { .. } | What::Protect { .. } => {
                summary.change_ranges(image, &mut held, event)
            }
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
                self.set_resident(&mut held.resident_bytes, reading.resident_bytes);
                self.explain(image, &held, event, reading);
            }
            What::Crash(crash) => {
                summary.processes[held.process].crash =
                    Some((event.tid, summary.stacks.find(event.image, StackId(crash.stack))))
            }
            What::Scan(scan) => {
                let mut scan = scan.clone();
                scan.renumber(|id| summary.stacks.find(event.image, StackId(id)).0);
                summary.processes[held.process].scan = Some(scan);
            }
            What::ThreadName(named) => held.threads.named(named.tid, &named.name),
            What::OffCpu(nanoseconds) => self.functions.waited(&mut held.calls, event.track, nanoseconds),
            What::CallCost(nanoseconds) => held.calls.call_cost_ns = Some(nanoseconds),
            What::Hooked(_) | What::Unhooked(_) | What::Remark(_) => summary.coverage.observe(image, &event.what),
            What::End => {
                let has_execed =
                    image.ending == Ending::Exec && self.end_ns.is_none_or(|end_ns| event.time_ns < end_ns);
                summary.end(image, has_execed, &held, &self.functions);
                summary.stacks.observe(event);
                self.set_resident(&mut held.resident_bytes, 0);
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
                summary.end(image, image.ending == Ending::Exec, held, &self.functions);
            }
        }
        if self.summary.journal.is_on() {
            summary.histories = vec![self.summary.journal.so_far(self.plotted_ns, resident_by_process(&self.holdings))];
        }
        summary.ledgers_mut().for_each(|ledger| _ = ledger.advance(0));
        summary.find_growth();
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
