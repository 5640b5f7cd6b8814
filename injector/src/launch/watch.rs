//! What a launcher does while a run goes on: it has the [`Drainer`] empty the rings, passes the events to a viewer or
//! an aggregator, goes over to totals if the trace grows too large, prints backtraces, and has processes scanned.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use protocol::notice::Notice;
use protocol::settings::Settings;
use report::live::{Aggregator, Overflow, Printer};
use report::{Search, Tally};
use trace::folder::{Folder, ImageName};
use trace::message::Ending;
use trace::read::{Event, Image, Tail};

use super::drainer::{Activity, DRAIN_THRESHOLD_WORDS, Drainer, PARENTS_GRACE};
use super::limit::Limit;
use crate::scan::{self, Host, Scanner};

/// A busy thread fills its ring in about a millisecond.
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);
/// New and dead processes are looked for this often at first, and less often as the run goes on.
const SHORTEST_SURVEY_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_SURVEY_INTERVAL: Duration = Duration::from_millis(50);
/// A process that exits waits for its scan, so new ones are then looked for this often.
const SCANNERS_SURVEY_INTERVAL: Duration = Duration::from_millis(2);
/// A scanner needs no event until there is a scan, and is otherwise shown them this often.
const SCANNERS_DELIVERY_INTERVAL: Duration = Duration::from_millis(50);
/// After the program has exited, the launcher waits this long for a descendant to begin its image.
const LAUNCHERS_PATIENCE: Duration = Duration::from_millis(200);
/// The background writer waits this long for one. Some never do, such as a program that cannot reach the trace.
const WRITERS_PATIENCE: Duration = Duration::from_secs(10);

type Viewer<'a> = dyn FnMut(&Image, &Event<'_>) + 'a;

/// What becomes of the events.
#[derive(Clone, Copy, PartialEq)]
enum Keeping {
    /// They are drained to disk, and stay there.
    Events,
    /// Those on disk are being added up and removed. New ones are drained after them, so that the program need not wait.
    CatchingUp,
    /// They are added up straight from the rings.
    Totals,
}

pub struct Watch<'a> {
    folder: Folder,
    drainer: Drainer,
    start: Instant,
    /// When to stop recording.
    deadline: Option<Instant>,
    last_survey: Option<Instant>,
    /// When there last was much to do.
    last_busy: Instant,
    /// Present if processes may ask for a backtrace to be printed.
    printer: Option<Printer>,
    /// How far the viewer and the aggregator have read.
    tail: Tail,
    viewer: Option<Box<Viewer<'a>>>,
    aggregator: Option<Aggregator>,
    scanner: Option<Scanner>,
    tally: Option<Tally>,
    last_delivery: Instant,
    keeping: Keeping,
    /// Whether the drainer's folder is only one that events pass through, and not the trace.
    is_spool: bool,
    limit: Option<Limit>,
}

impl<'a> Watch<'a> {
    /// With an `aggregator`, events are taken out of the drainer's folder and added up.
    pub fn new(drainer: Drainer, settings: &Settings, aggregator: Option<Aggregator>) -> Self {
        let folder = drainer.folder().clone();
        let mut tail = Tail::new(folder.clone(), aggregator.is_some());
        tail.follow_all_namespaces();
        if aggregator.is_some() {
            tail.reuse_numbers();
        }
        Self {
            folder,
            drainer,
            start: Instant::now(),
            deadline: None,
            last_survey: None,
            last_busy: Instant::now(),
            printer: (settings.backtrace || settings.backtrace_signal.is_some()).then(Printer::default),
            tail,
            viewer: None,
            tally: None,
            scanner: settings
                .leaks
                .then(|| Scanner::new(Search { debug_folders: settings.debug_folders.clone(), ..Search::default() })),
            last_delivery: Instant::now(),
            keeping: if aggregator.is_some() { Keeping::Totals } else { Keeping::Events },
            is_spool: aggregator.is_some(),
            aggregator,
            limit: None,
        }
    }

    /// Has the launcher go over to totals when the trace nears `--max-trace`, or fills its disk. The launcher writes
    /// `part` of the `trace`, which is all of it unless it is a rank's.
    pub fn limit_trace(&mut self, settings: &Settings, trace: &Folder, part: &Folder) {
        self.limit = Some(Limit::new(trace.clone(), part.clone(), settings.max_trace_bytes));
        if settings.max_trace_bytes > 0 {
            self.drainer.reserve_drain();
        }
    }

    fn go_over_to_totals(&mut self, overflow: Overflow) {
        if self.aggregator.is_none()
            && let Some(scanner) = &mut self.scanner
        {
            // The aggregator needs the events from the start, and the scanner goes back there with it.
            scanner.start_again();
            self.tail = Tail::new(self.folder.clone(), false);
            self.tail.follow_all_namespaces();
        }
        let aggregator = self.aggregator.get_or_insert_with(|| Aggregator::new(self.folder.for_late_totals()));
        // Readers must know of the totals before any event goes. A disk that is full already has no room for them yet.
        aggregator.replace_events(overflow, self.start.elapsed());
        let _ = aggregator.keep_up(&self.tail);
        self.drainer.reserve_drain();
        self.tally = None;
        self.tail.consume();
        self.tail.reuse_numbers();
        self.keeping = Keeping::CatchingUp;
    }

