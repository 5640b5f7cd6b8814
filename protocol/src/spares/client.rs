//! The agent's side of the spares. After [`Client::create`], it opens no file.

use std::sync::atomic::Ordering::SeqCst;

use rustix::io;
use rustix::thread::{Timespec, nanosleep};
use trace::clock::monotonic_ns;
use trace::file::File;
use trace::folder::Folder;
use trace::live::{Anchor, MappedSlot, Slot};
use trace::message::Info;

use super::{Mailbox, SPARES, State, TABLE_FILE, Table, path_in, spare_path};

/// How long a process waits for the launcher.
const TIMEOUT_NS: u64 = 2_000_000_000;
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

/// A process's hold on the spares. A forked child goes on with its copy.
pub struct Client {
    table: Table,
    anchors: Vec<Anchor>,
    /// The spare that this process records into.
    own_spare: Option<usize>,
    /// Whether this process is in a fork that is counted in the table.
    is_in_fork: bool,
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: each anchor is a page of its own, and only this list has it.
        self.anchors.drain(..).for_each(|anchor| unsafe { anchor.unmap() });
    }
}

impl Client {
    /// Creates the spares, or joins those that another process of the run has created.
    pub fn create(folder: &Folder) -> io::Result<Self> {
        let anchors = (0..SPARES).map(|index| Anchor::create(&spare_path(folder, index))).collect::<Result<_, _>>()?;
        // The table comes last, since it tells the launcher that the spares exist.
        let path = path_in(folder, TABLE_FILE);
        let slot = MappedSlot::open(&path, 0).or_else(|_| MappedSlot::create(&path, 0))?;
        Ok(Self { table: Table { slot }, anchors, own_spare: None, is_in_fork: false })
    }

    /// Joins the spares of a folder that is out of reach. `next_file` must give those of [`files`](super::files).
    pub fn receive(mut next_file: impl FnMut() -> io::Result<File>) -> io::Result<Self> {
        let slot = MappedSlot::of_file(&next_file()?)?;
        let mut client = Self { table: Table { slot }, anchors: Vec::new(), own_spare: None, is_in_fork: false };
        for _ in 0..SPARES {
            client.anchors.push(Anchor::of_file(&next_file()?)?);
        }
        Ok(client)
    }

    /// Repeats `attempt` until the launcher has made it succeed, or the time is up.
    fn wait_for<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        let start = monotonic_ns();
        loop {
            if let Some(result) = attempt() {
                return Some(result);
            }
            if self.table.has_timed_out().load(SeqCst) != 0 || monotonic_ns() - start > TIMEOUT_NS {
                self.table.has_timed_out().store(1, SeqCst);
                return None;
            }
            let _ = nanosleep(&POLL_INTERVAL);
        }
    }

    /// Tells the launcher to expect a child, even if this process exits before the child has run.
    pub fn before_fork(&mut self) {
        self.table.pending_forks().fetch_add(1, SeqCst);
        self.is_in_fork = true;
    }

    /// Follows [`Client::before_fork`] in both processes, with what `fork` has returned. The child must have begun
    /// its image by now.
    pub fn after_fork(&mut self, result: isize) {
        if std::mem::take(&mut self.is_in_fork) && result <= 0 {
            self.table.pending_forks().fetch_sub(1, SeqCst);
        }
    }

    /// Forgets the parent's spare, in a forked child.
    pub fn begin_child(&mut self) {
        self.own_spare = None;
    }

    /// Takes a spare for the image that `info` describes, and returns its first slot, which is published.
    pub fn take(&mut self, space: u32, info: &Info) -> Option<MappedSlot> {
        let is_won = |&index: &usize| {
            self.table.state(index).compare_exchange(State::Ready as u32, State::Taken as u32, SeqCst, SeqCst).is_ok()
        };
        let taken = self.wait_for(|| self.table.all_in(State::Ready).find(is_won)).and_then(|index| {
            let slot = self.anchors[index].map_slot(0).inspect_err(|_| self.table.set(index, State::Ready)).ok()?;
            Some((index, slot))
        });
        let Some((index, slot)) = taken else {
            self.table.unrecorded_pid().store(info.pid, SeqCst);
            return None;
        };
        let mailbox = Mailbox::of(&slot);
        mailbox.space.store(space, SeqCst);
        mailbox.write_info(info);
        slot.status().set_rings(1);
        // This makes a thread with a full ring wait for the launcher, which may not have adopted the spare yet.
        slot.status().set_watched(true);
        slot.status().publish(info.clock());
        self.table.set(index, State::Described);
        self.own_spare = Some(index);
        Some(slot)
    }

    /// Waits until this process's spare, if it has one, has its name in the trace. That must be so before an exec,
    /// since a process's images are numbered in the order in which their files are created.
    pub fn wait_until_adopted(&self) {
        let is_waiting = |index| self.table.state(index).load(SeqCst) == State::Described as u32;
        self.wait_for(|| (!self.own_spare.is_some_and(is_waiting)).then_some(()));
    }

    /// Has the launcher add slot number `index` to the rings file that begins with `first_slot`, and maps it.
    pub fn add_slot(&self, first_slot: &'static Slot, index: u32) -> Option<MappedSlot> {
        let mailbox = Mailbox::of(first_slot);
        mailbox.wanted_slots.fetch_max(index + 1, SeqCst);
        self.wait_for(|| (mailbox.granted_slots.load(SeqCst) > index).then_some(()))?;
        Anchor::of(first_slot).map_slot(index).ok()
    }
}
