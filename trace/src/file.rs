//! Files by raw system calls. The agent must not enter libc for them: there, even `close` can act on
//! a thread's cancellation, or be replaced by another library.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;

use rustix::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use rustix::fs::{self, CWD, Mode, OFlags, RawDir};
use rustix::io::{self, Errno};
use rustix::path::Arg;
use rustix::process::{Resource, getrlimit};

/// An open file.
pub struct File {
    descriptor: RawFd,
}

impl File {
    /// Opens a file that is private to the user if this creates it.
    pub fn open(path: impl Arg, flags: OFlags) -> io::Result<Self> {
        Self::open_at(CWD, path, flags)
    }

    /// [`File::open`], with a relative path starting at `folder`.
    pub fn open_at(folder: BorrowedFd<'_>, path: impl Arg, flags: OFlags) -> io::Result<Self> {
        // Without NONBLOCK, a FIFO in place of a file would hang the caller.
        let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK;
        fs::openat(folder, path, flags, Mode::RUSR | Mode::WUSR).map(Self::from)
    }
}

impl From<OwnedFd> for File {
    fn from(file: OwnedFd) -> Self {
        Self { descriptor: file.into_raw_fd() }
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until `self` drops.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and is not used again.
        unsafe { io::close(self.descriptor) };
    }
}

/// Reads the start of a file.
pub fn read_small(path: impl Arg, buffer: &mut [u8]) -> io::Result<&[u8]> {
    let length = io::read(File::open(path, OFlags::RDONLY)?, &mut *buffer)?;
    Ok(&buffer[..length])
}

/// Shows `visit` each line of a file, without the newline. A very long line comes in parts.
pub fn each_line(path: impl Arg, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
    let file = File::open(path, OFlags::RDONLY)?;
    let mut buffer = [0; 8192];
    let mut filled = 0;
    while let count @ 1.. = io::read(&file, &mut buffer[filled..])? {
        filled += count;
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &buffer[..filled]).chain((filled == buffer.len()).then_some(filled)) {
            if end < filled || start == 0 {
                visit(&buffer[start..end]);
                start = filled.min(end + 1);
            }
        }
        buffer.copy_within(start..filled, 0);
        filled -= start;
    }
    Ok(())
}

/// The names in a folder.
pub fn list(folder: impl Arg) -> io::Result<Vec<CString>> {
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut names = Vec::new();
    let mut entries = RawDir::new(File::open(folder, OFlags::RDONLY | OFlags::DIRECTORY)?, &mut buffer);
    while let Some(entry) = entries.next() {
        names.push(entry?.file_name().to_owned());
    }
    names.retain(|name| ![c".", c".."].contains(&(name as &CStr)));
    Ok(names)
}

/// Fails if a file may not grow to `size`. Asking first keeps the kernel from sending SIGXFSZ.
pub fn check_size_limit(size: impl FnOnce() -> io::Result<u64>) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if size()? > limit => Err(Errno::FBIG),
        _ => Ok(()),
    }
}
