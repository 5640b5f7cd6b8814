//! Drains the rings of a run's processes, so that their threads need not, and seals the images of processes that end
//! without doing so. It also samples their resident memory.
//!
//! A process that can open the trace's files does not depend on this. One that has changed its user or root does.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use protocol::processes::ProcessTable;
use protocol::residency::{self, Schedule};
use protocol::settings::Settings;
use protocol::spares;
use trace::clock::monotonic_ns;
use trace::drain::{self, Scratch};
use trace::folder::{Folder, ImageFiles, ImageName};
use trace::live::{MappedSlot, RING_WORDS, Status};
use trace::message::Ending;

use super::changes::Changes;
use super::descendants::Descendants;
use crate::scan::Subject;

/// A ring is drained when it holds this many words. Less makes small chunks, which compress badly.
pub const DRAIN_THRESHOLD_WORDS: u64 = RING_WORDS as u64 / 4;
/// A parent that has reaped a process knows how it died, and gets this long to seal its image.
pub const PARENTS_GRACE: Duration = Duration::from_secs(1);

/// What the processes of a run are doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// At least one is being recorded.
    Recording,
    /// None is being recorded, but one may be about to be: it has just been forked, or is in an exec.
    Starting,
    /// All have ended.
    Over,
}

/// An unsealed image of a process on this machine.
struct LiveImage {
    files: ImageFiles,
    slots: Vec<MappedSlot>,
    /// The IDs, as the launcher sees them, that its process may have: one as a rule, and none once it has ended.
    /// `None` if `/proc` cannot tell.
    pids: Option<Vec<u32>>,
    /// How its process has ended, and when that was noticed.
    ended: Option<(Ending, Instant)>,
    schedule: Schedule,
}

impl LiveImage {
    fn status(&self) -> &Status {
        self.slots[0].status()
    }

    fn sample_residency(&mut self) {
        let Some(&[pid]) = self.pids.as_deref() else { return };
        let reading = self.schedule.read(|| pid.to_string(), hook::page_size() as u64);
        // After an exec, the process ID is another image's.
        if let Some(reading) = reading.filter(|_| self.status().ending() == Ending::Unknown) {
            let _ = drain::store_residency(&self.files.events, &reading, self.status().clock());
        }
    }

    /// Ends the image, though its process goes on.
    fn let_go(&mut self, samples_residency: bool, scratch: &mut Scratch) {
        self.status().let_go();
        if let Some(&[pid]) = self.pids.as_deref().filter(|_| samples_residency)
            && let Some(reading) = residency::detailed(&pid.to_string(), hook::page_size() as u64)
        {
            let _ = drain::store_residency(&self.files.events, &reading, self.status().clock());
        }
        let _ = drain::seal(&self.files, scratch);
        self.pids = Some(Vec::new());
        self.ended = Some((Ending::LetGo, Instant::now()));
    }

    /// Finds out whether the image has ended.
    fn check_process(&mut self, name: ImageName, processes: &ProcessTable) {
        let announced = self.status().ending();
        let Some(pids) = self.pids.as_mut().filter(|_| self.ended.is_none()) else { return };
        let mut found = Ending::Unknown;
        pids.retain(|&pid| {
            // The next program may run untraced, and for long.
            let has_execed = announced == Ending::Exec && processes.maps_rings(pid, name) == Some(false);
            let ending = if has_execed { Some(Ending::Exec) } else { processes.ending(pid) };
            found = ending.unwrap_or(found);
            ending.is_none()
        });
        if pids.is_empty() {
            self.ended = Some((if found == Ending::Unknown { announced } else { found }, Instant::now()));
        }
    }

    /// Drains each ring that is full enough, and says whether there was one.
    fn drain(&mut self, scratch: &mut Scratch) -> bool {
        let unmapped = self.slots.len() as u32..self.status().rings();
        self.slots.extend(unmapped.map_while(|index| MappedSlot::open(&self.files.rings, index).ok()));
        let to = drain::Destination { events: &self.files.events, status: self.status(), clock: self.status().clock() };
        let mut drained = false;
        for (index, ring) in self.slots.iter().map(|slot| slot.ring()).enumerate().rev() {
            // The first ring defines what the others refer to, and must not lag behind them in the file.
            let threshold = if index == 0 && drained { 1 } else { DRAIN_THRESHOLD_WORDS };
            if ring.head().saturating_sub(ring.tail()) >= threshold
                && let Ok(_token) = ring.take_token(monotonic_ns() | 1, None)
            {
                drained |= drain::drain(ring, index as u32, to, scratch).is_ok();
            }
        }
        drained
    }
}