    fn check_limit(&mut self) {
        let Some(limit) = &mut self.limit else { return };
        match (self.keeping, &mut self.aggregator) {
            (Keeping::Events, _) => limit.check().into_iter().for_each(|overflow| self.go_over_to_totals(overflow)),
            (Keeping::Totals, Some(aggregator)) => {
                limit.exceeded().into_iter().for_each(|max| aggregator.note_excess(max))
            }
            _ => {}
        }
    }

    /// Has `viewer` see each event, in time order. Any [limit](Self::limit_trace) must have been set before.
    pub fn set_viewer(&mut self, viewer: impl FnMut(&Image, &Event<'_>) + 'a) {
        self.viewer = Some(Box::new(viewer));
        // A viewer cannot go back with an aggregator that comes later, so one adds up from the start, in case it is needed.
        if self.limit.is_some() {
            self.aggregator.get_or_insert_with(|| Aggregator::new(self.folder.for_late_totals()));
        }
    }

    /// Has the events added up for the summary as they come, when the rings leave time for that.
    pub fn set_tally(&mut self, tally: Tally) {
        self.tally = Some(tally);
    }

    pub fn take_tally(&mut self) -> Option<Tally> {
        self.tally.take()
    }

    /// Has every process let go after this long.
    pub fn set_duration(&mut self, duration: Duration) {
        self.deadline = Instant::now().checked_add(duration);
    }

    pub fn drainer(&mut self) -> &mut Drainer {
        &mut self.drainer
    }

    /// Does what is due, and says how long to sleep.
    pub fn step(&mut self) -> Duration {
        if self.deadline.take_if(|deadline| Instant::now() >= *deadline).is_some() {
            self.scan_all();
            self.drainer.let_go();
        }
        let interval = match self.scanner {
            Some(_) => SCANNERS_SURVEY_INTERVAL,
            None => (self.start.elapsed() / 32).clamp(SHORTEST_SURVEY_INTERVAL, LONGEST_SURVEY_INTERVAL),
        };
        let was_asked = self.drainer.serve_spares();
        if was_asked || self.last_survey.is_none_or(|time| time.elapsed() >= interval) {
            let has_changed = self.drainer.survey_changes(PARENTS_GRACE);
            self.last_survey = Some(Instant::now());
            if has_changed {
                self.print_backtraces();
                self.check_limit();
            }
            if let Some(aggregator) = self.aggregator.as_mut().filter(|_| self.keeping != Keeping::Events) {
                let _ = aggregator.keep_up(&self.tail);
            }
        }
        let has_drained = match self.keeping {
            Keeping::Events => self.drainer.drain(),
            Keeping::CatchingUp => self.limit.as_ref().is_some_and(Limit::has_room) && self.drainer.drain(),
            // Reading the events is what empties the rings.
            Keeping::Totals => false,
        };
        if has_drained {
            self.check_limit();
        }
        let was_level = !self.tail.is_behind();
        let was_asked = self.scan(true) || was_asked;
        let can_wait = self.keeping == Keeping::Events && self.viewer.is_none() && was_level && !has_drained;
        let is_due = !can_wait || self.last_delivery.elapsed() >= SCANNERS_DELIVERY_INTERVAL;
        let records = if is_due { self.deliver(false) } else { 0 };
        if self.keeping == Keeping::CatchingUp && was_level && !self.tail.is_behind() {
            self.keeping = Keeping::Totals;
            self.aggregator.iter_mut().for_each(Aggregator::finish_catching_up);
        }
        if was_asked || has_drained || self.tail.is_behind() || records > DRAIN_THRESHOLD_WORDS as usize / 16 {
            self.last_busy = Instant::now();
        }
        // A ring may have filled up again meanwhile. During a sleep its thread would drain it, and not run the program.
        if has_drained || self.tally.as_mut().is_some_and(Tally::advance) {
            return Duration::ZERO;
        }
        // If a thread fills its ring during a long sleep, it drains the ring itself, or waits.
        (self.last_busy.elapsed() / 4).clamp(SHORTEST_SLEEP, interval)
    }

    /// Scans the processes that have asked for it, or all. Returns whether there was one.
    fn scan(&mut self, only_asking: bool) -> bool {
        if self.scanner.is_none() {
            return false;
        }
        self.drainer.beat();
        let subjects = self.drainer.subjects(only_asking);
        for (subject, request) in &subjects {
            scan::scan(self, subject, request.filter(|_| only_asking));
        }
        !subjects.is_empty()
    }

    /// Scans every process, if the settings ask for that. They must be about to be let go.
    pub fn scan_all(&mut self) {
        if self.scanner.is_some() {
            self.drainer.survey(PARENTS_GRACE);
            self.scan(false);
        }
    }

    fn print_backtraces(&mut self) {
        let Some(mut printer) = self.printer.take() else { return };
        let folder = self.folder.clone();
        Notice::answer(&folder, self.drainer.space(), |notice| {
            self.deliver(true);
            let totals = self.aggregator.as_mut().map(|aggregator| (aggregator, &self.tail));
            let _ = io::stderr().write_all(printer.text(notice, &folder, totals).as_bytes());
        });
        self.printer = Some(printer);
    }

    /// Passes some of the new events, or `all`, to those that want them. Returns how many records that was.
    fn deliver(&mut self, all: bool) -> usize {
        self.last_delivery = Instant::now();
        let Self { tail, viewer, aggregator, scanner, .. } = self;
        let is_wanted = viewer.is_some() || aggregator.is_some() || scanner.is_some();
        let visit = |images: &[Image], event: &Event<'_>| {
            aggregator.iter_mut().for_each(|aggregator| aggregator.add(images, event));
            scanner.iter_mut().for_each(|scanner| scanner.observe(images, event));
            viewer.iter_mut().for_each(|viewer| viewer(&images[event.image], event));
        };
        if is_wanted { tail.poll(all, visit) } else { 0 }
    }

