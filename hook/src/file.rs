//! The file that a module was loaded from.

use std::ops::Deref;
use std::ptr::{self, NonNull};

use object::NativeEndian;
use object::elf::PT_DYNAMIC;
use object::read::elf::{FileHeader, ProgramHeader};
use rustix::fd::{AsFd, BorrowedFd, IntoRawFd};
use rustix::fs::{self, Mode, OFlags, Stat};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::path::Arg;

use crate::Module;
use crate::dynamic::Elf;

fn with_open<T>(path: impl Arg, work: impl FnOnce(BorrowedFd<'_>) -> Option<T>) -> Option<T> {
    let file = fs::open(path, OFlags::NONBLOCK | OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let result = work(file.as_fd());
    // SAFETY: the descriptor is ours, and is not used again. Dropping it would call libc's `close`.
    unsafe { rustix::io::close(file.into_raw_fd()) };
    result
}

/// A whole file in memory, to be read.
pub struct MappedFile {
    bytes: NonNull<[u8]>,
    /// What the kernel said of the file when it was opened.
    pub status: Stat,
}

impl MappedFile {
    /// Maps the file at a path, and keeps no descriptor.
    pub fn open(path: impl Arg) -> Option<Self> {
        with_open(path, |file| {
            let status = fs::fstat(file).ok()?;
            let length = status.st_size as usize;
            // SAFETY: a new private mapping, at an address that the kernel picks.
            let start = unsafe { mm::mmap(ptr::null_mut(), length, ProtFlags::READ, MapFlags::PRIVATE, file, 0) };
            Some(Self { bytes: NonNull::slice_from_raw_parts(NonNull::new(start.ok()?.cast())?, length), status })
        })
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping lasts until `self` drops.
        unsafe { self.bytes.as_ref() }
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows from it any more.
        let _ = unsafe { mm::munmap(self.bytes.as_ptr().cast(), self.bytes.len()) };
    }
}

impl Module {
    /// The path of its file as the kernel has it: absolute, and without links. This reads the whole list of mappings.
    pub fn mapped_path(&self) -> Option<Vec<u8>> {
        let mut maps = Vec::new();
        with_open(c"/proc/self/maps", |file| {
            let mut buffer = [0; 4096];
            while let count @ 1.. = rustix::io::read(file, &mut buffer).ok()? {
                maps.extend_from_slice(&buffer[..count]);
            }
            Some(())
        })?;
        maps.split(|&byte| byte == b'\n').find_map(|line| {
            let (start, end) = str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.split_once('-')?;
            let addresses = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
            addresses.contains(&self.range().start).then(|| Some(line[memchr::memchr(b'/', line)?..].to_vec()))?
        })
    }

    fn is_from(&self, file: &[u8]) -> Option<()> {
        let segments = Elf::parse(file).ok()?.program_headers(NativeEndian, file).ok()?;
        let dynamic = segments.iter().find(|segment| segment.p_type(NativeEndian) == PT_DYNAMIC)?;
        let address = self.bias().wrapping_add(dynamic.p_vaddr(NativeEndian) as usize);
        (address == self.segment(libc::PT_DYNAMIC)?.start).then_some(())?;
        memchr::memmem::find(file, self.build_id().unwrap_or_default()).map(drop)
    }

    /// Its file, unless that cannot be read or is no longer the one that was loaded.
    pub fn file(&self) -> Option<MappedFile> {
        let is_same = |file: &MappedFile| self.is_from(file).is_some();
        let path = if self.name().is_empty() { c"/proc/self/exe" } else { self.name() };
        // That is the loader if it was run with the program as its argument, and a relative name may be from another folder.
        let by_kernel =
            || (!self.name().to_bytes().starts_with(b"/")).then(|| MappedFile::open(self.mapped_path()?))?;
        MappedFile::open(path).filter(is_same).or_else(|| by_kernel().filter(is_same))
    }
}
