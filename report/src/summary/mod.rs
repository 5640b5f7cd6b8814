//! Adds a trace up in one pass. Its memory follows the live blocks and the distinct stacks.

mod blocks;
mod functions;
mod gpu;
mod ledger;
mod ranges;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::convert::Infallible;

use trace::message::{Ending, Function};
use trace::read::{Event, Image, Leaving, Trace, What};
use trace::record::{Kind, Owner};

use self::blocks::{Block, Blocks};
use self::functions::Functions;
pub use self::functions::Usage;
pub use self::gpu::{Failure, Gpu};
pub use self::ledger::{Ledger, Totals};
use self::ranges::{Ranges, extent};
use crate::coverage::Coverage;
use crate::stacks::{Stack, Stacks};

/// How many blocks are listed for a process that was killed.
const LARGEST_BLOCKS: usize = 5;

/// Calls other than successful allocations.
#[derive(Clone, Copy, Default)]
pub struct Calls {
    pub frees: u64,
    /// Frees of blocks that were neither allocated nor inherited, as far as the trace knows.
    pub unmatched_frees: u64,
    pub failures: u64,
}

impl Calls {
    pub fn sum<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        all.into_iter().fold(Self::default(), |sum, calls| Self {
            frees: sum.frees + calls.frees,
            unmatched_frees: sum.unmatched_frees + calls.unmatched_frees,
            failures: sum.failures + calls.failures,
        })
    }
}

/// A process, through all the programs that it ran.
pub struct Process<'a> {
    /// The last of them.
    pub image: &'a Image,
    pub calls: Calls,
    /// What it held, if it was killed.
    pub largest_blocks: Vec<Block>,
    /// And then each thread's open calls, innermost first, with how long they had run.
    pub open_calls: BTreeMap<u32, Vec<(Function, u64)>>,
    /// By callee.
    usage: BTreeMap<usize, Usage>,
}

/// What an image holds at the moment.
#[derive(Default)]
struct Holdings {
    process: usize,
    blocks: Blocks,
    ranges: Ranges,
    gpu: gpu::Blocks,
    usage: Vec<Usage>,
}

pub struct Summary<'a> {
    /// In the order in which they began. A ledger knows a process by its place here.
    pub processes: Vec<Process<'a>>,
    pub heap: Ledger,
    /// The program's own mappings.
    pub mapped: Ledger,
    pub gpu: Gpu,
    pub stacks: Stacks,
    functions: Functions,
    pub coverage: Coverage,
    /// Why events may be missing.
    pub gaps: Vec<String>,
    /// Those, and what else the user should know.
    pub warnings: Vec<String>,
    pub lost_events: u64,
    pub duration_ns: u64,
}