    /// Seals the image of the launcher's own child, unless the child has.
    pub fn seal_child(&mut self, pid: u32, ending: Ending) {
        self.drainer.seal_child(pid, ending);
    }

    /// Whether the agent has started in the launcher's own child.
    pub fn has_recorded(&self, pid: u32) -> bool {
        self.folder.has(ImageName { space: self.drainer.space(), pid, serial: 0 })
    }

    /// Brings the trace up to date after the program has exited. Returns whether some of its descendants live on. If
    /// so, the caller should have [`Watch::follow_to_the_end`] run in the background.
    pub fn finish(&mut self) -> io::Result<bool> {
        let is_outlived = self.wait_while_starting(LAUNCHERS_PATIENCE) != Activity::Over;
        self.flush(is_outlived)?;
        Ok(is_outlived)
    }

    /// Ends the watch, and lets another one go on with the same run.
    pub fn into_drainer(self) -> Drainer {
        self.drainer
    }

    /// Goes on without a viewer or a terminal, until the last recorded process has ended or the trace is deleted.
    pub fn follow_to_the_end(&mut self) -> io::Result<()> {
        self.viewer = None;
        self.printer = None;
        while self.wait_while_starting(WRITERS_PATIENCE) == Activity::Recording {
            while self.drainer.is_recording() {
                thread::sleep(self.step());
            }
        }
        self.flush(false)
    }

    fn wait_while_starting(&mut self, patience: Duration) -> Activity {
        let start = Instant::now();
        loop {
            match self.drainer.activity() {
                Activity::Starting if start.elapsed() < patience && self.folder.manifest().is_ok() => {
                    thread::sleep((start.elapsed() / 4).clamp(SHORTEST_SLEEP, LONGEST_SURVEY_INTERVAL));
                }
                activity => return activity,
            }
        }
    }

    /// Seals what has ended, and delivers all events so far.
    fn flush(&mut self, more_may_come: bool) -> io::Result<()> {
        self.drainer.survey(Duration::ZERO);
        self.deliver(true);
        if !more_may_come {
            self.drainer.remove_spares();
        }
        if let Some(aggregator) = self.aggregator.as_mut().filter(|_| self.keeping != Keeping::Events) {
            aggregator.store(&self.tail, more_may_come)?;
            match (more_may_come, self.is_spool) {
                (true, _) => {}
                (false, true) => _ = std::fs::remove_dir_all(self.folder.path()),
                (false, false) => self.tail.remove_ended(),
            }
        }
        Ok(())
    }
}

impl Host for Watch<'_> {
    fn scanner(&mut self) -> &mut Scanner {
        self.scanner.as_mut().expect("only a watch that has one makes scans")
    }

    fn catch_up(&mut self, image: ImageName) -> Option<String> {
        // The tail may be in a round that began before the image did.
        let mut rounds = 0;
        while rounds < 2 && self.tail.now_ns(image).is_none() {
            self.deliver(false);
            self.drainer.beat();
            rounds += u32::from(!self.tail.is_behind());
        }
        let now_ns = self.tail.now_ns(image)?;
        while self.tail.shown_ns() <= now_ns && self.tail.now_ns(image).is_some() {
            self.deliver(false);
            self.drainer.beat();
        }
        let own = self.tail.open_images().find(|open| open.name == image)?.to_string();
        self.tail.gaps().iter().find_map(|gap| Some(gap.strip_prefix(&own)?.strip_prefix(": ")?.to_owned()))
    }

    fn idle(&mut self) {
        if self.last_survey.is_none_or(|time| time.elapsed() >= LONGEST_SURVEY_INTERVAL) {
            self.drainer.survey_changes(PARENTS_GRACE);
            self.last_survey = Some(Instant::now());
        }
        self.drainer.serve_spares();
        self.drainer.beat();
    }
}
