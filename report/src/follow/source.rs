//! Keeps the summary of one part of a trace up to date.
//!
//! Events of this machine are added up as they come. Totals are read anew each time, and so are the events of another
//! machine, since its clocks cannot tell here how far those are whole.

use std::time::Instant;

use protocol::processes::ProcessTable;
use trace::folder::{Folder, mark_request};
use trace::read::{Tail, Trace};

use crate::formats::Options;
use crate::summary::{Adder, Summary, Tick};
use crate::{Filter, View};

/// Reading anew takes at most this share of the time.
const READING_SHARE: u32 = 10;
/// A reader that is further behind than this says so.
const LONGEST_LAG_NS: u64 = 10_000_000_000;

struct Incremental {
    tail: Tail,
    adder: Adder,
    has_caught_up: bool,
}

impl Incremental {
    fn summary(&mut self) -> Summary {
        let mut processes = ProcessTable::default();
        let unsealed = self.tail.open_images().filter(|image| !image.sealed).map(|image| image.name);
        let mut stopped = Vec::from_iter(unsealed.filter(|&name| processes.writer_of(name).is_none()));
        if !stopped.is_empty() {
            // Most have only just ended, and have been sealed by now. A tail that is behind cannot know that yet.
            self.advance();
            stopped.retain(|_| !self.tail.is_behind());
        }
        let mut summary = self.adder.so_far(&self.tail, |image| image.sealed || !stopped.contains(&image.name));
        let lag_ns = trace::clock::wall_ns().saturating_sub(summary.wall_ns.saturating_add(summary.duration_ns));
        summary.is_catching_up = self.tail.is_behind() && (!self.has_caught_up || lag_ns > LONGEST_LAG_NS);
        summary
    }

    fn advance(&mut self) {
        self.tail.poll(false, |images, event| self.adder.add(images, event));
        self.has_caught_up |= !self.tail.is_behind();
    }
}

pub struct Source {
    trace: Folder,
    part: Folder,
    filter: Filter,
    /// `None` once the part has turned out to need reading anew.
    incremental: Option<Box<Incremental>>,
    /// What was last read anew, the part's size then, and when it may be read again.
    last: Summary,
    last_bytes: Option<u64>,
    due: Instant,
    /// A mark that was in the totals before this reader asked for its own.
    stale_mark: Option<Tick>,
}

impl Source {
    pub fn new(trace: &Folder, part: Folder, filter: &Filter) -> Self {
        let mut tail = Tail::new(part.clone(), false);
        let wanted = filter.clone();
        tail.follow_only(move |info| wanted.has_process(info));
        tail.reuse_numbers();
        Self {
            trace: trace.clone(),
            incremental: Some(Box::new(Incremental { tail, adder: Adder::for_long_run(), has_caught_up: false })),
            part,
            filter: filter.clone(),
            last: Summary::default(),
            last_bytes: None,
            due: Instant::now(),
            stale_mark: None,
        }
    }

    /// Whether its stacks may have other numbers in each summary.
    pub fn is_read_anew(&self) -> bool {
        self.incremental.is_none()
    }

    fn check_kind(&mut self) {
        self.incremental.take_if(|own| own.tail.has_met_other_boot() || !self.part.totals().is_empty());
    }

    /// Adds up some of the new events, and says whether more are waiting.
    pub fn advance(&mut self) -> bool {
        self.check_kind();
        let Some(own) = &mut self.incremental else { return false };
        own.advance();
        own.tail.is_behind()
    }

    pub fn mark(&mut self) {
        match &mut self.incremental {
            Some(own) => own.adder.mark(&own.tail),
            None => {
                self.stale_mark = self.last.histories.first().and_then(|history| history.mark);
                for totals in self.part.totals().iter().filter(|_| self.last.running) {
                    let _ = std::fs::File::create(mark_request(totals));
                }
            }
        }
    }

    fn read_anew(&mut self) {
        let start = Instant::now();
        let bytes = Some(self.part.bytes_on_disk());
        if bytes == self.last_bytes && self.last.is_complete() && !self.last.processes.is_empty() {
            return;
        }
        self.last = match Trace::open_parts(&self.trace, std::slice::from_ref(&self.part), |_| true) {
            Ok(trace) => View::of(trace, self.part.path(), self.filter.clone())
                .summary_by(Adder::for_long_run(), &Options::default()),
            Err(error) => Summary::of_gap(format!("cannot read {:?}: {error}", self.part.path())),
        };
        self.last_bytes = bytes;
        self.due = Instant::now() + start.elapsed() * READING_SHARE;
    }

    pub fn summary(&mut self) -> Summary {
        // A launcher that has gone over to totals takes the events away, so they count only if it had not done so yet.
        let added_up = self.incremental.as_mut().map(|own| own.summary());
        self.check_kind();
        if let Some(summary) = added_up.filter(|_| self.incremental.is_some()) {
            return summary;
        }
        if Instant::now() >= self.due {
            self.read_anew();
        }
        let mut summary = self.last.clone();
        summary
            .histories
            .iter_mut()
            .for_each(|history| _ = history.mark.take_if(|mark| Some(*mark) == self.stale_mark));
        summary
    }
}
