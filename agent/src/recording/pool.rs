//! All the lanes of an image. A thread's end is not hooked: a new thread finds a lane whose owner is gone.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io;
use trace::live::MappedSlot;

use super::Image;
use super::lane::Seat;
use super::writer::{HAS_RIVALS, Writer};
use crate::memory;
use crate::thread::{self, Thread};

/// How many owners a new thread asks the kernel about before it makes a lane of its own.
const PROBES: usize = 16;
/// How many lanes a process sets aside before it gives up its rights.
const SPARES: usize = 16;

struct Lease {
    seat: NonNull<Seat>,
    /// 0 for a spare.
    tid: u32,
    /// The owner's [`Thread::key`].
    key: usize,
}

#[derive(Default)]
pub struct Pool {
    leases: Vec<Lease>,
    next_probe: usize,
    /// The process whose threads own the lanes.
    pid: u32,
}

impl Pool {
    /// A lane for the calling thread; `is_first` if it has none yet.
    pub(super) fn assign(&mut self, image: &'static Image, key: usize, is_first: bool) -> io::Result<&'static Seat> {
        HAS_RIVALS.fetch_or(is_first && !self.leases.is_empty(), SeqCst);
        // libc hands the storage of a thread that has ended to a new one.
        let predecessor = || self.leases.iter().position(|lease| is_first && lease.key == key);
        let index = match predecessor().or_else(|| self.find_orphan()).or_else(|| self.spares().next()) {
            Some(index) => index,
            None => self.grow(image)?,
        };
        let lease = &mut self.leases[index];
        (lease.tid, lease.key) = (thread::tid(), key);
        // SAFETY: it stays mapped until the pool is abandoned, and its last owner has ended.
        unsafe {
            lease.seat.as_ref().assign(lease.tid);
            Ok(lease.seat.as_ref())
        }
    }

    fn spares(&self) -> impl Iterator<Item = usize> {
        (0..self.leases.len()).filter(|&index| self.leases[index].tid == 0)
    }

    pub(super) fn stock_up(&mut self, image: &'static Image) {
        while self.spares().count() < SPARES && self.grow(image).is_ok() {}
    }

    fn find_orphan(&mut self) -> Option<usize> {
        let count = self.leases.len();
        (0..count.min(PROBES)).find_map(|_| {
            self.next_probe = (self.next_probe + 1) % count;
            let thread = [self.pid as usize, self.leases[self.next_probe].tid as usize, 0, 0, 0, 0];
            // SAFETY: signal 0 only asks whether the thread exists.
            (unsafe { hook::system_call(libc::SYS_tgkill, thread) } == -(libc::ESRCH as isize))
                .then_some(self.next_probe)
        })
    }

    fn grow(&mut self, image: &'static Image) -> io::Result<usize> {
        if self.leases.is_empty() {
            self.pid = thread::pid();
        }
        let ring = self.leases.len() as u32 + 1;
        let slot = MappedSlot::create(&image.files.rings, ring)?;
        let seat = memory::map::<Seat>()?;
        // SAFETY: zeros are valid for the rest of a seat.
        unsafe {
            (&raw mut (*std::cell::UnsafeCell::raw_get(&raw const (*seat.as_ptr()).lane)).writer)
                .write(Writer::new(image, slot, ring))
        };
        image.status.set_rings(ring + 1);
        self.leases.push(Lease { seat, tid: 0, key: 0 });
        Ok(self.leases.len() - 1)
    }

    /// Gives the lanes up, in a forked child: their rings are the parent's.
    pub fn abandon(self) {
        for Lease { seat, key, .. } in self.leases {
            // SAFETY: of the threads that used lanes only this one was copied, and it finds its lanes
            // by the image's number. It keeps one that it holds, as when a signal handler has forked.
            unsafe {
                let writer = &raw mut (*seat.as_ref().lane.get()).writer;
                if key == Thread::current().key() && seat.as_ref().is_held() {
                    (*writer).disown();
                } else {
                    writer.drop_in_place();
                    memory::unmap(seat);
                }
            }
        }
    }
}
