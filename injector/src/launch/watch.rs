//! Drains the rings of the run's processes, so that their threads need not, and seals the images of
//! those that die without doing so. The recording does not depend on it. It also reads their residency, and prints
//! their backtraces.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use protocol::notice::Notice;
use protocol::residency::Schedule;
use protocol::settings::Settings;
use report::live::{Aggregator, Printer};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use trace::clock::monotonic_ns;
use trace::drain::{self, Scratch};
use trace::folder::{Folder, ImageFiles, ImageName, Place};
use trace::live::{MappedSlot, RING_WORDS};
use trace::message::Ending;
use trace::read::{Event, Image, Tail};

/// A ring is drained when it holds this many words. Less makes small chunks, which compress badly.
const WORTH_DRAINING: u64 = RING_WORDS as u64 / 4;
/// A busy thread fills its ring in about a millisecond.
const SHORTEST_NAP: Duration = Duration::from_micros(100);
/// Also how often new and dead processes are looked for. It grows within these bounds as a run goes on.
const LONGEST_NAP: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(50)];
/// A parent that has reaped a process knows how it died, and gets this long to seal its image.
const PARENTS_TURN: Duration = Duration::from_secs(1);

/// An image that this launcher drains. Another launcher of the same job leaves it alone.
struct Watched {
    files: ImageFiles,
    slots: Vec<MappedSlot>,
    /// When its process was found gone, without a word on how.
    missed: Option<Instant>,
    schedule: Schedule,
}

impl Watched {
    fn claim(files: ImageFiles) -> Option<Self> {
        let first = MappedSlot::open(&files.rings, 0).ok()?;
        (first.status().is_published() && !first.status().set_watched(true)).then(|| Self {
            files,
            slots: vec![first],
            missed: None,
            schedule: Schedule::starting_now(),
        })
    }

    fn read_residency(&mut self, pid: u32) {
        let (status, page_size) = (self.slots[0].status(), hook::page_size() as u64);
        // After an exec, the process ID is another image's.
        if let Some(reading) =
            self.schedule.read(|| pid.to_string(), page_size).filter(|_| status.ending() == Ending::Unknown)
        {
            let _ = drain::store_residency(&self.files.events, &reading, status.clock());
        }
    }

    /// Drains each ring with at least `least` words, and says whether there was one.
    fn drain(&mut self, least: u64, scratch: &mut Scratch) -> bool {
        let (rings, clock) = (self.slots[0].status().rings(), self.slots[0].status().clock());
        let new = (self.slots.len() as u32..rings).map_while(|index| MappedSlot::open(&self.files.rings, index).ok());
        self.slots.extend(new);
        let mut drained = false;
        for (index, ring) in self.slots.iter().map(|slot| slot.ring()).enumerate().rev() {
            // The first ring defines the stacks in the others, and must not lag behind them in the file.
            let least = if index == 0 && drained { 1 } else { least };
            if ring.head().saturating_sub(ring.tail()) >= least
                && let Ok(_token) = ring.take_token(monotonic_ns() | 1, None)
            {
                drained |= drain::drain(ring, index as u32, &self.files.events, clock, scratch).is_ok();
            }
        }
        drained
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.slots[0].status().set_watched(false);
    }
}

/// How a process has ended, if it has.
fn fate(pid: u32) -> Option<Ending> {
    if test_kill_process(Pid::from_raw(pid as i32)?) == Err(Errno::SRCH) {
        return Some(Ending::Unknown);
    }
    // Until it is reaped, the kernel has its wait status. The fields here count from the third.
    let line = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<&str> =
        str::from_utf8(line.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace().collect();
    let (state, threads, status) = (*fields.first()?, *fields.get(17)?, fields.get(49)?.parse().ok()?);
    // The kernel shows 0 to those who may not know.
    let ending = if status == 0 { Ending::Unknown } else { Ending::from_wait_status(status)? };
    (state == "Z" && threads == "1").then_some(ending)
}

type Viewer<'a> = dyn FnMut(&Image, &Event<'_>) + 'a;

pub struct Watch<'a> {
    folder: &'a Folder,
    settings: &'a Settings,
    space: u32,
    images: BTreeMap<ImageName, Watched>,
    scratch: Box<Scratch>,
    begun: Instant,
    surveyed: Option<Instant>,
    /// When it last found much to do.
    busy: Instant,
    printer: Printer,
    /// How far events have been shown to these two, if they are there.
    tail: Tail,
    viewer: Option<Box<Viewer<'a>>>,
    aggregator: Option<Aggregator>,
}

