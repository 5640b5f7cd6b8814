//! The launcher's side of the spares.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs;
use rustix::io::{self, Errno};
use trace::clock::Clock;
use trace::drain::{self, Scratch};
use trace::folder::{Folder, Place, random};
use trace::live::{MAX_RINGS, MappedSlot, Slot};
use trace::message::{Ending, Info};

use super::{Mailbox, SPARES, State, TABLE_FILE, Table, path_in, spare_path};

/// How many spares are kept ready, so that a fork does not have to wait.
const READY_SPARES: usize = 4;
/// A ready spare has the process's own ring, and one for its first thread.
const FIRST_SLOTS: u32 = 2;
/// A process that asks for a slot gets this many more, since threads tend to start together.
const EXTRA_SLOTS: u32 = 3;

/// Serves the spares of one trace. There must be only one server for a trace.
pub struct Server {
    folder: Folder,
    table: Table,
    /// For each adopted spare, its link under its image's name. Sealing the image removes that link.
    links: BTreeMap<usize, CString>,
    /// Whether the trace says already that some child has found no spare.
    has_reported_shortage: bool,
}

impl Server {
    /// Returns `None` until a process has created the spares.
    pub fn open(folder: &Folder) -> Option<Self> {
        let slot = MappedSlot::open(&path_in(folder, TABLE_FILE), 0).ok()?;
        Some(Self {
            folder: folder.clone(),
            table: Table { slot },
            links: BTreeMap::new(),
            has_reported_shortage: false,
        })
    }

    /// Adopts the spares that children have taken, and readies others. Says whether it has adopted one.
    pub fn serve(&mut self, scratch: &mut Scratch) -> bool {
        let described = Vec::from_iter(self.table.all_in(State::Described));
        for &index in &described {
            match self.adopt(index, scratch) {
                Ok(link) => _ = self.links.insert(index, link),
                Err(cause) => {
                    self.report_unrecorded(0, &format!("the launcher could not create its files: {cause}"), scratch)
                }
            }
            self.table.set(index, State::Adopted);
        }
        let lacking = READY_SPARES.saturating_sub(self.table.all_in(State::Ready).count());
        for index in self.table.all_in(State::Unused).take(lacking) {
            if self.prepare(index).is_ok() {
                self.table.set(index, State::Ready);
                self.table.has_timed_out().store(0, SeqCst);
            }
        }
        let pid = self.table.unrecorded_pid().swap(0, SeqCst);
        if pid != 0 {
            let reason = format!(
                "it was forked after a change of user or root, and none of the {SPARES} spare files for that was free"
            );
            self.report_unrecorded(pid, &reason, scratch);
        }
        !described.is_empty()
    }

    /// Frees the spares whose images have been sealed.
    pub fn reclaim(&mut self) {
        for (index, _) in
            self.links.extract_if(.., |_, link| fs::stat(&**link).is_err_and(|error| error == Errno::NOENT))
        {
            self.table.set(index, State::Unused);
        }
    }

    /// Whether a child has been announced that has no image yet.
    pub fn expects_child(&self) -> bool {
        // A child describes itself before it takes itself off the count, so they are read in the other order.
        self.table.pending_forks().load(SeqCst) != 0 || self.table.all_in(State::Described).next().is_some()
    }

    /// Gives a rings file the slots that its process has asked for. Says whether it had asked.
    pub fn grow(&self, rings: &CStr, first_slot: &Slot) -> bool {
        let mailbox = Mailbox::of(first_slot);
        let wanted = mailbox.wanted_slots.load(SeqCst).min(MAX_RINGS);
        let present = mailbox.granted_slots.load(SeqCst).max(first_slot.status().rings());
        if wanted <= present {
            return false;
        }
        let added =
            (present..wanted + EXTRA_SLOTS).take_while(|&index| MappedSlot::create(rings, index).is_ok()).count();
        mailbox.granted_slots.store(present + added as u32, SeqCst);
        if added > 0 {
            self.table.has_timed_out().store(0, SeqCst);
        }
        added > 0
    }

    /// Gives a spare its disk space, and clears what its last user has left. The file never shrinks, since a stray
    /// mapping of it would then fault.
    fn prepare(&self, index: usize) -> io::Result<()> {
        let path = spare_path(&self.folder, index);
        (0..).map_while(|slot| MappedSlot::open(&path, slot).ok()).for_each(|slot| slot.reset());
        let first = MappedSlot::create(&path, 0)?;
        (1..FIRST_SLOTS).try_for_each(|slot| MappedSlot::create(&path, slot).map(drop))?;
        let mailbox = Mailbox::of(&first);
        mailbox.wanted_slots.store(0, SeqCst);
        mailbox.granted_slots.store(FIRST_SLOTS, SeqCst);
        Ok(())
    }

    /// Makes a spare into an image of the trace, and returns the path of that image's rings.
    fn adopt(&self, index: usize, scratch: &mut Scratch) -> io::Result<CString> {
        let path = spare_path(&self.folder, index);
        let first = MappedSlot::open(&path, 0)?;
        let mailbox = Mailbox::of(&first);
        let info = mailbox.read_info().ok_or(Errno::BADMSG)?;
        let place = Place { boot: info.boot, space: mailbox.space.load(SeqCst) };
        let files = drain::begin(&self.folder, place, &info, scratch)?;
        fs::link(&path, &files.rings).inspect_err(|&cause| drain::seal_failed(&files, info.clock(), cause))?;
        Ok(files.rings)
    }

    /// Leaves an empty image that says why a child was not recorded. One is enough to mark the trace incomplete.
    fn report_unrecorded(&mut self, pid: u32, reason: &str, scratch: &mut Scratch) {
        if !self.has_reported_shortage {
            // The child's PID namespace is not known, and the name must be no other image's.
            let place = Place { space: random() as u32, ..Place::here() };
            let info = Info { pid, untraced: Some(reason.into()), ..Info::of_this_process(place, Clock::System, []) };
            let files = drain::begin(&self.folder, place, &info, scratch);
            self.has_reported_shortage = files.and_then(|files| drain::seal_empty(&files, Ending::Unknown)).is_ok();
        }
    }
}
