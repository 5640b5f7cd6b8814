//! A trace's totals. `adder` computes them in one pass, in memory proportional to the live blocks and distinct stacks.
//!
//! An image's `holdings` are its `blocks`, `ranges`, `tensors`, `threads` and `functions`. They are scaled by their `weights` if
//! sampled, and counted in a `ledger` for each kind of memory, in the process's `account`, and on a `curve` over time.
//! A ledger's `trend` shows `growth`. `scans` is about what `--leaks` has found. `stored` is the file that `--aggregate` writes.
//! Calls also go into a `call_tree`, a histogram of `durations`, and a list of `slow_calls`.
//! Several processes are added up in `parallel`, each in one `shard`, and `join` makes one summary of several.
//! For a long run it also keeps a `history`, and has ended processes go through `folding`.

mod account;
mod adder;
mod blocks;
mod call_tree;
mod curve;
mod durations;
mod folding;
mod functions;
mod gpu;
mod growth;
mod history;
mod holdings;
mod join;
mod ledger;
mod parallel;
mod ranges;
mod resident;
mod scans;
mod shard;
mod slow_calls;
mod stored;
mod tensors;
mod threads;
mod trend;
mod weights;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use trace::message::{Function, Info};
use trace::read::Image;
use trace::record::Events;
use trace::scan::Scan;

pub use self::account::Account;
pub use self::adder::Adder;
pub use self::blocks::{Block, Blocks};
#[cfg(test)]
pub use self::call_tree::Paths;
pub use self::call_tree::{CallTree, Node, ROOT};
pub use self::curve::{Curve, SERIES};
pub use self::functions::{Timing, Usage};
pub use self::gpu::{Failure, Gpu};
pub use self::growth::Growing;
pub use self::history::{Activity, Cell, History, Part, Selection, Tick};
use self::history::{Journal, Within};
pub use self::ledger::{Ledger, StackRow, Totals};
pub use self::parallel::{MAX_SHARDS, add_up_in_parallel};
pub use self::resident::Resident;
pub use self::slow_calls::{Invocation, KeptValues, SlowCall};
pub use self::stored::lacks_history;
pub use self::tensors::{Reserved, TensorFailure, TensorUse, Tensors};
pub use self::threads::{Thread, pooled};
pub use self::weights::Weights;
use crate::coverage::Coverage;
use crate::stacks::{Stack, Stacks};
use crate::words;

/// The kinds of memory, by their names in JSON.
pub const SPACES: [&str; 5] = ["heap", "mapped", "gpu", "python", "tensor"];
/// Their indices.
const HEAP: usize = 0;
const MAPPED: usize = 1;
const GPU: usize = 2;
const PYTHON: usize = 3;
const TENSOR: usize = 4;
/// This many of them come first, and can be added up. The others lie within those.
pub const OUTER_SPACES: usize = 3;
/// How many of a process's last failures are kept, for GPUs and for tensors.
const MAX_FAILURES: usize = 3;

/// Calls other than successful allocations.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Calls {
    pub frees: u64,
    /// Frees of blocks that were neither allocated nor inherited, as far as the trace knows.
    pub unmatched_frees: u64,
    /// Frees of blocks from before the process was attached to.
    pub earlier_frees: u64,
    pub failures: u64,
}

impl Calls {
    pub fn sum(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().fold(Self::default(), |sum, calls| Self {
            frees: sum.frees.saturating_add(calls.frees),
            unmatched_frees: sum.unmatched_frees.saturating_add(calls.unmatched_frees),
            earlier_frees: sum.earlier_frees.saturating_add(calls.earlier_frees),
            failures: sum.failures.saturating_add(calls.failures),
        })
    }
}

/// A process, through all the programs that it ran.
#[derive(Clone, Serialize, Deserialize)]
pub struct Process {
    /// The last of its images.
    pub image: Image,
    /// 0 as a rule. Otherwise it is the sum of this many ended processes of one program, and its peaks are their highest.
    #[serde(default)]
    pub folded: u64,
    pub calls: Calls,
    pub gpu_calls: Calls,
    /// Only the last few failures are kept.
    pub gpu_failures: VecDeque<Failure>,
    #[serde(default)]
    pub python_calls: Calls,
    #[serde(default)]
    pub tensors: TensorUse,
    /// The largest blocks that it held, if it was killed.
    pub largest_blocks: Vec<Block>,
    /// If it was killed: each thread's open calls, innermost first, with how long they had run.
    pub open_calls: BTreeMap<u32, Vec<(Function, u64)>>,
    /// The thread that got a fatal signal, and where.
    pub crash: Option<(u32, Stack)>,
    pub usage: BTreeMap<Function, Usage>,
    #[serde(default)]
    pub timing: Timing,
    /// Those that have allocated, or have a name.
    #[serde(default)]
    pub threads: Vec<Thread>,
    pub peak_resident_bytes: u64,
    /// Its last reading of RSS.
    pub resident: Option<Resident>,
    /// Its largest reading, if that is larger than the last.
    pub most_resident: Option<Resident>,
    /// Its memory of all kinds together. It is kept only if a budget may need it.
    pub account: Option<Account>,
    /// Its stacks have the summary's numbers.
    #[serde(default)]
    pub scan: Option<Scan>,
}