impl<'a> Watch<'a> {
    /// With an `aggregator`, events are taken out of the trace and added up.
    pub fn new(folder: &'a Folder, settings: &'a Settings, aggregator: Option<Aggregator>) -> Self {
        let (tail, space, scratch) =
            (Tail::new(folder.clone(), aggregator.is_some()), Place::here().space, Scratch::boxed());
        let (images, surveyed, printer, viewer) = Default::default();
        Self {
            folder,
            settings,
            space,
            images,
            scratch,
            begun: Instant::now(),
            surveyed,
            busy: Instant::now(),
            printer,
            tail,
            viewer,
            aggregator,
        }
    }

    /// Does what is due, and says how long to sleep.
    pub fn step(&mut self) -> Duration {
        let longest_nap = (self.begun.elapsed() / 32).clamp(LONGEST_NAP[0], LONGEST_NAP[1]);
        if self.surveyed.is_none_or(|time| time.elapsed() >= longest_nap) {
            self.survey(PARENTS_TURN);
            self.print_notices();
            if let Some(aggregator) = self.aggregator.as_mut() {
                let _ = aggregator.store(&self.tail, false);
            }
        }
        let drained = self.images.values_mut().filter(|_| self.aggregator.is_none());
        let busy = drained.fold(false, |busy, image| image.drain(WORTH_DRAINING, &mut self.scratch) | busy);
        if (self.show(false) > WORTH_DRAINING as usize / 16) | busy {
            self.busy = Instant::now();
        }
        // After a pause, a thread drains for itself until this wakes.
        (self.busy.elapsed() / 4).clamp(SHORTEST_NAP, longest_nap)
    }

    fn print_notices(&mut self) {
        if self.settings.backtrace || self.settings.backtrace_signal.is_some() {
            Notice::answer(self.folder, self.space, |notice| {
                self.show(true);
                let text =
                    self.printer.text(notice, self.folder, self.aggregator.as_mut().map(|own| (own, &self.tail)));
                let _ = io::stderr().write_all(text.as_bytes());
            });
        }
    }

    /// Takes on new images, and seals those whose process is gone.
    fn survey(&mut self, grace: Duration) {
        let live = self.folder.live_images().unwrap_or_default();
        self.images.retain(|name, _| live.binary_search(name).is_ok());
        for name in live.into_iter().filter(|name| name.space == self.space) {
            if !self.images.contains_key(&name) {
                self.images.extend(Watched::claim(self.folder.image(name)).map(|image| (name, image)));
            }
            let Some(image) = self.images.get_mut(&name) else { continue };
            if self.settings.residency {
                image.read_residency(name.pid);
            }
            if let Some(ending) = fate(name.pid)
                && (ending != Ending::Unknown || image.missed.get_or_insert_with(Instant::now).elapsed() >= grace)
            {
                let _ = drain::seal_dead(&image.files, ending, &mut self.scratch);
            }
        }
        self.surveyed = Some(Instant::now());
    }

    /// Has `viewer` see each event, in time order.
    pub fn set_viewer(&mut self, viewer: impl FnMut(&Image, &Event<'_>) + 'a) {
        self.viewer = Some(Box::new(viewer));
    }

    /// Shows some of the new events, or `all`. Returns how many records that was.
    fn show(&mut self, all: bool) -> usize {
        let Self { tail, viewer, aggregator, .. } = self;
        let is_wanted = viewer.is_some() || aggregator.is_some();
        let visit = |images: &[Image], event: &Event<'_>| {
            aggregator.iter_mut().for_each(|aggregator| aggregator.add(images, event));
            viewer.iter_mut().for_each(|viewer| viewer(&images[event.image], event));
        };
        if is_wanted { tail.poll(all, visit) } else { 0 }
    }

    /// Seals the image of the launcher's own child, unless that has.
    pub fn ended(&mut self, pid: u32, ending: Ending) {
        let _ = drain::seal_process(self.folder, self.space, pid, ending, &mut self.scratch);
    }

    /// Leaves the processes that still run to drain for themselves. Says whether the agent entered `pid`.
    pub fn finish(mut self, pid: u32) -> io::Result<bool> {
        self.survey(Duration::ZERO);
        self.show(true);
        let entered = self.folder.has(ImageName { space: self.space, pid, serial: 0 });
        if let Some(aggregator) = &mut self.aggregator {
            aggregator.store(&self.tail, true)?;
            let _ = std::fs::remove_dir_all(self.folder.path());
        }
        Ok(entered)
    }
}
