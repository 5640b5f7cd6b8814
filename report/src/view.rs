//! Narrows a trace to some processes, a thread, a time or a function.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use glob::Pattern;
use protocol::processes::ProcessTable;
use protocol::settings::{Glob, list_events};
use shell_quote::{Bash, QuoteRefExt};
use trace::folder::ImageName;
use trace::message::{Ending, Info};
use trace::read::{Event, Image, OpenError, Trace, What};
use trace::record::{Kind, StackId};

use crate::call_filter::Limits;
use crate::options::Options;
use crate::stacks::{Stack, Stacks};
use crate::summary::{
    Adder, MAX_SHARDS, Part, Summary, add_up_in_parallel, lacks_history, running_remark, runs_any_of,
};
use crate::symbols::{Frames, Search, Symbols};
use crate::thread_filter::ThreadFilter;

/// Which part of a trace to look at. The default is all of it.
///
/// The thread, times and functions select allocations and calls. A free is kept if its allocation was.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub struct Filter {
    pub pids: Vec<u32>,
    pub ranks: Vec<u32>,
    /// One of these must match the file name of the last program that a process ran.
    pub programs: Vec<Pattern>,
    pub thread: Option<ThreadFilter>,
    pub from_ns: Option<u64>,
    /// The trace is treated as if it ended at this time.
    pub to_ns: Option<u64>,
    /// One of these must be on the stack.
    pub functions: Vec<Glob>,
    /// These apply to what the others have let through.
    pub limits: Limits,
}

impl Filter {
    fn has_limits(&self) -> bool {
        self.limits != Limits::default()
    }

    /// Whether it selects events within a process, and not only whole processes.
    fn selects_events(&self) -> bool {
        self.thread.is_some() || self.from_ns.or(self.to_ns).is_some() || !self.functions.is_empty()
    }

    pub(crate) fn has_process(&self, info: &Info) -> bool {
        (self.pids.is_empty() || self.pids.contains(&info.pid))
            && (self.ranks.is_empty() || info.rank.is_some_and(|rank| self.ranks.contains(&rank)))
            && runs_any_of(info, &self.programs)
    }

    /// The options that ask for it, each with its value as a shell takes it.
    pub(crate) fn arguments(&self) -> Vec<(&'static str, String)> {
        fn each<T: ToString>(flag: &'static str, values: impl IntoIterator<Item = T>) -> Vec<(&'static str, String)> {
            values.into_iter().map(|value| (flag, value.to_string().quoted(Bash))).collect()
        }
        let Limits { not_functions, call_depth, min_duration_ns, events } = &self.limits;
        let time = |ns: u64| format!("{ns}ns");
        [
            each("--process", &self.programs),
            each("--rank", &self.ranks),
            each("--pid", &self.pids),
            each("--thread", &self.thread),
            each("-F", &self.functions),
            each("-N", not_functions),
            each("--call-depth", Some(call_depth).filter(|&&depth| depth > 0)),
            each("--min-duration", Some(*min_duration_ns).filter(|&ns| ns > 0).map(time)),
            each("--events", events.map(list_events)),
            each("--from", self.from_ns.map(time)),
            each("--to", self.to_ns.map(time)),
        ]
        .concat()
    }

    fn selects_processes(&self) -> bool {
        !(self.pids.is_empty() && self.ranks.is_empty() && self.programs.is_empty())
    }

    /// Those of the `images` that are of its processes. One that ends in an exec goes with the one after it.
    fn images_among(&self, images: &[Image]) -> BTreeSet<ImageName> {
        let mut in_order = Vec::from_iter(images);
        in_order.sort_by_key(|image| image.start_ns);
        let mut successors = HashMap::default();
        let has = |image: &&Image| {
            let process = (image.name.space, image.name.pid);
            let inherited = successors.remove(&process).filter(|_| image.ending == Ending::Exec);
            let is_wanted = inherited.unwrap_or_else(|| self.has_process(&image.info));
            successors.extend((!image.info.forked).then_some((process, is_wanted)));
            is_wanted
        };
        in_order.into_iter().rev().filter(has).map(|image| image.name).collect()
    }