impl Process {
    fn new(image: Image, account: Option<Account>) -> Self {
        Self {
            image,
            folded: 0,
            calls: Calls::default(),
            gpu_calls: Calls::default(),
            gpu_failures: VecDeque::new(),
            python_calls: Calls::default(),
            tensors: TensorUse::default(),
            largest_blocks: Vec::new(),
            open_calls: BTreeMap::new(),
            crash: None,
            usage: BTreeMap::new(),
            timing: Timing::default(),
            threads: Vec::new(),
            peak_resident_bytes: 0,
            resident: None,
            most_resident: None,
            account,
            scan: None,
        }
    }

    /// Its calls in one of the [`SPACES`], if they are counted there.
    fn calls_in(&mut self, space: &str) -> Option<&mut Calls> {
        match SPACES.iter().position(|&name| name == space)? {
            HEAP => Some(&mut self.calls),
            GPU => Some(&mut self.gpu_calls),
            PYTHON => Some(&mut self.python_calls),
            TENSOR => Some(&mut self.tensors.calls),
            _ => None,
        }
    }

    /// Its ID, for a table.
    pub fn pid_text(&self) -> String {
        if self.folded > 0 { "-".into() } else { self.image.info.pid.to_string() }
    }

    /// One of its threads, with its name if it has one.
    pub fn describe_thread(&self, tid: u32) -> String {
        let name = self.threads.iter().find(|thread| thread.tid == tid).and_then(|thread| thread.name.as_ref());
        format!("thread {tid}{}", name.map(|name| format!(" ({})", words::printable(name))).unwrap_or_default())
    }

    /// How it has ended, or that it has not.
    pub fn state(&self) -> String {
        match self.folded {
            0 if self.image.running => "running".into(),
            0 => words::ending(self.image.ending, self.image.sealed),
            count => format!("{} ended", words::number(count)),
        }
    }
}

impl std::fmt::Display for Process {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.image.info.rank.map_or(Ok(()), |rank| write!(out, "rank {rank}, "))?;
        match &self.image.info.command[..] {
            [program] if self.folded > 0 => {
                write!(
                    out,
                    "one of {} ended processes ({})",
                    words::number(self.folded),
                    String::from_utf8_lossy(program)
                )
            }
            _ => self.image.fmt(out),
        }
    }
}

/// A trace's totals. The names of its fields, and of theirs, are part of the trace format: see `stored`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// In the order in which they began. A ledger refers to a process by its index here.
    pub processes: Vec<Process>,
    pub heap: Ledger,
    /// The program's own mappings.
    pub mapped: Ledger,
    pub gpu: Gpu,
    /// The blocks of Python's own allocator.
    pub python: Ledger,
    pub tensors: Tensors,
    pub curve: Curve,
    /// Fastest first.
    pub growing: Vec<Growing>,
    pub stacks: Stacks,
    pub coverage: Coverage,
    /// Why events may be missing.
    pub gaps: Vec<String>,
    /// Warnings that do not mean missing events.
    pub remarks: Vec<String>,
    pub lost_events: u64,
    /// When the trace began, in nanoseconds since 1970.
    pub wall_ns: u64,
    pub duration_ns: u64,
    /// Whether the run goes on.
    pub running: bool,
    /// Whether these are the figures of an earlier time, because later events have yet to be added.
    pub is_catching_up: bool,
    /// One for each summary of a long run that has gone into this one.
    pub histories: Vec<History>,
    #[serde(skip)]
    journal: Journal,
}

/// Whether an image's program has a name that one of these patterns matches, or there is no pattern.
pub fn runs_any_of(info: &Info, programs: &[glob::Pattern]) -> bool {
    let matches = |name| programs.iter().any(|pattern| pattern.matches(&String::from_utf8_lossy(name)));
    programs.is_empty() || info.program_names().any(matches)
}

