//! Adds a run's events up while it goes on, so that its summary is ready when it ends.
//!
//! This is only a head start. The events stay in the trace, and whenever there is anything unusual about that, it is read anew.

use std::time::{Duration, Instant};

use protocol::residency;
use trace::folder::Folder;
use trace::read::Tail;

use crate::View;
use crate::options::Options;
use crate::summary::{Adder, Summary};

/// Events are added up this long after they have happened. A run that is shorter gains nothing.
const LAG: Duration = Duration::from_millis(20);
/// Looking for new events takes at most this share of the time.
const LOOKING_SHARE: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The launcher's memory is measured once in this many steps.
const STEPS_UNMEASURED: u32 = 16;

/// The sums of a run so far.
pub struct Tally {
    tail: Tail,
    adder: Adder,
    /// When to look for new events, and how long was waited before that.
    due: Instant,
    pause: Duration,
    steps: u32,
    /// It stops for good once this process has that many bytes in memory.
    budget_bytes: u64,
    is_over_budget: bool,
}

impl Tally {
    /// Begins at the start of the run that is being recorded into a folder.
    pub fn new(folder: Folder, options: &Options, budget_bytes: u64) -> Self {
        let mut tail = Tail::new(folder, false);
        tail.follow_all_namespaces();
        tail.take_small_steps(LAG.subsec_nanos());
        let adder = Adder::new(options.budget.is_set());
        Self { tail, adder, due: Instant::now() + 2 * LAG, pause: LAG, steps: 0, budget_bytes, is_over_budget: false }
    }

    /// Adds up a few events if that is due, in less time than a ring takes to fill. Says whether more are waiting.
    pub fn advance(&mut self) -> bool {
        let start = Instant::now();
        if self.is_over_budget || start < self.due && !self.tail.is_behind() {
            return false;
        }
        let is_new_round = !self.tail.is_behind();
        let added = self.tail.poll(
            false,
            #[inline(always)]
            |images, event| self.adder.add(images, event),
        );
        if is_new_round {
            self.pause = if added == 0 { LONGEST_PAUSE.min(self.pause * 2) } else { LAG / 2 };
            self.due = start + self.pause.max(start.elapsed() * LOOKING_SHARE);
        }
        self.steps += 1;
        if self.steps.is_multiple_of(STEPS_UNMEASURED) {
            let own = residency::total("self", rustix::param::page_size() as u64);
            self.is_over_budget = own.is_none_or(|own| own.resident_bytes > self.budget_bytes);
        }
        self.tail.is_behind()
    }

    /// The summary of a view of the whole trace, unless that has to be read anew.
    pub(crate) fn finish(mut self, view: &View) -> Option<Summary> {
        (self.steps > 0 && view.is_all() && view.trace.seems_whole() && view.trace.totals().is_empty()).then_some(())?;
        self.tail.read_to_end(
            #[inline(always)]
            |images, event| self.adder.add(images, event),
        );
        let has_all = self.tail.open_images().next().is_none() && self.tail.images().len() == view.images().len();
        (has_all && self.tail.gaps().is_empty())
            .then(|| self.adder.finish(self.tail.images(), Vec::new(), view.remarks()))
    }
}