    /// Whether an event is of the filter's thread, and not before its start.
    pub(crate) fn covers(&self, event: &Event<'_>) -> bool {
        self.thread.as_ref().is_none_or(|threads| threads.has(event)) && event.time_ns >= self.from_ns.unwrap_or(0)
    }

    fn matches_function(&self, function: &str) -> bool {
        self.functions
            .iter()
            .any(|glob| glob.matches(function) || glob.matches(function.split('(').next().unwrap_or(function)))
    }
}

/// Applies a filter's thread, times and functions to events.
struct EventFilter<'a> {
    filter: &'a Filter,
    stacks: Stacks,
    symbols: Symbols,
    /// Whether each stack has one of the functions on it.
    verdicts: HashMap<Stack, bool>,
    /// The image, kind of allocation and address of each live block that has passed.
    blocks: HashSet<(usize, u8, u64)>,
    /// For each track, whether each of its open calls has passed.
    calls: HashMap<usize, Vec<bool>>,
    has_passed_any: bool,
}

impl EventFilter<'_> {
    fn picks(&mut self, event: &Event<'_>, stack: StackId) -> bool {
        let stack = self.stacks.find(event.image, stack);
        let filter = self.filter;
        let judge = || {
            let frames = self.symbols.of_sites(&self.stacks, self.stacks.sites(stack));
            frames.iter().any(|frame| filter.matches_function(&frame.function))
        };
        let picks =
            filter.covers(event) && (filter.functions.is_empty() || *self.verdicts.entry(stack).or_insert_with(judge));
        self.has_passed_any |= picks;
        picks
    }

    fn picks_block(&mut self, event: &Event<'_>, kind: Kind, address: u64, stack: StackId) -> bool {
        let is_picked = self.picks(event, stack);
        if is_picked {
            self.blocks.insert((event.image, kind as u8, address));
        }
        is_picked
    }

    fn passes(&mut self, event: &Event<'_>) -> bool {
        let is_over = self.filter.to_ns.is_some_and(|to_ns| event.time_ns > to_ns);
        self.stacks.observe(event);
        match event.what {
            What::Enter { callee, .. } => {
                let open = self.calls.entry(event.track).or_default();
                let is_named = self.filter.functions.is_empty()
                    || open.last() == Some(&true)
                    || self.filter.matches_function(&callee.function.name);
                open.push(!is_over && self.filter.covers(event) && is_named);
                self.has_passed_any |= open[open.len() - 1];
                open[open.len() - 1]
            }
            What::Leave { .. } => self.calls.get_mut(&event.track).and_then(Vec::pop) == Some(true),
            What::OffCpu(1..) => self.calls.get(&event.track).and_then(|open| open.last()) == Some(&true),
            What::End | What::OffCpu(0) => true,
            // A reading of RSS, or a scan, is of the whole process, so it says nothing about a part.
            What::Residency(_) | What::Scan(_) => {
                !is_over
                    && self.filter.thread.is_none()
                    && self.filter.functions.is_empty()
                    && self.filter.from_ns.is_none()
            }
            _ if is_over => false,
            What::Alloc { address, stack, .. } => self.picks_block(event, Kind::Alloc, address, stack),
            What::Free { address, .. } => self.blocks.remove(&(event.image, Kind::Alloc as u8, address)),
            What::PythonAlloc { address, stack, .. } => self.picks_block(event, Kind::PythonAlloc, address, stack),
            What::PythonFree { address, .. } => self.blocks.remove(&(event.image, Kind::PythonAlloc as u8, address)),
            What::Tensor { kind: Kind::TensorFree, storage: &[address, ..], .. } => {
                self.blocks.remove(&(event.image, Kind::TensorAlloc as u8, address))
            }
            What::Tensor { kind, storage: &[address, ..], stack, .. } => self.picks_block(event, kind, address, stack),
            What::Gpu { kind: Kind::GpuFree, .. } => true,
            What::AllocFailed { stack, .. } | What::Map { stack, .. } | What::Gpu { stack, .. } => {
                self.picks(event, stack)
            }
            _ => true,
        }
    }
}

