//! Keeps the summary of a trace up to date while that is written. The terminal view and the server rest on it.
//!
//! Each part of the trace is a `source`. A `snapshot` is their sum at one moment.

mod snapshot;
mod source;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use trace::folder::{Folder, Manifest};
use trace::read::Trace;

pub use self::snapshot::Snapshot;
use self::source::Source;
use crate::formats::Options;
use crate::summary::Summary;
use crate::sums::Sums;
use crate::{Filter, Symbols};

/// How long events may wait to be read, when there are few.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// How often to look for new ranks, and for a new run in the same folder.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
/// How long [`Follower::catch_up`] tries. Prometheus waits ten seconds for an answer.
const CATCH_UP_PATIENCE: Duration = Duration::from_secs(4);

pub struct Follower {
    folder: Folder,
    filter: Filter,
    /// The run that is followed, unless the manifest is damaged.
    run: Option<u64>,
    surveyed: Instant,
    sources: BTreeMap<PathBuf, Source>,
    snapshot: Snapshot,
    /// Whether the snapshot numbers stacks in a way of its own, and not as its only source does.
    is_renumbered: bool,
    /// They stay valid, because a stack keeps its number from one snapshot to the next.
    symbols: Option<Symbols>,
}

fn run_of(folder: &Folder) -> Option<u64> {
    if let Ok(Manifest::Sound { run, .. }) = folder.manifest() { Some(run) } else { None }
}

impl Follower {
    /// Starts at the beginning of a trace. Only the processes and ranks of the `filter` count.
    pub fn open(path: &Path, filter: Filter) -> io::Result<Self> {
        Trace::open_some(path, |_| false)
            .map_err(|error| io::Error::other(format!("cannot read {path:?}: {error}")))?;
        let mut follower = Self::of(Folder::new(path)?, filter);
        follower.survey();
        Ok(follower)
    }

    fn of(folder: Folder, filter: Filter) -> Self {
        Self {
            run: run_of(&folder),
            folder,
            filter,
            surveyed: Instant::now(),
            sources: BTreeMap::new(),
            snapshot: Snapshot::default(),
            is_renumbered: false,
            symbols: None,
        }
    }

    fn survey(&mut self) {
        if run_of(&self.folder).is_some_and(|run| Some(run) != self.run) {
            *self = Self::of(self.folder.clone(), self.filter.clone());
        }
        for part in self.folder.parts() {
            self.sources.entry(part.path().into()).or_insert_with(|| Source::new(&self.folder, part, &self.filter));
        }
        self.surveyed = Instant::now();
    }

    /// Reads some of the new events, and says how long to wait before the next call.
    pub fn advance(&mut self) -> Duration {
        let start = Instant::now();
        if self.surveyed.elapsed() >= SURVEY_INTERVAL {
            self.survey();
        }
        let behind = self.sources.values_mut().map(Source::advance).filter(|&is_behind| is_behind).count();
        if behind > 0 { Duration::ZERO } else { SHORTEST_PAUSE.max(start.elapsed()) }
    }

    /// Reads all events up to now, unless that takes too long.
    pub fn catch_up(&mut self) {
        let start = Instant::now();
        // The first round may have begun earlier.
        for _ in 0..2 {
            while self.advance().is_zero() && start.elapsed() < CATCH_UP_PATIENCE {}
        }
    }

    /// Marks the present moment, so that later snapshots can tell what has been allocated since.
    pub fn mark(&mut self) {
        self.advance();
        self.sources.values_mut().for_each(Source::mark);
    }

    /// Takes a new snapshot.
    pub fn refresh(&mut self) {
        let mut parts = Vec::from_iter(self.sources.values_mut().map(Source::summary));
        parts.retain(|part| !part.processes.is_empty() || !part.is_complete() || part.is_catching_up);
        self.is_renumbered |= parts.len() > 1 || self.sources.values().any(Source::is_read_anew);
        let mut summary = Summary::default();
        if self.is_renumbered {
            summary.stacks = std::mem::take(&mut self.snapshot.summary.stacks);
            summary.add_all(parts);
        } else if let Some(only) = parts.pop() {
            summary = only;
        }
        if run_of(&self.folder).is_none() {
            summary.gaps.push("the trace's manifest is damaged or missing".into());
        }
        self.snapshot = Snapshot::of(summary);
    }

    /// Shows `visit` the last snapshot, with its names.
    pub fn with_sums<T>(&mut self, options: &Options, visit: impl FnOnce(&Snapshot, &Sums<'_>) -> T) -> T {
        let sums = Sums::new(&self.snapshot.summary, options);
        if let Some(symbols) = self.symbols.take() {
            sums.symbols.replace(symbols);
        }
        let result = visit(&self.snapshot, &sums);
        self.symbols = Some(sums.symbols.into_inner());
        result
    }
}