/// The warning that a run goes on, with the images that are running.
pub fn running_remark<'a>(running: impl IntoIterator<Item = &'a Image>) -> String {
    let mut running = running.into_iter();
    let who = match (running.next(), running.count()) {
        (None, _) => "the recording is".into(),
        (Some(only), 0) => format!("{only} is"),
        (Some(first), others) => format!("{first} and {} are", words::count(others as u64, "other")),
    };
    format!("{who} still running, so the figures are those so far")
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

    /// The paths of calls in all processes.
    pub fn call_tree(&self) -> CallTree {
        CallTree::sum(self.processes.iter().map(|process| &process.timing.tree))
    }

    /// Whether it has calls, and no allocation or mapping.
    pub fn has_only_calls(&self) -> bool {
        self.processes.iter().any(|process| !process.usage.is_empty())
            && self.spaces().iter().all(|(_, ledger)| ledger.whole().allocations == 0)
    }

    /// The sum over all processes.
    pub fn calls(&self) -> Calls {
        Calls::sum(self.processes.iter().map(|process| process.calls))
    }

    /// Each of the [`SPACES`], with its ledger.
    pub fn spaces(&self) -> [(&'static str, &Ledger); SPACES.len()] {
        let ledgers = [&self.heap, &self.mapped, &self.gpu.all, &self.python, &self.tensors.all];
        std::array::from_fn(|index| (SPACES[index], ledgers[index]))
    }

    /// The ledger of a space, or of a part of it.
    fn ledger_mut(&mut self, space: &str, within: Option<Within>) -> Option<&mut Ledger> {
        match within {
            Some(Within::Gpu(place)) => self.gpu.places.get_mut(&place),
            Some(Within::Tensor(device)) => self.tensors.devices.get_mut(&device),
            None => self.ledgers_mut().nth(SPACES.iter().position(|&name| name == space)?),
        }
    }

    /// Every ledger, with the index of its space, and the part of that which it is for.
    fn pools(&mut self) -> impl Iterator<Item = (usize, Option<Within>, &mut Ledger)> {
        let spaces = [&mut self.heap, &mut self.mapped, &mut self.gpu.all, &mut self.python, &mut self.tensors.all];
        let places = self.gpu.places.iter_mut().map(|(&place, ledger)| (GPU, Some(Within::Gpu(place)), ledger));
        let devices = self.tensors.devices.iter_mut();
        let devices = devices.map(|(&device, ledger)| (TENSOR, Some(Within::Tensor(device)), ledger));
        spaces.into_iter().enumerate().map(|(space, ledger)| (space, None, ledger)).chain(places).chain(devices)
    }

    /// One of those, which is added if it is new.
    #[inline(always)]
    fn pool_mut(&mut self, space: usize, within: Option<Within>) -> &mut Ledger {
        match (within, space) {
            (Some(Within::Gpu(place)), _) => self.gpu.places.entry(place).or_default(),
            (Some(Within::Tensor(device)), _) => self.tensors.devices.entry(device).or_default(),
            (None, HEAP) => &mut self.heap,
            (None, MAPPED) => &mut self.mapped,
            (None, GPU) => &mut self.gpu.all,
            (None, PYTHON) => &mut self.python,
            (None, _) => &mut self.tensors.all,
        }
    }

    /// The ledgers of the [`SPACES`], and then those of their parts.
    fn ledgers_mut(&mut self) -> impl Iterator<Item = &mut Ledger> {
        self.pools().map(|(.., ledger)| ledger)
    }

    /// One more than the highest index of a stack that has allocated anything.
    pub fn stacks_counted(&self) -> usize {
        self.spaces().iter().map(|(_, ledger)| ledger.stacks_counted()).max().unwrap_or(0)
    }

    /// An empty summary, with the reason why it is.
    pub fn of_gap(gap: String) -> Self {
        Self { gaps: vec![gap], ..Self::default() }
    }

    /// How many processes there have been.
    pub fn process_count(&self) -> u64 {
        self.processes.iter().fold(0, |sum, process| process.folded.max(1).saturating_add(sum))
    }

    /// Whether the run has ended, and no event is missing.
    pub fn is_complete(&self) -> bool {
        self.gaps.is_empty() && !self.running
    }

    /// The warning that the run goes on, if it does.
    pub fn running_remark(&self) -> Option<String> {
        let images = self.processes.iter().map(|process| &process.image);
        self.running.then(|| running_remark(images.filter(|image| image.running)))
    }

    /// All that a reader must know to read it rightly.
    pub fn warnings(&self) -> Vec<String> {
        [&self.gaps[..], self.running_remark().as_slice(), &self.remarks, &self.scan_warnings()].concat()
    }

    /// Whether any process recorded this family of events.
    pub fn has_recorded(&self, family: Events) -> bool {
        self.processes.iter().any(|process| process.image.info.has_recorded(family))
    }

    pub fn uses_gpu(&self) -> bool {
        !self.gpu.places.is_empty() || self.processes.iter().any(|process| process.gpu_calls.failures > 0)
    }

    /// The interval of sampling, if the heap's figures are estimates.
    pub fn sample_bytes(&self) -> Option<u64> {
        self.processes.iter().map(|process| process.image.info.sample_bytes).max().filter(|&bytes| bytes > 0)
    }
}
