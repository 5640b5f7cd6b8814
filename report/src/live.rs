//! What a launcher does with a trace while its program runs, and at the end.

use std::any::Any;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use protocol::notice::{self, Notice};
use trace::folder::{Folder, Place, mark_request};
use trace::read::{Tail, Trace};

use crate::formats::brief;
use crate::model::prose::describe;
use crate::options::Options;
use crate::summary::{Adder, Summary};
use crate::sums::Sums;
use crate::symbols::Symbols;
use crate::words::{elapsed, size};
use crate::{Filter, Tally, View};

/// The totals are written this often, unless that would take more than a `STORING_SHARE` of the time.
const STORING_INTERVAL: Duration = Duration::from_secs(1);
const STORING_SHARE: u32 = 50;

/// Why a trace gives up its events for totals.
#[derive(Clone, Copy)]
pub enum Overflow {
    /// It is near this `--max-trace`.
    MaxTrace(u64),
    /// Its disk has only this many bytes free.
    Disk(u64),
}

/// Adds a run's events up as they come, and keeps only the totals.
pub struct Aggregator {
    adder: Adder,
    path: PathBuf,
    /// The file that was written last. Its lock tells readers that more will come.
    stored: Option<File>,
    due: Instant,
    remarks: Vec<String>,
    is_catching_up: bool,
}

impl Aggregator {
    /// An aggregator that stores its totals in this file.
    pub fn new(path: PathBuf) -> Self {
        let adder = Adder::for_long_run();
        Self { adder, path, stored: None, due: Instant::now(), remarks: Vec::new(), is_catching_up: false }
    }

    /// Counts an event.
    #[inline(always)]
    pub fn add(&mut self, images: &[trace::read::Image], event: &trace::read::Event<'_>) {
        self.adder.add(images, event);
    }

    /// Has the totals say that they take the place of events, from this far into the run. Until
    /// [`Self::finish_catching_up`], they also say that they are of an earlier time.
    pub fn replace_events(&mut self, overflow: Overflow, after: Duration) {
        let cause = match overflow {
            Overflow::MaxTrace(bytes) => format!("the trace neared its --max-trace of {}", size(bytes)),
            Overflow::Disk(bytes) => format!("the trace's disk was nearly full, with {} free", size(bytes)),
        };
        let after = elapsed(after.as_nanos() as u64);
        self.remarks.push(format!(
            "after {after} {cause}, so it has the whole run's totals for each call stack, and no events"
        ));
        self.is_catching_up = true;
    }

    /// Notes that the events from before [`Self::replace_events`] have all been added.
    pub fn finish_catching_up(&mut self) {
        self.is_catching_up = false;
        self.due = Instant::now();
    }

    /// Has the totals say that the trace has been larger than this `--max-trace` all the same.
    pub fn note_excess(&mut self, max_bytes: u64) {
        let remark =
            format!("the totals and the threads' rings alone took more than the --max-trace of {}", size(max_bytes));
        if !self.remarks.contains(&remark) {
            self.remarks.push(remark);
        }
    }

    fn summary(&mut self, tail: &Tail, more_may_come: bool) -> Summary {
        let mut summary = self.adder.so_far(tail, |_| more_may_come);
        summary.remarks.extend(self.remarks.iter().cloned());
        summary
    }

    fn write(&mut self, summary: &Summary, start: Instant) -> io::Result<()> {
        let stored = summary.store(&self.path).map(|file| self.stored = Some(file));
        self.due = Instant::now() + STORING_INTERVAL.max(start.elapsed() * STORING_SHARE);
        stored
    }

    /// Writes the totals of a run that goes on, if that is due or a viewer has asked for a mark.
    pub fn keep_up(&mut self, tail: &Tail) -> io::Result<()> {
        let start = Instant::now();
        if std::fs::remove_file(mark_request(&self.path)).is_ok() {
            self.adder.mark(tail);
        } else if start < self.due {
            return Ok(());
        }
        let mut summary = self.summary(tail, true);
        summary.running = true;
        summary.is_catching_up = self.is_catching_up;
        summary.remarks.extend(self.is_catching_up.then(|| "the launcher has yet to add up the later events".into()));
        let written = self.write(&summary, start);
        if summary.processes.is_empty() {
            self.due = Instant::now() + STORING_INTERVAL / 10;
        }
        written
    }

    /// Writes the totals of a tail that has shown all events so far.
    pub fn store(&mut self, tail: &Tail, more_may_come: bool) -> io::Result<()> {
        let start = Instant::now();
        let summary = self.summary(tail, more_may_come);
        self.write(&summary, start)
    }
}

/// Formats the backtraces that signal handlers hand to the launcher.
#[derive(Default)]
pub struct Printer {
    symbols: Symbols,
}

impl Printer {
    /// The text of a notice from a run that is recorded into `folder`, or added up by an aggregator.
    pub fn text(&mut self, notice: &Notice, folder: &Folder, totals: Option<(&mut Aggregator, &Tail)>) -> String {
        let options = Options::default();
        let space = Place::here().space;
        let summary = notice.sum_up.and_then(|pid| match totals {
            Some((aggregator, tail)) => Some(aggregator.summary(tail, true)),
            None => {
                let trace = Trace::open_some(folder.path(), |name| (name.space, name.pid) == (space, pid)).ok()?;
                Some(View::of(trace, folder.path(), Filter::default()).summary(&options))
            }
        });
        let held = summary.map(|summary| brief::memory(&Sums::new(&summary, &options))).unwrap_or_default();
        let name = |notice::Frame { module, address, .. }: &notice::Frame| {
            let offset = address.wrapping_sub(module.as_ref().map_or(0, |module| module.bias));
            self.symbols.look_up(module.as_ref(), offset).iter().map(describe).collect()
        };
        notice.text(name, &held)
    }
}

/// What a launcher prints when its program has ended.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Epilogue {
    pub lines: Vec<String>,
    pub warnings: Vec<String>,
    pub verdict: crate::Verdict,
    /// What it was made from. Freeing that takes long, and a process that is about to exit need not.
    pub memory: Option<Box<dyn Any>>,
}

/// Summarises a run, unless `quiet`, and checks its budget. The names of its functions are saved in the folder `keep_in`.
pub fn epilogue(view: &View, options: &Options, quiet: bool, keep_in: Option<&Path>, tally: Option<Tally>) -> Epilogue {
    let keep = |stacks: &crate::stacks::Stacks| {
        keep_in.map(|folder| crate::symbols::kept::keep(stacks, &options.search, folder))
    };
    let wants_scan = view.images().iter().any(|image| image.info.wants_scan);
    if quiet && !options.budget.is_set() && !wants_scan && view.trace.totals().is_empty() {
        // No totals are needed, so read only the first ring of each image, which has the messages and the stacks' addresses.
        let mut own = Summary::default();
        let gaps = view.trace.check(|event| {
            own.coverage.observe(&view.images()[event.image], &event.what);
            own.stacks.observe_addresses(event);
        });
        keep(&own.stacks);
        return Epilogue {
            warnings: [
                gaps,
                Vec::from_iter(view.running_remark()),
                view.remarks(),
                own.coverage.warnings(view.images()),
            ]
            .concat(),
            ..Epilogue::default()
        };
    }
    let summary = tally.and_then(|tally| tally.finish(view)).unwrap_or_else(|| view.summary(options));
    let sums = Sums::new(&summary, options);
    keep(&summary.stacks);
    let lines = if quiet { Vec::new() } else { brief::lines(&sums) };
    let verdict = options.budget.judge(&sums);
    Epilogue { lines, verdict, warnings: summary.warnings(), memory: Some(Box::new(summary)) }
}
