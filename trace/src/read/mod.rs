//! Reads a trace back as events in time order. Every byte is checked; whatever is damaged or
//! missing becomes a warning, and the rest is still read.
//!
//! `scan` finds the chunks of a file, `index` sorts them into rings, `timeline` turns stamps into
//! times, `fetch` decodes them, `merge` interleaves the rings, `dispatch` makes events of the records, and
//! `calls` pairs exits with entries. [`Trace`] feeds the merge a whole trace at once, and [`Tail`] one that is growing.
//! `execs` finds the programs that ran untraced, and `reclaim` frees the disk space of what a tail has consumed.

mod calls;
mod dispatch;
mod event;
mod execs;
mod fetch;
mod index;
mod merge;
mod ranks;
mod reading;
mod reclaim;
mod scan;
mod tail;
mod timeline;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

pub use self::dispatch::Gaps;
pub use self::event::{Callee, Event, Leaving, Mark, Operands, Parsed, What, last_records};
use self::fetch::Fetcher;
pub use self::index::Image;
use self::merge::{End, Limit, Merge};
pub use self::ranks::keep_innermost_ranks;
pub use self::tail::Tail;
use crate::FORMAT_VERSION;
use crate::folder::{Folder, ImageName, Manifest};
use crate::record::Events;

/// Beginning and ending an image takes about as long as reading this many words of records.
const IMAGE_WORDS: u64 = 4096;

/// Why a path cannot be read as a trace.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum OpenError {
    /// It is a file, or a folder of something else.
    #[error("it is not a trace: a trace is a folder that inject-run or libagent.so made")]
    NotATrace,
    /// A later release wrote it.
    #[error("it has trace format {0}, and this release reads up to format {FORMAT_VERSION}: upgrade inject")]
    Newer(u16),
    /// A system call failed.
    #[error(transparent)]
    System(Errno),
}

fn index_in_parallel(names: &[(&Folder, ImageName)]) -> Vec<Result<index::Indexed, OpenError>> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let read =
        |names: &[(&Folder, ImageName)]| Vec::from_iter(names.iter().map(|&(part, name)| index::read(part, name)));
    std::thread::scope(|scope| {
        let mut parts = names.chunks(names.len().div_ceil(threads).max(1));
        let first = parts.next().unwrap_or_default();
        let workers = Vec::from_iter(parts.map(|part| scope.spawn(move || read(part))));
        let mut indexed = read(first);
        indexed.extend(workers.into_iter().flat_map(|worker| worker.join().expect("indexing does not panic")));
        indexed
    })
}

/// A trace, indexed and ready to be replayed.
pub struct Trace {
    images: Vec<Image>,
    sources: Vec<index::Source>,
    /// Why events may be missing: in the named image, or in the trace as a whole.
    warnings: Vec<(Option<ImageName>, String)>,
    remarks: Vec<String>,
    totals: Vec<PathBuf>,
    /// Whether only one rank's part of a job's trace was opened.
    is_part: bool,
    words_read: Arc<AtomicU64>,
}

