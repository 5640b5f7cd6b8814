//! The process's side of the trace: its files, its first ring, and the recorders of its threads.

use std::cell::RefMut;
use std::ffi::CString;
use std::ptr::NonNull;

use protocol::attach::Lease;
use protocol::residency::{self, Schedule};
use protocol::settings::Level;
use protocol::spares::Client;
use rustix::io::{self, Errno};
use trace::drain::{self, Scratch};
use trace::folder::{Folder, ImageFiles, Place};
use trace::live::MappedSlot;
use trace::message::{Ending, Info, Message};
use trace::record::{CallId, Head, Kind};

use super::access::Access;
use super::image::{self, Image, count_lost};
use super::pool::Pool;
use super::thread_recorder::RecorderCell;
use super::writer::Writer;
use crate::sys::lock::{Guarded, Held};
use crate::sys::settings::settings;
use crate::sys::{fast_path, fork, log, memory, own_pages, sandbox, thread};

static RECORDER: Guarded<Option<ProcessRecorder>> = Guarded::new(None);
/// The memory of a recorder that has stopped, for the next one.
static LEFTOVERS: Guarded<Option<(NonNull<Scratch>, Pool)>> = Guarded::new(None);

/// Writes the records that belong to no thread's ring, and begins and ends the image's files.
pub struct ProcessRecorder {
    pub folder: Folder,
    pub place: Place,
    pub info: Info,
    /// When to read the RSS, if no launcher does.
    schedule: Schedule,
    scratch: NonNull<Scratch>,
    /// The first ring's writer, or why this image is not recorded.
    writer: io::Result<Writer>,
    pool: Pool,
    access: Access,
    lease: Option<Lease>,
}

/// Records a message, if there is a trace.
pub fn message(held: Held<'_>, message: Message) {
    if let Some(mut recorder) = ProcessRecorder::get(held) {
        match message.into_words() {
            Some(words) => _ = recorder.push_list(Kind::Message, CallId(0), thread::tid(), &words),
            None => count_lost(Errno::NAMETOOLONG),
        }
    }
}

/// Has the trace say that it may be missing events, and why.
pub fn mark_incomplete(held: Held<'_>, reason: String) {
    log::at(Level::Info, format_args!("{}", reason.escape_debug()));
    message(held, Message::Blind(reason));
}