impl<'a> Summary<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let images = trace.images();
        let is_same_process = |&before: &usize, &after: &usize| {
            let (before, after) = (&images[before], &images[after]);
            (before.name.space, before.name.pid, before.ending) == (after.name.space, after.name.pid, Ending::Exec)
                && !after.info.forked
        };
        let indices: Vec<usize> = (0..images.len()).collect();
        let mut chains: Vec<&[usize]> = indices.chunk_by(is_same_process).collect();
        chains.sort_by_key(|chain| images[chain[0]].start_ns);
        let mut holdings: Vec<Holdings> = images.iter().map(|_| Holdings::default()).collect();
        for (process, chain) in chains.iter().enumerate() {
            chain.iter().for_each(|&image| holdings[image].process = process);
        }
        let process = |chain: &&[usize]| Process {
            image: &images[chain[chain.len() - 1]],
            calls: Calls::default(),
            largest_blocks: Vec::new(),
            open_calls: BTreeMap::new(),
            usage: BTreeMap::new(),
        };
        let mut summary = Self {
            processes: chains.iter().map(process).collect(),
            heap: Ledger::new(chains.len()),
            mapped: Ledger::new(chains.len()),
            gpu: Gpu::new(chains.len()),
            stacks: Stacks::new(images.len()),
            functions: Functions::default(),
            coverage: Coverage::default(),
            gaps: Vec::new(),
            warnings: Vec::new(),
            lost_events: images.iter().fold(0, |sum, image| image.lost_events.saturating_add(sum)),
            duration_ns: 0,
        };
        let Ok(gaps) = trace.replay(
            #[inline(always)]
            |event| {
                summary.apply(images, &mut holdings[event.image], event);
                Ok::<_, Infallible>(())
            },
        );
        Self { warnings: [gaps.clone(), summary.coverage.warnings(images)].concat(), gaps, ..summary }
    }

    #[inline(always)]
    fn apply(&mut self, images: &[Image], held: &mut Holdings, event: &Event<'_>) {
        let process = held.process;
        match event.what {
            What::Alloc { address, size, stack, .. } => {
                let stack = self.stacks.find(event.image, stack);
                // An allocator can drop a whole arena without a call for each block.
                if let Some(old) = held.blocks.insert(address, Block { size, stack }) {
                    self.heap.release(process, old.stack, old.size);
                }
                self.heap.gain(process, stack, size, event.time_ns);
                self.functions.allocated(event.track, size);
            }
            What::Enter { callee, resumed } => self.functions.enter(&mut held.usage, event, callee, resumed),
            What::Leave { callee, how } => {
                let elapsed_ns = self.functions.leave(&mut held.usage, event).unwrap_or(0);
                if how == Leaving::Ended && images[event.image].ending.is_sudden() {
                    let open = self.processes[process].open_calls.entry(event.tid).or_default();
                    open.push((callee.function.clone(), elapsed_ns));
                }
            }
            What::Free { address, .. } => match held.blocks.remove(address) {
                Some(block) => {
                    self.processes[process].calls.frees += 1;
                    self.heap.release(process, block.stack, block.size);
                }
                None if images[event.image].info.forked => {}
                None => self.processes[process].calls.unmatched_frees += 1,
            },
            _ => self.apply_rare(&images[event.image], held, event),
        }
    }

    #[inline(never)]
    fn apply_rare(&mut self, image: &Image, held: &mut Holdings, event: &Event<'_>) {
        let process = held.process;
        let pages = |call, address: u64, size: u64| {
            extent(address, size, if image.call_name(call) == "brk" { 1 } else { image.info.page_size })
        };
        match event.what {
            What::AllocFailed { .. } => self.processes[process].calls.failures += 1,
            What::Map { call, address, size, stack, mapping } => {
                let range = pages(call, address, size);
                held.ranges.remove(range.clone(), |stack, bytes| self.mapped.release(process, stack, bytes));
                if mapping.owner == Owner::Program {
                    let stack = self.stacks.find(event.image, stack);
                    self.mapped.gain(process, stack, range.end - range.start, event.time_ns);
                    held.ranges.insert(range, stack);
                }
            }
            What::Unmap { call, address, size, stays_mapped: false } => {
                let range = pages(call, address, size);
                held.ranges.remove(range, |stack, bytes| self.mapped.release(process, stack, bytes));
            }
            What::Gpu { kind, call, memory, stack } => {
                let (memory, stack) = (&memory.get(), self.stacks.find(event.image, stack));
                match kind {
                    Kind::GpuAlloc => self.gpu.allocate(process, &mut held.gpu, memory, stack, event.time_ns),
                    Kind::GpuFree => self.gpu.free(process, &mut held.gpu, memory),
                    _ => self.gpu.fail(process, &held.gpu, (image.call_name(call), memory), stack, event.time_ns),
                }
            }
            What::End => {
                self.end(image, std::mem::take(held));
                self.stacks.observe(event);
                self.duration_ns = event.time_ns;
            }
            What::Hooked(_) | What::Unhooked(_) => self.coverage.observe(image, &event.what),
            _ => self.stacks.observe(event),
        }
    }

    fn end(&mut self, image: &Image, Holdings { process, blocks, ranges, gpu, usage }: Holdings) {
        for (callee, usage) in usage.iter().enumerate().filter(|(_, usage)| usage.calls > 0) {
            self.processes[process].usage.entry(callee).or_default().add(usage);
        }
        let close = |ledger: &mut Ledger, stack: Stack, bytes: u64| {
            ledger.release(process, stack, bytes);
            // An exec gives everything back, and the process goes on.
            if image.ending != Ending::Exec {
                ledger.leak(process, stack, bytes);
            }
        };
        blocks.all().for_each(|block| close(&mut self.heap, block.stack, block.size));
        ranges.pieces().for_each(|(stack, bytes)| close(&mut self.mapped, stack, bytes));
        self.gpu.end(gpu, close);
        if image.ending.is_sudden() {
            let mut blocks: Vec<Block> = blocks.all().collect();
            blocks.sort_unstable_by_key(|block| (Reverse(block.size), block.stack.0));
            self.processes[process].largest_blocks = blocks.into_iter().take(LARGEST_BLOCKS).collect();
        }
    }

    /// The functions that these processes called, by their total time.
    pub fn functions(&self, processes: &[Process<'_>]) -> Vec<(&Function, Usage)> {
        let mut sums = BTreeMap::<_, Usage>::new();
        for (&callee, usage) in processes.iter().flat_map(|process| &process.usage) {
            sums.entry(&self.functions.names[callee]).or_default().add(usage);
        }
        let mut rows = Vec::from_iter(sums);
        rows.sort_by_key(|(_, usage)| Reverse(usage.total_ns));
        rows
    }

    /// The sum over all processes.
    pub fn calls(&self) -> Calls {
        Calls::sum(self.processes.iter().map(|process| &process.calls))
    }
}