impl Drop for LiveImage {
    fn drop(&mut self) {
        self.status().set_watched(false);
        self.status().reserve_drain(false);
    }
}

pub struct Drainer {
    folder: Folder,
    /// Present if the folder may be on a shared file system, where it is listed only when it has changed.
    changes: Option<Changes>,
    samples_residency: bool,
    /// Whether threads are asked to wait for the launcher when their rings are full.
    reserves_drain: bool,
    processes: ProcessTable,
    descendants: Descendants,
    images: BTreeMap<ImageName, LiveImage>,
    /// Whether the last survey met a rings file that was still being set up.
    met_unfinished_file: bool,
    /// Present once a process has prepared to change its user or root.
    spares: Option<spares::Server>,
    scratch: Box<Scratch>,
    /// The process that was running before the launcher was.
    attached_pid: Option<u32>,
    /// Whether any process has been let go. It may still write to its spare, so none is reused.
    has_let_go: bool,
    /// Whether each new image is let go at once.
    is_over: bool,
}

impl Drainer {
    /// Must be made before the program starts.
    pub fn new(folder: &Folder, settings: &Settings) -> Self {
        Self {
            folder: folder.clone(),
            changes: None,
            samples_residency: settings.residency,
            reserves_drain: false,
            processes: ProcessTable::default(),
            descendants: Descendants::starting_now(folder),
            images: BTreeMap::new(),
            met_unfinished_file: false,
            spares: None,
            scratch: Scratch::boxed(),
            attached_pid: None,
            has_let_go: false,
            is_over: false,
        }
    }

    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    /// Makes this the drainer of one rank of a job, which shares a file system with many others.
    pub fn for_rank(self) -> Self {
        Self { changes: Some(Changes::of(self.folder.live())), ..self }
    }

    /// Makes this the drainer of a process that is running already, and of the children that it will have.
    pub fn for_running(self, pid: u32) -> Self {
        Self { attached_pid: Some(pid), ..self }
    }

    /// The launcher's [`Place::space`](trace::folder::Place::space).
    pub fn space(&self) -> u32 {
        self.processes.space
    }

    /// Drains each ring that is full enough, and says whether there was one.
    pub fn drain(&mut self) -> bool {
        self.images.values_mut().fold(false, |busy, image| image.drain(&mut self.scratch) | busy)
    }

    /// Has threads wait for the launcher when their rings are full, so that they do not make the trace grow.
    pub fn reserve_drain(&mut self) {
        self.reserves_drain = true;
        self.images.values().for_each(|image| image.status().reserve_drain(true));
    }

    /// Answers the processes that cannot create files for their children and threads. Says whether one had asked.
    pub fn serve_spares(&mut self) -> bool {
        let Some(spares) = &mut self.spares else { return false };
        let has_adopted = spares.serve(&mut self.scratch);
        self.images.values().fold(has_adopted, |busy, image| spares.grow(&image.files.rings, &image.slots[0]) | busy)
    }

    /// Deletes the spares, when no process is left to use them.
    pub fn remove_spares(&mut self) {
        if self.spares.take().is_some() {
            spares::remove(&self.folder);
        }
    }

    /// The IDs that an image's process may have in the launcher's PID namespace.
    fn find_pids(&mut self, name: ImageName) -> Option<Vec<u32>> {
        if name.space == self.space() {
            return Some(vec![name.pid]);
        }
        let mut pids = self.processes.with_inner_pid(name.pid)?;
        pids.retain(|&pid| {
            (self.attached_pid == Some(pid) || self.descendants.is_young_enough(&self.processes, pid))
                && self.processes.maps_rings(pid, name) != Some(false)
        });
        Some(pids)
    }

    fn open_image(&mut self, name: ImageName) -> Option<LiveImage> {
        let files = self.folder.image(name);
        // This comes before the search, which knows the process by its mapping of the file.
        let Some(first) = MappedSlot::open(&files.rings, 0).ok().filter(|first| first.status().is_published()) else {
            self.met_unfinished_file = true;
            return None;
        };
        first.status().set_watched(true);
        first.status().reserve_drain(self.reserves_drain);
        Some(LiveImage {
            files,
            slots: vec![first],
            pids: self.find_pids(name),
            ended: None,
            schedule: Schedule::starting_now(),
        })
    }

    /// Takes on new images, and seals those whose process has ended. If it is not known how, that waits for `grace`.
    pub fn survey(&mut self, grace: Duration) {
        self.list_images();
        self.check_images(grace);
    }

