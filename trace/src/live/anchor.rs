//! Keeps a rings file within reach of a process that can no longer open it, without holding a descriptor.
//!
//! `mremap` with an old size of zero makes a second mapping of a shared file, of any length. So one mapped page at the
//! start of the file is enough to map any slot later.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use rustix::fs::OFlags;
use rustix::io::{self, Errno};
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::{MappedSlot, SLOT_BYTES, Slot};
use crate::file::File;

/// A shared mapping of the start of a rings file.
#[derive(Clone, Copy)]
pub struct Anchor {
    start: *mut c_void,
}

impl Anchor {
    /// Maps the start of a file, which is created empty if need be. The page is inaccessible, since the file may have
    /// no bytes there.
    pub fn create(path: &CStr) -> io::Result<Self> {
        Self::of_file(&File::open(path, OFlags::RDWR | OFlags::CREATE)?)
    }

    /// [`Anchor::create`] for a file that is open.
    pub fn of_file(file: &File) -> io::Result<Self> {
        // SAFETY: a new mapping, at an address that the kernel picks.
        let start = unsafe { mm::mmap(ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::SHARED, file, 0)? };
        Ok(Self { start })
    }

    /// Gives the file up.
    ///
    /// # Safety
    ///
    /// The anchor must not be [of](Anchor::of) a slot, and no copy of it may be used afterwards.
    pub unsafe fn unmap(self) {
        // SAFETY: the page is this anchor's own mapping, which nothing uses any more.
        let _ = unsafe { mm::munmap(self.start, 1) };
    }

    /// Uses a file's first slot as its anchor.
    pub fn of(first_slot: &'static Slot) -> Self {
        Self { start: ptr::from_ref(first_slot).cast_mut().cast() }
    }

    /// Maps slot number `index`. The file must have that slot, or else touching it is a SIGBUS.
    pub fn map_slot(self, index: u32) -> io::Result<MappedSlot> {
        let offset = index as usize * SLOT_BYTES;
        // SAFETY: with an old size of zero, the anchor's own mapping stays as it is. The other calls change only the
        // new mapping, which nothing else knows of.
        unsafe {
            let file_start = mm::mremap(self.start, 0, offset + SLOT_BYTES, MremapFlags::MAYMOVE)?;
            if offset > 0 {
                let _ = mm::munmap(file_start, offset);
            }
            let start = file_start.byte_add(offset);
            let slot = MappedSlot { slot: NonNull::new(start.cast()).ok_or(Errno::NOMEM)? };
            mm::mprotect(start, SLOT_BYTES, MprotectFlags::READ | MprotectFlags::WRITE)?;
            // Without this, the first touch reads ahead through the whole file.
            let _ = mm::madvise(start, SLOT_BYTES, mm::Advice::Random);
            Ok(slot)
        }
    }
}
