//! A trace, added up. The `adder` makes that in one pass, with memory that follows the live blocks and the distinct stacks.
//!
//! It keeps each image's `blocks`, `ranges` and `functions`, and counts them, by their `weights`, in a `ledger` for each
//! kind of memory and on a `curve`. A launcher that aggregates has it `stored` in the trace.

mod adder;
mod blocks;
mod curve;
mod functions;
mod gpu;
mod ledger;
mod ranges;
mod resident;
mod stored;
mod weights;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use trace::message::Function;
use trace::read::Image;

pub use self::adder::Adder;
pub use self::blocks::{Block, Blocks};
pub use self::curve::{Curve, SERIES};
pub use self::functions::Usage;
pub use self::gpu::{Failure, Gpu};
pub use self::ledger::{Account, Ledger, Totals};
pub use self::resident::Resident;
pub use self::weights::Weights;
use crate::coverage::Coverage;
use crate::stacks::{Stack, Stacks};

/// Calls other than successful allocations.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Calls {
    pub frees: u64,
    /// Frees of blocks that were neither allocated nor inherited, as far as the trace knows.
    pub unmatched_frees: u64,
    pub failures: u64,
}

impl Calls {
    pub fn sum(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().fold(Self::default(), |sum, calls| Self {
            frees: sum.frees.saturating_add(calls.frees),
            unmatched_frees: sum.unmatched_frees.saturating_add(calls.unmatched_frees),
            failures: sum.failures.saturating_add(calls.failures),
        })
    }
}

/// A process, through all the programs that it ran.
#[derive(Clone, Serialize, Deserialize)]
pub struct Process {
    /// The last of them.
    pub image: Image,
    pub calls: Calls,
    pub gpu_calls: Calls,
    /// The last few.
    pub gpu_failures: VecDeque<Failure>,
    /// What it held, if it was killed.
    pub largest_blocks: Vec<Block>,
    /// And then each thread's open calls, innermost first, with how long they had run.
    pub open_calls: BTreeMap<u32, Vec<(Function, u64)>>,
    /// The thread that got a fatal signal, and where.
    pub crash: Option<(u32, Stack)>,
    pub usage: BTreeMap<Function, Usage>,
    pub peak_resident_bytes: u64,
    /// Its last reading, and its largest if that is another.
    pub resident: Option<Resident>,
    pub most_resident: Option<Resident>,
    /// Only if a budget may need it.
    pub account: Option<Account>,
}

impl std::fmt::Display for Process {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.image.info.rank.map_or(Ok(()), |rank| write!(out, "rank {rank}, "))?;
        self.image.fmt(out)
    }
}

/// Its fields, and theirs, are part of the trace format: see `stored`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// In the order in which they began. A ledger knows a process by its place here.
    pub processes: Vec<Process>,
    pub heap: Ledger,
    /// The program's own mappings.
    pub mapped: Ledger,
    pub gpu: Gpu,
    pub curve: Curve,
    pub stacks: Stacks,
    pub coverage: Coverage,
    /// Why events may be missing.
    pub gaps: Vec<String>,
    /// What else the user should know.
    pub remarks: Vec<String>,
    pub lost_events: u64,
    /// When it began, since 1970.
    wall_ns: u64,
    pub duration_ns: u64,
}

impl Summary {
    /// The functions that were called, by their total time.
    pub fn functions(processes: &[Process]) -> Vec<(&Function, Usage)> {
        let mut sums = BTreeMap::<_, Usage>::new();
        processes
            .iter()
            .flat_map(|process| &process.usage)
            .for_each(|(function, usage)| sums.entry(function).or_default().add(usage));
        let mut rows = Vec::from_iter(sums);
        rows.sort_by_key(|(_, usage)| Reverse(usage.total_ns));
        rows
    }

    /// The sum over all processes.
    pub fn calls(&self) -> Calls {
        Calls::sum(self.processes.iter().map(|process| process.calls))
    }

    /// The three kinds of memory, by what JSON calls them.
    pub fn spaces(&self) -> [(&'static str, &Ledger); 3] {
        [("heap", &self.heap), ("mapped", &self.mapped), ("gpu", &self.gpu.all)]
    }

    pub fn uses_gpu(&self) -> bool {
        !self.gpu.places.is_empty() || self.processes.iter().any(|process| process.gpu_calls.failures > 0)
    }

    /// The interval of sampling, if the heap's figures are estimates.
    pub fn sample_bytes(&self) -> Option<u64> {
        self.processes.iter().map(|process| process.image.info.sample_bytes).max().filter(|&bytes| bytes > 0)
    }
}