impl Trace {
    /// Indexes the trace in a folder.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        Self::open_some(path, |_| true)
    }

    /// Indexes those of its images that are `wanted`.
    pub fn open_some(path: &Path, wanted: impl Fn(&ImageName) -> bool) -> Result<Self, OpenError> {
        let folder = Folder::new(path).map_err(OpenError::System)?;
        Self::open_parts(&folder, &folder.parts(), wanted)
    }

    /// Indexes the `wanted` images of some of a folder's [parts](Folder::parts).
    pub fn open_parts(
        folder: &Folder,
        parts: &[Folder],
        wanted: impl Fn(&ImageName) -> bool,
    ) -> Result<Self, OpenError> {
        let manifest = folder.manifest();
        let mut names = Vec::new();
        let mut warnings = Vec::new();
        for part in parts {
            match part.images() {
                Ok(_) if part.has_late_totals() => {}
                Ok(images) => names.extend(images.into_iter().map(|name| (part, name))),
                Err(error) if part.path() != folder.path() => {
                    warnings.push((None, format!("{:?} cannot be read: {error}", part.path())));
                }
                Err(Errno::NOTDIR) => return Err(OpenError::NotATrace),
                Err(error) => return Err(OpenError::System(error)),
            }
        }
        let totals = Vec::from_iter(parts.iter().flat_map(Folder::totals));
        match manifest {
            Ok(Manifest::Sound { version, .. }) if version > FORMAT_VERSION => return Err(OpenError::Newer(version)),
            Ok(Manifest::Sound { .. }) => {}
            Ok(Manifest::Foreign) | Err(_) if names.is_empty() => return Err(OpenError::NotATrace),
            _ => warnings.push((None, "the trace's manifest is damaged or missing".into())),
        }
        if names.is_empty() && totals.is_empty() {
            warnings.push((None, "no process was recorded".into()));
        }
        names.retain(|(_, name)| wanted(name));
        let mut images = Vec::new();
        let mut sources = Vec::new();
        for indexed in index_in_parallel(&names) {
            let index::Indexed { image, source, warnings: gaps } = indexed?;
            warnings.extend(gaps.into_iter().map(|gap| (Some(image.name), gap)));
            images.push(image);
            sources.push(source);
        }
        let mut rest = images.iter_mut();
        for of_one_part in names.chunk_by(|(one, _), (next, _)| one.path() == next.path()) {
            keep_innermost_ranks(rest.by_ref().take(of_one_part.len()));
        }
        let remarks = timeline::calibrate(&mut images, &mut sources).into_iter().collect();
        let is_part = folder.is_part();
        let mut trace = Self { images, sources, warnings, remarks, totals, is_part, words_read: Arc::default() };
        if trace.totals.is_empty() {
            trace.remarks.extend(trace.missing_ranks(trace.images.iter()));
        }
        Ok(trace)
    }

    /// A remark, if the trace's job has more ranks than these images have. Unless the trace has [totals](Self::totals),
    /// that is among its [remarks](Self::remarks) already.
    pub fn missing_ranks<'a>(&self, images: impl Iterator<Item = &'a Image> + Clone) -> Option<String> {
        ranks::missing(images).filter(|_| !self.is_part)
    }

    /// About when its last event is, unless that is of an image without a seal.
    pub fn end_ns(&self) -> u64 {
        let ends = self.sources.iter().map(|source| timeline::nanoseconds(source.scale.fine(source.latest.stamp)));
        ends.max().unwrap_or(0)
    }

    /// Leaves out the records of the images that are not `wanted`. Times stay as they are.
    pub fn retain(&mut self, wanted: impl Fn(&Image) -> bool) {
        let all = std::mem::take(&mut self.images).into_iter().zip(std::mem::take(&mut self.sources));
        let (kept, dropped): (Vec<_>, Vec<_>) = all.partition(|(image, _)| wanted(image));
        self.warnings.retain(|(name, _)| dropped.iter().all(|(image, _)| Some(image.name) != *name));
        (self.images, self.sources) = kept.into_iter().unzip();
    }

    /// Asks `is_running` about each image that has no seal. One that is running lacks no events for that.
    pub fn find_running(&mut self, mut is_running: impl FnMut(ImageName) -> bool) {
        for (image, source) in self.images.iter_mut().zip(&self.sources).filter(|(image, _)| !image.sealed) {
            // An image that has been sealed since it was indexed was running then.
            if is_running(image.name) || source.has_lost_its_rings() {
                image.running = true;
                let unsealed = (Some(image.name), image.unsealed_warning());
                self.warnings.retain(|warning| *warning != unsealed);
            }
        }
    }

    /// Makes its images say that they have recorded no family of events but these.
    pub fn restrict(&mut self, families: Events) {
        self.images.iter_mut().for_each(|image| image.info.events &= families.0);
    }

    /// Whether all its images are sealed, and indexing them has shown nothing amiss.
    pub fn seems_whole(&self) -> bool {
        self.warnings.is_empty() && self.images.iter().all(|image| image.sealed)
    }

    /// Warnings that do not mean missing events.
    pub fn remarks(&self) -> &[String] {
        &self.remarks
    }

    /// The files in which launchers have added events up, in place of keeping them.
    pub fn totals(&self) -> &[PathBuf] {
        &self.totals
    }

    /// How many words of records have been replayed, and how many there are.
    pub fn progress(&self) -> (u64, u64) {
        (self.words_read.load(Relaxed), self.sources.iter().map(index::Source::words).sum())
    }

    /// Its images. Those of one process ID are adjacent, in the order in which they ran.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// Shows every event to `visit`, in time order, until that fails. Returns the reasons why events
    /// may be missing; there are none if the trace is complete.
    pub fn replay<E>(&self, visit: impl FnMut(&Event<'_>) -> Result<(), E>) -> Result<Vec<String>, E> {
        Ok(self.gaps([self.replay_rings(0..self.images.len(), usize::MAX, visit)?]))
    }

    fn rings(&self) -> usize {
        self.sources.iter().map(|source| source.rings.len()).sum()
    }

    /// Deals the indices of its images out into groups that take about equally long to read, and together keep this many `cores`
    /// busy. The images of one process ID stay together. There is one group if a second would have little to do, or if an
    /// image has no end.
    pub fn split(&self, cores: usize) -> Vec<Vec<usize>> {
        // A replay that reads ahead has a second thread for that.
        let count = if fetch::read_ahead_in(self.rings()) > 0 { cores / 2 } else { cores };
        let weigh = |index: usize| IMAGE_WORDS + self.sources[index].words();
        let mut processes = BTreeMap::<_, (u64, Vec<usize>)>::new();
        for (index, image) in self.images.iter().enumerate() {
            let (words, indices) = processes.entry((image.name.space, image.name.pid)).or_default();
            *words += weigh(index);
            indices.push(index);
        }
        let mut processes = Vec::from_iter(processes.into_values());
        processes.sort_by_key(|&(words, _)| Reverse(words));
        let all_words: u64 = processes.iter().map(|(words, _)| words).sum();
        let is_spread = processes.first().is_some_and(|&(most, _)| most <= all_words / 8 * 7);
        let count = if is_spread && self.images.iter().all(|image| image.sealed) { count } else { 1 };
        let mut groups = vec![(0, Vec::new()); count.min(processes.len()).max(1)];
        for (words, indices) in processes {
            let lightest = groups.iter_mut().min_by_key(|group| group.0).expect("there is a group");
            lightest.0 += words;
            lightest.1.extend(indices);
        }
        groups.into_iter().map(|(_, indices)| indices).collect()
    }

    /// [`Self::replay`] for one of the groups of a [split](Self::split).
    pub fn replay_group<E>(&self, group: &[usize], visit: impl FnMut(&Event<'_>) -> Result<(), E>) -> Result<Gaps, E> {
        self.replay_rings(group.iter().copied(), usize::MAX, visit)
    }

    /// The reasons why events may be missing, from what the replays of all its groups have found.
    pub fn gaps(&self, found: impl IntoIterator<Item = Gaps>) -> Vec<String> {
        let mut all = Gaps::default();
        all.warnings.extend(self.warnings.iter().map(|(_, warning)| warning.clone()));
        found.into_iter().for_each(|more| all.append(more));
        all.into_warnings(&self.images, self.images.iter().any(|image| image.running).then_some(0))
    }

    /// The reasons why events may be missing, as far as they show without decoding every event. `visit` is
    /// shown the events about modules and hooks.
    pub fn check(&self, mut visit: impl FnMut(&Event<'_>)) -> Vec<String> {
        // An image's messages are all in its first ring.
        let Ok(found) = self.replay_rings(0..self.images.len(), 1, |event| {
            visit(event);
            Ok::<_, Infallible>(())
        });
        self.gaps([found])
    }

    /// Replays the first `rings` rings of the images with these indices.
    fn replay_rings<E>(
        &self,
        indices: impl Iterator<Item = usize>,
        rings: usize,
        visit: impl FnMut(&Event<'_>) -> Result<(), E>,
    ) -> Result<Gaps, E> {
        let mut merge = Merge::default();
        for (index, source) in indices.map(|index| (index, &self.sources[index])) {
            let input = merge.add(&self.images, index, &source.events);
            input.scale = source.scale;
            input.readings.extend(source.readings.iter().cloned());
            input.end = if self.images[index].sealed { End::At(source.latest.stamp) } else { End::WithTheTrace };
            for (number, indexed) in (0..).zip(&source.rings).take(rings) {
                let ring = input.ring(number);
                ring.end = indexed.end;
                indexed.pieces.iter().for_each(|piece| _ = ring.add(piece.clone()));
            }
        }
        std::thread::scope(|scope| {
            let mut fetcher = Fetcher::threaded(scope, self.rings(), Arc::clone(&self.words_read));
            merge.run(&self.images, &mut fetcher, Limit::NONE, visit)
        })?;
        Ok(merge.dispatch.gaps())
    }
}
