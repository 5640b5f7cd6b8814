//! Gets records into the image's rings: a hook's through its thread's [`Lane`], and the rare ones
//! through the [`Recorder`], which has the first ring to itself.

mod lane;
mod pool;
mod writer;

use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use protocol::residency::Schedule;
use protocol::settings::Level;
use rustix::io::{self, Errno};
use trace::clock::Clock;
use trace::drain::{self, Scratch};
use trace::folder::{Folder, ImageFiles, Place};
use trace::live::{MappedSlot, Status};
use trace::message::{Ending, Info, Message};
use trace::record::{CallId, Head, Kind};

pub use self::lane::{Lane, ReadyLane, ThreadLanes, with_lane, with_spare_lane};
use self::pool::Pool;
use self::writer::Writer;
use crate::start::settings;
use crate::{log, memory, state, thread};

/// What an image's writers share. It lasts for ever.
struct Image {
    files: ImageFiles,
    clock: Clock,
    status: &'static Status,
}

/// The latest image that could be begun. A child that cannot begin its own counts its losses here.
static LATEST: AtomicPtr<Image> = AtomicPtr::new(ptr::null_mut());

/// Whether there is a trace.
#[inline(always)]
pub fn is_on() -> bool {
    !LATEST.load(Acquire).is_null()
}

/// Counts an event that could not be recorded.
#[cold]
pub fn lose(cause: Errno) {
    // SAFETY: images are never freed.
    if let Some(image) = unsafe { LATEST.load(Acquire).as_ref() } {
        image.status.lose(cause);
    }
}

/// The process's side of the trace.
pub struct Recorder {
    pub folder: Folder,
    pub place: Place,
    pub info: Info,
    /// For the readings of residency that no launcher takes.
    schedule: Schedule,
    /// Counts the images that this memory has been part of, from 1.
    serial: u32,
    scratch: NonNull<Scratch>,
    /// The first ring's writer, or why this image is not recorded.
    first: io::Result<Writer>,
    pool: Pool,
}

impl Recorder {
    /// Begins the image of a program that has just started.
    pub fn begin(folder: Folder, place: Place, info: Info) -> io::Result<Self> {
        let (scratch, first) = (memory::map()?, Err(Errno::NOENT));
        let mut recorder = Self {
            folder,
            place,
            info,
            schedule: Schedule::starting_now(),
            serial: 1,
            scratch,
            first,
            pool: Pool::default(),
        };
        recorder.first = Ok(recorder.create_files()?);
        Ok(recorder)
    }

    /// One that writes nothing, for an agent that only serves subscribers.
    pub fn off() -> io::Result<Self> {
        let (folder, place) = (Folder::new("/".as_ref())?, Place { boot: 0, space: 0 });
        Ok(Self {
            folder,
            place,
            info: Info::default(),
            schedule: Schedule::starting_now(),
            serial: 1,
            scratch: memory::map()?,
            first: Err(Errno::NOENT),
            pool: Pool::default(),
        })
    }

    /// Leaves the parent's rings to the parent, and begins an image for this copy of it.
    pub fn begin_child(&mut self) {
        std::mem::take(&mut self.pool).abandon();
        self.serial += 1;
        if !is_on() {
            return;
        }
        self.place.space = Place::here().space;
        self.info.restart();
        self.schedule = Schedule::starting_now();
        (self.info.forked, self.info.followed) = (true, false);
        let own = self.create_files().inspect_err(|&cause| lose(cause));
        let inherited = std::mem::replace(&mut self.first, own);
        if self.first.is_err() {
            // Its status is where this child's losses are counted.
            std::mem::forget(inherited);
        }
    }

    fn scratch<'a>(&mut self) -> &'a mut Scratch {
        // SAFETY: any bytes are a valid `Scratch`, and no caller keeps it across another call.
        unsafe { self.scratch.as_mut() }
    }