impl ProcessRecorder {
    /// The process's recorder, if it writes a trace and is still meant to.
    pub fn get(held: Held<'_>) -> Option<RefMut<'_, Self>> {
        Self::stop_if_over(held);
        RefMut::filter_map(RECORDER.borrow_mut(held), Option::as_mut).ok()
    }

    /// Whether the process writes a trace and is still meant to. This needs no lock.
    pub fn is_wanted() -> bool {
        image::latest().is_some_and(|image| !image.is_over())
    }

    /// Makes the files of a program that has just started, or has been attached to. It records into `spares` if there
    /// are any, and until the `lease` ends if there is one.
    pub fn begin(
        held: Held<'_>,
        folder: Folder,
        place: Place,
        info: Info,
        lease: Option<Lease>,
        spares: Option<Client>,
    ) -> io::Result<()> {
        let leftovers = LEFTOVERS.borrow_mut(held).take();
        let (scratch, pool) = leftovers.map_or_else(|| memory::map().map(|scratch| (scratch, Pool::default())), Ok)?;
        if let Some(lease) = lease {
            own_pages::add(lease.address(), 1);
        }
        let mut recorder = Self {
            folder,
            place,
            info,
            schedule: Schedule::starting_now(),
            scratch,
            writer: Err(Errno::NOENT),
            pool: pool.for_this_process(),
            access: spares.map_or(Access::Unchanged, Access::ThroughLauncher),
            lease,
        };
        let has_spares = recorder.access.spares().is_some();
        recorder.writer =
            if has_spares { recorder.take_spare().ok_or(Errno::TIMEDOUT) } else { recorder.create_files() };
        if let Err(cause) = recorder.writer {
            *LEFTOVERS.borrow_mut(held) = Some((recorder.scratch, recorder.pool));
            return Err(cause);
        }
        *RECORDER.borrow_mut(held) = Some(recorder);
        Ok(())
    }

    /// Stops recording if the launcher has said so, or the attacher is gone. The agent has no thread to watch for that,
    /// so it looks whenever it leaves the fast paths for the trace's sake.
    pub fn stop_if_over(held: Held<'_>) {
        let Some(image) = image::latest().filter(|image| image.is_over() && fork::is_own_process()) else { return };
        if !image.status.is_let_go()
            && let Some(recorder) = RECORDER.borrow_mut(held).as_mut().filter(|own| own.info.pid == thread::pid())
        {
            // No attacher is left to do this.
            image.status.let_go();
            recorder.seal(Ending::LetGo);
        }
        if let Some(lease) = Self::stop(held) {
            lease.close();
        }
    }

    /// Stops recording, and gives up every file but the lease, which is returned. The launcher seals the image.
    pub fn stop(held: Held<'_>) -> Option<Lease> {
        let recorder = RECORDER.borrow_mut(held).take()?;
        if let Some(image) = recorder.own_image() {
            image.status.let_go();
        }
        let Self { writer, scratch, mut pool, lease, .. } = recorder;
        image::turn_off();
        // Each thread's recorders are of an earlier image from here on.
        fork::begin_image();
        fast_path::invalidate();
        // The status goes first: without it the image is over, so no writer drains a ring that has turned to zeros.
        let _ = writer.map(Writer::close_first);
        pool.retire();
        *LEFTOVERS.borrow_mut(held) = Some((scratch, pool));
        lease
    }

    /// Gives up the parent's rings, and makes the files of this forked child.
    pub(super) fn begin_child(&mut self) {
        std::mem::take(&mut self.pool).abandon();
        self.access.begin_child();
        let own = sandbox::unless_confined(|| self.create_childs_files()).inspect_err(|&cause| count_lost(cause));
        let inherited = std::mem::replace(&mut self.writer, own);
        if self.writer.is_err() {
            // The parent's status must stay mapped, since this child's losses are counted there.
            std::mem::forget(inherited);
        }
    }

    fn create_childs_files(&mut self) -> io::Result<Writer> {
        self.place.space = Place::here().space;
        self.info.restart();
        self.info.forked = true;
        self.info.followed = false;
        self.info.attached = false;
        self.schedule = Schedule::starting_now();
        self.create_files().or_else(|cause| self.take_spare().ok_or(cause))
    }

    fn scratch<'a>(&mut self) -> &'a mut Scratch {
        // SAFETY: the mapping is never given back, any bytes are a valid `Scratch`, and each method of this type
        // takes at most one reference to it.
        unsafe { self.scratch.as_mut() }
    }

    fn create_files(&mut self) -> io::Result<Writer> {
        let scratch = self.scratch();
        let clock = self.info.clock();
        let files = drain::begin(&self.folder, self.place, &self.info, scratch)?;
        let slot =
            MappedSlot::create(&files.rings, 0).inspect_err(|&cause| drain::seal_failed(&files, clock, cause))?;
        slot.status().set_rings(1);
        slot.status().publish(clock);
        Ok(self.start_writing(files, slot))
    }

    /// Begins the image in a spare rings file. Only the launcher will know its paths, and write its events file.
    fn take_spare(&mut self) -> Option<Writer> {
        let slot = self.access.take_spare(self.place.space, &self.info)?;
        Some(self.start_writing(ImageFiles { events: CString::default(), rings: CString::default() }, slot))
    }

    fn start_writing(&self, files: ImageFiles, slot: MappedSlot) -> Writer {
        // SAFETY: the slot is unmapped only in a child, once a newer image has taken this one's place.
        let first_slot = unsafe { slot.unbound() };
        let image =
            Image { files, clock: self.info.clock(), status: first_slot.status(), first_slot, lease: self.lease };
        Writer::new(image.into_latest(), slot, 0)
    }

    /// The image, unless the caller is a child that only shares the image's memory.
    fn own_image(&self) -> Option<&'static Image> {
        self.writer.as_ref().ok().filter(|_| fork::is_own_process()).map(|writer| writer.image)
    }

