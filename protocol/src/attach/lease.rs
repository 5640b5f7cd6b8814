//! Tells a recorded process whether its attacher is still there, with no thread, descriptor or system call.
//!
//! The lease is a file that starts with a robust mutex. The attacher holds that, and the kernel clears its thread's ID
//! from the mutex's first word when it dies, however it dies.

use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fd::AsFd;
use rustix::fs::{self, OFlags};
use rustix::io::{self, Errno};
use rustix::mm::{self, MapFlags, ProtFlags};
use trace::file::File;
use trace::folder::Folder;

/// A read-only mapping of the lease's first word. It is never unmapped.
#[derive(Clone, Copy)]
pub struct Lease(&'static AtomicU32);

impl Lease {
    /// Where the lease of a trace is.
    pub fn path(folder: &Folder) -> PathBuf {
        folder.live().join("lease")
    }

    /// Maps the lease of a trace.
    pub fn open(folder: &Folder) -> io::Result<Self> {
        Self::map(File::open(Self::path(folder), OFlags::RDONLY)?)
    }

    /// Maps a lease that is open.
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        if fs::fstat(&file)?.st_size == 0 {
            return Err(Errno::NODATA);
        }
        // SAFETY: a new mapping, of a page that the file has. Its first word is only ever loaded.
        unsafe {
            let page = mm::mmap(ptr::null_mut(), size_of::<AtomicU32>(), ProtFlags::READ, MapFlags::SHARED, file, 0)?;
            Ok(Self(&*page.cast()))
        }
    }

    /// The address of its page.
    pub fn address(self) -> usize {
        self.0.as_ptr() as usize
    }

    /// The ID of the thread that holds it, in that thread's own PID namespace.
    pub fn holder(self) -> Option<u32> {
        Some(self.0.load(Relaxed) & libc::FUTEX_TID_MASK).filter(|&id| id != 0)
    }

    /// Gives the file up. The lease then has no holder, for a thread that still looks.
    pub fn close(self) {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the page is this mapping's, and stays readable.
        let _ = unsafe { mm::mmap_anonymous(self.0.as_ptr().cast(), size_of::<AtomicU32>(), ProtFlags::READ, flags) };
    }
}