    /// A [`Self::survey`] that lists the folder only if files may have come or gone. Says whether they may have.
    pub fn survey_changes(&mut self, grace: Duration) -> bool {
        let has_changed = self.changes.as_mut().is_none_or(Changes::take);
        if has_changed || self.met_unfinished_file {
            self.list_images();
        }
        self.check_images(grace);
        has_changed
    }

    fn list_images(&mut self) {
        if self.spares.is_none() {
            self.spares = spares::Server::open(&self.folder);
        }
        self.serve_spares();
        // Of the images that this finds sealed, none is in `live` below, so their mappings go before their spares are reused.
        self.spares.iter_mut().filter(|_| !self.has_let_go).for_each(spares::Server::reclaim);
        let live = self.folder.live_images().unwrap_or_default();
        self.processes.refresh();
        self.met_unfinished_file = false;
        self.images.retain(|name, _| live.binary_search(name).is_ok());
        for name in live {
            if !self.images.contains_key(&name)
                && let Some(image) = self.open_image(name)
            {
                self.images.insert(name, image);
            }
        }
    }

    fn check_images(&mut self, grace: Duration) {
        for (&name, image) in &mut self.images {
            image.check_process(name, &self.processes);
            match image.ended {
                Some((Ending::Unknown, noticed)) if noticed.elapsed() < grace => {}
                Some((ending, _)) => _ = drain::seal_dead(&image.files, ending, &mut self.scratch),
                None if self.is_over => image.let_go(self.samples_residency, &mut self.scratch),
                None if self.samples_residency => image.sample_residency(),
                None => {}
            }
        }
    }

    /// Seals the image of the launcher's own child, unless the child has.
    pub fn seal_child(&mut self, pid: u32, ending: Ending) {
        let _ = drain::seal_process(&self.folder, self.space(), pid, ending, &mut self.scratch);
    }

    /// The processes that the last survey found to be recorded.
    pub fn recorded_pids(&self) -> Vec<u32> {
        self.images.values().flat_map(|image| image.pids.iter().flatten()).copied().collect()
    }

    /// Shows the recorded processes that the launcher is there.
    pub fn beat(&self) {
        self.images.values().for_each(|image| image.status().turnstile().beat());
    }

    /// The images whose process is running, each with the request for a scan that it is waiting on.
    pub(crate) fn subjects(&self, only_asking: bool) -> Vec<(Subject, Option<u64>)> {
        let subject = |(&name, image): (&ImageName, &LiveImage)| {
            let request = image.status().turnstile().request();
            let pid = if let Some(&[pid]) = image.pids.as_deref() { Some(pid) } else { None };
            let is_wanted = image.ended.is_none() && (request.is_some() || !only_asking);
            is_wanted.then(|| (Subject { name, files: self.folder.image(name), pid }, request))
        };
        self.images.iter().filter_map(subject).collect()
    }

    /// Ends the image of one of those, though the process goes on.
    pub fn let_go_of(&mut self, pid: u32) {
        self.has_let_go = true;
        let is_its = |image: &&mut LiveImage| image.pids.as_ref().is_some_and(|pids| pids.contains(&pid));
        for image in self.images.values_mut().filter(is_its) {
            image.let_go(self.samples_residency, &mut self.scratch);
        }
    }

    /// Ends the image of every process, and any that begins later.
    pub fn let_go(&mut self) {
        self.has_let_go = true;
        self.is_over = true;
        self.survey(PARENTS_GRACE);
    }

    /// Whether the last survey found a running process of this launcher's.
    pub fn is_recording(&self) -> bool {
        self.images.values().any(|image| image.pids.as_ref().is_some_and(|pids| !pids.is_empty()))
    }

    /// Surveys the run, and searches `/proc` if no process of it has an image.
    pub fn activity(&mut self) -> Activity {
        // A process can begin its image, fork and exit during the search, unseen. Its image then gives it away.
        let count_images = |drainer: &Self| drainer.folder.images().map_or(0, |all| all.len());
        let images_before = count_images(self);
        self.survey(PARENTS_GRACE);
        if self.is_recording() {
            Activity::Recording
        } else if self.met_unfinished_file
            || self.spares.as_ref().is_some_and(spares::Server::expects_child)
            || !self.is_over && self.descendants.exist(&self.processes)
            || count_images(self) != images_before
        {
            Activity::Starting
        } else {
            Activity::Over
        }
    }
}