    /// Records a list of words in the first ring. Returns false if it was lost.
    pub(super) fn push_list(&mut self, kind: Kind, call: CallId, reference: u32, words: &[u64]) -> bool {
        let scratch = self.scratch();
        let pushed = self.writer.as_mut().map_err(|cause| *cause).and_then(|writer| {
            writer.make_room(2 + words.len(), scratch)?;
            let head = Head::new(kind, call, words.len() as u16, reference);
            let stamp = writer.now();
            writer.image.status.keep_exact_until(stamp);
            writer.push([head.0, stamp], words).then_some(()).ok_or(Errno::NOBUFS)
        });
        pushed.inspect_err(|&cause| count_lost(cause)).is_ok()
    }

    /// Gives the calling thread a recorder; `is_first` if it has none yet.
    pub(super) fn assign_thread_recorder(&mut self, is_first: bool) -> io::Result<&'static RecorderCell> {
        let image = self.writer.as_ref().map_err(|cause| *cause)?.image;
        self.pool.assign(image, is_first, &self.access)
    }

    /// Provides for the threads and children to come, while files can still be opened.
    pub fn before_change_of_rights(&mut self, is_launched: bool) {
        if let Some(image) = self.own_image().filter(|_| !sandbox::is_confined()) {
            self.pool.reserve(image);
            self.access.before_change(&self.folder, image, is_launched);
        }
    }

    /// Announces a fork that may give a child without access to the trace.
    pub fn before_fork(&mut self) {
        if let Ok(writer) = &self.writer
            && !sandbox::is_confined()
        {
            self.access.before_fork(writer.image);
        }
    }

    /// Follows [`Self::before_fork`] in both processes, with what `fork` has returned.
    pub fn after_fork(&mut self, result: isize) {
        self.access.after_fork(result);
    }

    /// Notes how the image is about to end, for whoever seals it.
    pub fn set_ending(&self, ending: Ending) {
        if let Some(image) = self.own_image() {
            if let Some(spares) = self.access.spares().filter(|_| ending == Ending::Exec) {
                spares.wait_until_adopted();
            }
            image.status.set_ending(ending);
        }
    }

    /// Records which pages are in memory: in full `at_exit`, and otherwise if a reading is due.
    pub fn record_residency(&mut self, at_exit: bool) {
        let is_wanted = settings().is_some_and(|settings| settings.residency);
        let Some(image) = self.own_image().filter(|_| is_wanted) else { return };
        let _ = sandbox::unless_confined(|| {
            // `/proc/self` shows no memory once the first thread has ended.
            let reading = if at_exit {
                residency::detailed("thread-self", self.info.page_size)
            } else {
                self.schedule.read(|| "thread-self".into(), self.info.page_size)
            };
            reading.map_or(Ok(()), |reading| drain::store_residency(&image.files.events, &reading, image.clock))
        });
    }

    /// Seals the image of a child that has ended, unless the child did so itself.
    pub fn seal_child(&mut self, pid: u32, ending: Ending) {
        let scratch = self.scratch();
        let _ = sandbox::unless_confined(|| drain::seal_process(&self.folder, self.place.space, pid, ending, scratch));
    }

    /// Seals this process's image. If that fails, its rings stay behind for the launcher or the reader.
    pub fn seal(&mut self, ending: Ending) {
        if let Some(image) = self.own_image() {
            image.status.set_ending(ending);
            let _ = sandbox::unless_confined(|| drain::seal(&image.files, self.scratch()));
        }
    }
}
