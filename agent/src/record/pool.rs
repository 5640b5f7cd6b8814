//! All the thread recorders of an image. A thread's end is not hooked: a new thread reuses a recorder whose owner is gone.
//!
//! When recording stops, a thread may be about to use its recorder, and nothing tells when it has. So the recorders are
//! retired: they lose their files and keep their memory, for their owners to take up again at the next attachment.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use protocol::spares::Client;
use rustix::io;
use trace::live::{MappedSlot, Slot};

use super::access::Access;
use super::image::Image;
use super::thread_recorder::RecorderCell;
use super::writer::{NEEDS_FULL_CLOCK, Writer};
use crate::sys::{memory, sandbox, thread};

/// How many owners a new thread asks the kernel about, before it makes a recorder of its own.
const PROBES: usize = 16;
/// How many recorders a process sets aside before it gives up its rights.
const SPARES: usize = 16;

/// A recorder and its owner.
struct Entry {
    cell: NonNull<RecorderCell>,
    /// The slot of its ring, which stays mapped until its writer is dropped.
    slot: &'static Slot,
    /// 0 for a spare.
    tid: u32,
    /// The owner's [`thread::key`].
    key: usize,
}

#[derive(Default)]
pub struct Pool {
    entries: Vec<Entry>,
    /// The recorders of earlier images of this process.
    retired: Vec<Entry>,
    next_probe: usize,
    /// The process whose threads own the recorders.
    pid: u32,
}

impl Pool {
    /// A recorder for the calling thread; `is_first` if it has none yet.
    pub fn assign(
        &mut self,
        image: &'static Image,
        is_first: bool,
        access: &Access,
    ) -> io::Result<&'static RecorderCell> {
        if is_first && !self.entries.is_empty() {
            NEEDS_FULL_CLOCK.store(true, SeqCst);
            image.status.keep_exact_until(u64::MAX);
        }
        let key = thread::key();
        // A thread that had the same storage has ended.
        let predecessor = self.entries.iter().position(|entry| is_first && entry.key == key);
        let index = match predecessor.or_else(|| self.find_orphan()).or_else(|| self.spares().next()) {
            Some(index) => index,
            None => self.grow(image, access.spares())?,
        };
        let entry = &mut self.entries[index];
        entry.tid = thread::tid();
        entry.key = key;
        // SAFETY: the cell stays mapped until the pool is abandoned. It is new or a spare, or its last owner has ended.
        unsafe {
            entry.cell.as_ref().assign(entry.tid);
            Ok(entry.cell.as_ref())
        }
    }

    fn spares(&self) -> impl Iterator<Item = usize> {
        (0..self.entries.len()).filter(|&index| self.entries[index].tid == 0)
    }

    /// Makes spare recorders.
    pub fn reserve(&mut self, image: &'static Image) {
        while self.spares().count() < SPARES && self.grow(image, None).is_ok() {}
    }

    /// The index of a recorder whose owner has ended, if a few probes find one.
    fn find_orphan(&mut self) -> Option<usize> {
        let count = if sandbox::is_confined() { 0 } else { self.entries.len() };
        (0..count.min(PROBES)).find_map(|_| {
            self.next_probe = (self.next_probe + 1) % count;
            self.has_ended(self.entries[self.next_probe].tid).then_some(self.next_probe)
        })
    }

    fn has_ended(&self, tid: u32) -> bool {
        // SAFETY: signal 0 only asks whether the thread exists.
        let result = unsafe { hook::system_call(libc::SYS_tgkill, [self.pid as usize, tid as usize, 0, 0, 0, 0]) };
        result == -(libc::ESRCH as isize)
    }

    /// Takes out a retired recorder that only the calling thread could be about to use.
    fn take_retired(&mut self) -> Option<NonNull<RecorderCell>> {
        let is_own = |entry: &Entry| {
            // SAFETY: the cell stays mapped until the pool is abandoned.
            let cell = unsafe { entry.cell.as_ref() };
            entry.key == thread::key() && !cell.is_held() && !cell.is_shared.load(Relaxed)
        };
        let is_orphan = |entry: &Entry| entry.tid == 0 || self.has_ended(entry.tid);
        let index = self.retired.iter().position(is_own).or_else(|| self.retired.iter().position(is_orphan))?;
        Some(self.retired.swap_remove(index).cell)
    }

    /// Has whatever is still pushed go nowhere, and gives up the rings' file.
    pub fn retire(&mut self) {
        // SAFETY: each slot is a mapping of its own, and a writer that finds its image over trusts nothing in it.
        self.entries.iter().for_each(|entry| unsafe { entry.slot.disconnect() });
        self.retired.append(&mut self.entries);
    }

    /// The pool for a new image. A forked child has no use for its parent's recorders.
    pub fn for_this_process(self) -> Self {
        if self.pid == thread::pid() {
            return self;
        }
        self.abandon();
        Self::default()
    }

    /// Adds a recorder. If the rings file cannot be opened, a launcher that serves `spares` makes room in it.
    fn grow(&mut self, image: &'static Image, spares: Option<&Client>) -> io::Result<usize> {
        if self.entries.is_empty() {
            self.pid = thread::pid();
        }
        let ring = self.entries.len() as u32 + 1;
        let slot = sandbox::unless_confined(|| {
            MappedSlot::create(&image.files.rings, ring)
                .or_else(|cause| spares.and_then(|spares| spares.add_slot(image.first_slot, ring)).ok_or(cause))
        })?;
        // SAFETY: the entry goes when the writer, which owns the mapping, is dropped.
        let unbound = unsafe { slot.unbound() };
        let cell = match self.take_retired() {
            Some(cell) => {
                // SAFETY: the cell is mapped. Its owner has ended, or is this thread and does not hold it.
                unsafe { cell.as_ref().renew(Writer::new(image, slot, ring)) };
                cell
            }
            None => RecorderCell::map(|| Writer::new(image, slot, ring))?,
        };
        image.status.set_rings(ring + 1);
        self.entries.push(Entry { cell, slot: unbound, tid: 0, key: 0 });
        Ok(self.entries.len() - 1)
    }

    /// Gives the recorders up, in a forked child: their rings are the parent's.
    pub fn abandon(self) {
        for Entry { cell, key, .. } in self.entries.into_iter().chain(self.retired) {
            // SAFETY: of the threads that used recorders only this one was copied, and it will not look for them again,
            // since the image's number has changed. One that it holds, as when a signal handler has forked, stays mapped.
            unsafe {
                let writer = &raw mut (*cell.as_ref().recorder.get()).writer;
                if key == thread::key() && cell.as_ref().is_held() {
                    (*writer).disconnect();
                } else {
                    writer.drop_in_place();
                    (*cell.as_ref().recorder.get()).free_arena();
                    memory::unmap(cell, size_of::<RecorderCell>());
                }
            }
        }
    }
}
