//! What a launcher does with a trace while its program runs, and at the end.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use protocol::notice::{self, Notice};
use trace::folder::{Folder, Place};
use trace::read::{Tail, Trace};

use crate::formats::brief;
use crate::model::prose::describe;
use crate::options::Options;
use crate::summary::{Adder, Summary};
use crate::sums::Sums;
use crate::symbols::Symbols;
use crate::{Filter, View};

/// Adds a run's events up as they come, and keeps only the totals.
pub struct Aggregator {
    adder: Adder,
    path: PathBuf,
    due: Instant,
}

impl Aggregator {
    /// An aggregator that stores its totals in this file.
    pub fn new(path: PathBuf) -> Self {
        Self { adder: Adder::new(true), path, due: Instant::now() }
    }

    /// Counts an event.
    #[inline(always)]
    pub fn add(&mut self, images: &[trace::read::Image], event: &trace::read::Event<'_>) {
        self.adder.add(images, event);
    }

    fn summary(&mut self, tail: &Tail) -> Summary {
        self.adder.so_far(tail.images(), tail.gaps(), tail.remarks())
    }

    /// Writes the totals if the run `is_over`, and from time to time before, in case the launcher is killed.
    pub fn store(&mut self, tail: &Tail, is_over: bool) -> io::Result<()> {
        let start = Instant::now();
        if is_over || start >= self.due {
            let mut summary = self.summary(tail);
            summary.gaps.extend((!is_over).then(|| "the run is still going on, or its launcher was killed".into()));
            let stored = summary.store(&self.path);
            self.due = Instant::now() + Duration::from_secs(1).max(start.elapsed() * 50);
            return stored;
        }
        Ok(())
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
            Some((aggregator, tail)) => Some(aggregator.summary(tail)),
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
}

/// Summarises a run, unless `quiet`, and checks its budget. The names of its functions are saved in the folder `keep_in`.
pub fn epilogue(view: &View, options: &Options, quiet: bool, keep_in: Option<&Path>) -> Epilogue {
    let keep = |stacks: &crate::stacks::Stacks| keep_in.map(|folder| crate::symbols::kept::keep(stacks, folder));
    if quiet && !options.budget.is_set() && view.trace.totals().is_empty() {
        // No totals are needed, so read only the first ring of each image, which has the stacks and messages.
        let mut own = Summary::default();
        let gaps = view.trace.check(|event| {
            own.coverage.observe(&view.images()[event.image], &event.what);
            own.stacks.observe(event);
        });
        keep(&own.stacks);
        return Epilogue {
            warnings: [gaps, view.remarks(), own.coverage.warnings(view.images())].concat(),
            ..Epilogue::default()
        };
    }
    let summary = view.summary(options);
    let sums = Sums::new(&summary, options);
    keep(&summary.stacks);
    let lines = if quiet { Vec::new() } else { brief::lines(&sums) };
    Epilogue { lines, verdict: options.budget.judge(&sums), warnings: [&summary.gaps[..], &summary.remarks].concat() }
}