/// An event as it is in a trace that ends at `end_ns`.
fn cut_off<'a>(event: &Event<'a>, end_ns: u64) -> Event<'a> {
    let what = match event.what {
        What::OffCpu(nanoseconds) => What::OffCpu(nanoseconds.saturating_sub(event.time_ns.saturating_sub(end_ns))),
        other => other,
    };
    Event { time_ns: event.time_ns.min(end_ns), what, ..*event }
}

/// What a replay has to say besides its events.
pub(crate) struct Warnings {
    /// Why events may be missing.
    pub gaps: Vec<String>,
    /// The warnings that do not mean missing events.
    pub remarks: Vec<String>,
}

/// A trace, through a filter.
pub struct View {
    pub(crate) trace: Trace,
    pub(crate) filter: Filter,
    pub(crate) path: PathBuf,
}

impl View {
    /// Opens the trace in a folder.
    pub fn open(path: &Path, filter: Filter) -> Result<Self, OpenError> {
        Ok(Self::of(Trace::open(path)?, path, filter))
    }

    /// Narrows a trace that has been opened from the folder `path`.
    pub fn of(mut trace: Trace, path: &Path, mut filter: Filter) -> Self {
        let wanted = filter.images_among(trace.images());
        trace.retain(|image| wanted.contains(&image.name));
        trace.restrict(filter.limits.families());
        if trace.images().iter().any(|image| !image.sealed) {
            let mut processes = ProcessTable::default();
            trace.find_running(|name| processes.writer_of(name).is_some());
        }
        filter.thread.iter_mut().for_each(|threads| threads.look_in(&trace));
        Self { trace, filter, path: path.into() }
    }

    /// How many words of records have been read, and how many there are.
    pub fn progress(&self) -> (u64, u64) {
        self.trace.progress()
    }

    /// Why the view cannot be shown: the trace has only totals, and the format (`needs_events`), the filter or the budget
    /// needs more.
    pub fn obstacle(&self, needs_events: bool, options: &Options) -> Option<String> {
        let Filter { pids, programs, thread, from_ns, to_ns, functions, .. } = &self.filter;
        let is_timed = from_ns.or(*to_ns).is_some();
        let totals = self.trace.totals();
        let lack = if needs_events {
            "no events to list"
        } else if thread.is_some() || !functions.is_empty() || self.filter.has_limits() {
            "can be narrowed only by time and process"
        } else if is_timed && options.budget.is_set() {
            "a budget can be checked only for the whole time"
        } else if (is_timed || !pids.is_empty() || !programs.is_empty())
            && totals.iter().any(|path| lacks_history(path))
        {
            "those of an earlier release cannot be narrowed"
        } else {
            return None;
        };
        (!totals.is_empty()).then(|| format!("it has totals, by --aggregate or because it grew too large, and {lack}"))
    }

    /// Whether its filter lets everything through.
    pub(crate) fn is_all(&self) -> bool {
        !(self.filter.selects_processes() || self.filter.selects_events() || self.filter.has_limits())
    }

    pub(crate) fn images(&self) -> &[Image] {
        self.trace.images()
    }