    fn create_files(&mut self) -> io::Result<Writer> {
        let scratch = self.scratch();
        let files = drain::begin(&self.folder, self.place, &self.info, scratch)?;
        let slot = MappedSlot::create(&files.rings, 0)
            .inspect_err(|&cause| drain::seal_failed(&files, self.info.clock(), cause))?;
        slot.status().set_rings(1);
        slot.status().publish(self.info.clock());
        // SAFETY: the slot is unmapped only in a child, once it has an image of its own.
        let status = unsafe { slot.unbound() }.status();
        let image = Box::leak(Box::new(Image { files, clock: self.info.clock(), status }));
        LATEST.store(image, Release);
        Ok(Writer::new(image, slot, 0))
    }

    pub fn serial(&self) -> u32 {
        self.serial
    }

    /// Whether the caller is the image's process, and not a child that shares its memory.
    pub fn is_own_process(&self) -> bool {
        self.info.pid == thread::pid()
    }

    /// Whether the caller is a child with memory of its own, where no page is wiped to show that: as under qemu-user.
    pub fn is_unnoticed_copy(&self) -> bool {
        const KCMP_VM: usize = 1;
        // SAFETY: it only compares two processes.
        let differs = || unsafe { hook::system_call(libc::SYS_kcmp, [thread::pid() as usize, self.info.pid as usize, KCMP_VM, 0, 0, 0]) } > 0;
        !state::forks_wipe() && is_on() && !self.is_own_process() && differs()
    }

    /// Records a list of words in the first ring, and says whether it could.
    pub fn list(&mut self, kind: Kind, reference: u32, words: &[u64]) -> bool {
        let scratch = self.scratch();
        let pushed = self.first.as_mut().map_err(|cause| *cause).and_then(|writer| {
            writer.make_room(2 + words.len(), scratch)?;
            let head = Head::new(kind, CallId(0), words.len() as u16, reference);
            writer.push([head.0, writer.now()], words).then_some(()).ok_or(Errno::NOBUFS)
        });
        pushed.inspect_err(|&cause| lose(cause)).is_ok()
    }

    pub fn message(&mut self, message: Message) {
        match message.into_words() {
            Some(words) => _ = self.list(Kind::Message, thread::tid(), &words),
            None => lose(Errno::NAMETOOLONG),
        }
    }

    /// Has the trace say that it may be missing events, and why.
    pub fn blind(&mut self, reason: String) {
        log::at(Level::Info, format_args!("{}", reason.escape_debug()));
        self.message(Message::Blind(reason));
    }

    /// Says how the image is about to end, for whoever seals it.
    pub fn expect(&self, ending: Ending) {
        if let Ok(writer) = &self.first
            && self.is_own_process()
        {
            writer.image.status.set_ending(ending);
        }
    }

    /// Makes lanes for threads to come, while files can still be opened.
    pub fn stock_up(&mut self) {
        if let Ok(writer) = &self.first
            && self.is_own_process()
        {
            self.pool.stock_up(writer.image);
        }
    }

    /// Asks the kernel what is in memory: in full `at_exit`, and otherwise if that is due.
    pub fn read_residency(&mut self, at_exit: bool) {
        let is_wanted = settings().is_some_and(|settings| settings.residency) && self.is_own_process();
        let (Some(writer), page_size) = (self.first.as_ref().ok().filter(|_| is_wanted), self.info.page_size) else {
            return;
        };
        // The first thread may have ended.
        let reading = if at_exit {
            protocol::residency::detailed("thread-self", page_size)
        } else {
            self.schedule.read(|| "thread-self".into(), page_size)
        };
        if let Some(reading) = reading {
            let _ = drain::store_residency(&writer.image.files.events, &reading, writer.clock);
        }
    }

    /// Closes the image of a child that has ended, unless that did.
    pub fn seal_child(&mut self, pid: u32, ending: Ending) {
        let scratch = self.scratch();
        let _ = drain::seal_process(&self.folder, self.place.space, pid, ending, scratch);
    }

    /// Closes the image. If that fails, its rings stay behind for the launcher or the reader.
    pub fn seal(&mut self, ending: Ending) {
        self.expect(ending);
        let scratch = self.scratch();
        if let Ok(writer) = &self.first
            && self.is_own_process()
        {
            let _ = drain::seal(&writer.image.files, scratch);
        }
    }
}