    /// Shows `visit` the events that pass the filter.
    pub(crate) fn replay<E>(
        &self,
        search: &Search,
        visit: &mut dyn FnMut(&Event<'_>) -> Result<(), E>,
    ) -> Result<Warnings, E> {
        let mut warnings = self.replay_filtered(search, visit)?;
        warnings.remarks.extend(self.running_remark());
        Ok(warnings)
    }

    /// The warning that some of its images are still being recorded, if any is.
    pub(crate) fn running_remark(&self) -> Option<String> {
        let mut running = self.images().iter().filter(|image| image.running).peekable();
        running.peek().is_some().then(|| running_remark(running))
    }

    fn replay_filtered<E>(
        &self,
        search: &Search,
        visit: &mut dyn FnMut(&Event<'_>) -> Result<(), E>,
    ) -> Result<Warnings, E> {
        if !self.filter.has_limits() {
            return self.replay_selected(search, visit);
        }
        self.filter.limits.apply(&mut |visit| self.replay_selected(search, visit), visit)
    }

    /// Shows `visit` the events of the filter's thread, times and functions.
    fn replay_selected<E>(
        &self,
        search: &Search,
        visit: &mut dyn FnMut(&Event<'_>) -> Result<(), E>,
    ) -> Result<Warnings, E> {
        if !self.filter.selects_events() {
            return Ok(Warnings { gaps: self.trace.replay(visit)?, remarks: self.remarks() });
        }
        let mut event_filter = EventFilter {
            filter: &self.filter,
            stacks: Stacks::default(),
            symbols: Symbols::new(search, Frames::Mixed),
            verdicts: HashMap::default(),
            blocks: HashSet::default(),
            calls: HashMap::default(),
            has_passed_any: false,
        };
        let end_ns = self.filter.to_ns.unwrap_or(u64::MAX);
        let gaps = self
            .trace
            .replay(|event| if event_filter.passes(event) { visit(&cut_off(event, end_ns)) } else { Ok(()) })?;
        let nothing = (!event_filter.has_passed_any && self.trace.totals().is_empty())
            .then(|| "no allocation or call is of that thread, time and function".to_owned());
        Ok(Warnings { gaps, remarks: self.remarks().into_iter().chain(nothing).collect() })
    }

    fn missed_remark(&self) -> Option<String> {
        let what = if self.filter.programs.is_empty() { "has that ID and rank" } else { "ran a program of that name" };
        self.filter.selects_processes().then(|| format!("no process {what}"))
    }

    pub(crate) fn remarks(&self) -> Vec<String> {
        let missed = self.missed_remark().filter(|_| self.images().is_empty() && self.trace.totals().is_empty());
        self.trace.remarks().iter().cloned().chain(missed).collect()
    }

    pub(crate) fn summary(&self, options: &Options) -> Summary {
        let is_whole = !self.filter.selects_events() && !self.filter.has_limits() && self.trace.totals().is_empty();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        match &self.trace.split(if is_whole { cores.min(MAX_SHARDS) } else { 1 })[..] {
            [_] => self.summary_by(Adder::new(options.budget.is_set()), options),
            groups => add_up_in_parallel(&self.trace, groups, options.budget.is_set(), self.remarks()),
        }
    }

    /// The summary, with a history to select from.
    pub(crate) fn summary_with_history(&self, options: &Options) -> Summary {
        let adder = Adder::new(options.budget.is_set());
        let span_ns = self.filter.from_ns.unwrap_or(0)..self.trace.end_ns().min(self.filter.to_ns.unwrap_or(u64::MAX));
        let adder =
            if self.trace.totals().is_empty() { adder.with_equal_periods(span_ns) } else { adder.with_history() };
        self.summary_by(adder, options)
    }

    pub(crate) fn summary_by(&self, adder: Adder, options: &Options) -> Summary {
        let mut adder = adder.ending_at(self.filter.to_ns);
        let images = self.images();
        let Ok(Warnings { gaps, remarks }) = if self.filter.selects_events() || self.filter.has_limits() {
            self.replay_filtered(&options.search, &mut |event| {
                adder.add(images, event);
                Ok::<_, Infallible>(())
            })
        } else {
            self.trace
                .replay(
                    #[inline(always)]
                    |event| {
                        adder.add(images, event);
                        Ok(())
                    },
                )
                .map(|gaps| Warnings { gaps, remarks: self.remarks() })
        };
        let mut summary = adder.finish(images, gaps, remarks);
        for process in summary.processes.iter_mut().filter(|_| self.filter.selects_events()) {
            process.image.info.wants_scan &= process.scan.is_some();
        }
        if !self.trace.totals().is_empty() {
            let Filter { pids, ranks, programs, from_ns, to_ns, .. } = &self.filter;
            summary.histories.retain(|_| !images.is_empty());
            summary.add_files(self.trace.totals(), &Part { pids, ranks, programs, from_ns: *from_ns, to_ns: *to_ns });
            summary.remarks.extend(self.missed_remark().filter(|_| summary.processes.is_empty()));
            if !self.filter.selects_processes() {
                summary
                    .remarks
                    .extend(self.trace.missing_ranks(summary.processes.iter().map(|process| &process.image)));
            }
        }
        summary
    }
}
