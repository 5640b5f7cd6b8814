//! Reads a process's memory, without touching the pages that it has never written.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Context;
use rangemap::RangeSet;
use trace::residency::Backing;

use super::threads::explain;
use crate::attach::process::{Mapping, Process};

/// Memory that is read in order comes in pieces of this many words.
const WINDOW_WORDS: usize = 32 << 10;
/// Single words come from a cache of this many lines, each of which lies within one page.
const LINES: usize = 1024;
const LINE_WORDS: usize = 512;
const LINE_BYTES: u64 = 8 * LINE_WORDS as u64;
/// Bits of an entry of `pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_FILE: u64 = 1 << 61;

/// Fills as much of `words` as can be read, and returns how many that is.
fn read_into(process: &Process, address: u64, words: &mut [u64]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: size_of_val(words) };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: size_of_val(words) };
    // SAFETY: the kernel writes only within `words`.
    let bytes = unsafe { libc::process_vm_readv(process.tid as i32, &local, 1, &remote, 1, 0) };
    usize::try_from(bytes).map(|bytes| bytes / 8).map_err(|_| io::Error::last_os_error())
}

pub fn read_words<const N: usize>(process: &Process, address: u64) -> anyhow::Result<[u64; N]> {
    let mut words = [0; N];
    anyhow::ensure!(read_into(process, address, &mut words).map_err(explain)? == N, "its request cannot be read");
    Ok(words)
}

/// Whether reading it could set a device to work.
fn is_device(mapping: &Mapping) -> bool {
    mapping.name.starts_with("/dev/") && mapping.name != "/dev/zero" && !mapping.name.starts_with("/dev/shm/")
}

/// Adds the pages of a mapping that the process may have put pointers in.
fn add_written(
    pagemap: &File,
    mapping: &Mapping,
    buffer: &mut [[u8; 8]],
    runs: &mut Vec<Range<u64>>,
) -> io::Result<()> {
    let page_bytes = hook::page_size() as u64;
    let pages = mapping.range.start / page_bytes..mapping.range.end / page_bytes;
    for first in pages.clone().step_by(buffer.len()) {
        let count = buffer.len().min((pages.end - first) as usize);
        pagemap.read_exact_at(buffer[..count].as_flattened_mut(), first * 8)?;
        for (page, &entry) in (first..).zip(&buffer[..count]) {
            let entry = u64::from_ne_bytes(entry);
            if entry & (PRESENT | SWAPPED) != 0 && (entry & OF_FILE == 0 || mapping.is_shared && mapping.is_writable) {
                let start = page * page_bytes;
                match runs.last_mut() {
                    Some(run) if run.end == start => run.end += page_bytes,
                    _ => runs.push(start..start + page_bytes),
                }
            }
        }
    }
    Ok(())
}

pub struct Memory<'a> {
    pub process: &'a Process,
    /// In the order of their addresses.
    pub mappings: Vec<Mapping>,
    pub agents: RangeSet<u64>,
    /// The pages that may have pointers, in order.
    written: Vec<Range<u64>>,
    window: Vec<u64>,
    /// The addresses that the window has.
    windowed: Range<u64>,
    /// The address of each line of the cache.
    line_starts: Vec<Option<u64>>,
    lines: Vec<u64>,
    /// A failure that is not about an address. What has been read since then is not to be trusted.
    failure: Option<io::Error>,
}

impl<'a> Memory<'a> {
    pub fn of(process: &'a Process) -> anyhow::Result<Self> {
        let mappings = process.mappings().map_err(explain)?;
        let areas = protocol::residency::areas(&format!("{}/task/{}", process.pid, process.tid));
        let own =
            areas.context("its smaps cannot be read")?.into_iter().filter(|area| area.backing() == Backing::Agent);
        let agents = RangeSet::from_iter(own.map(|area| area.start..area.end));
        let pagemap = File::open(process.path("pagemap")).map_err(explain).context("its pagemap cannot be read")?;
        let mut buffer = vec![[0; 8]; 16 << 10];
        let mut written = Vec::new();
        let is_kernels = |mapping: &Mapping| mapping.name.starts_with("[v");
        for mapping in mappings.iter().filter(|one| one.is_readable && !is_device(one) && !is_kernels(one)) {
            add_written(&pagemap, mapping, &mut buffer, &mut written).context("its pagemap cannot be read")?;
        }
        Ok(Self {
            process,
            mappings,
            agents,
            written,
            window: vec![0; WINDOW_WORDS],
            windowed: 0..0,
            line_starts: vec![None; LINES],
            lines: vec![0; LINES * LINE_WORDS],
            failure: None,
        })
    }

    /// Fails if some memory that is there could not be read.
    pub fn check(&mut self) -> anyhow::Result<()> {
        self.failure.take().map_or(Ok(()), |error| Err(explain(error)))
    }

    pub fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        let index = self.mappings.partition_point(|mapping| mapping.range.end <= address);
        self.mappings.get(index).filter(|mapping| mapping.range.contains(&address))
    }

    /// The mappings that have a part of a range.
    pub fn mappings_in(&self, range: Range<u64>) -> impl Iterator<Item = &Mapping> {
        let first = self.mappings.partition_point(|mapping| mapping.range.end <= range.start);
        self.mappings[first..].iter().take_while(move |mapping| mapping.range.start < range.end)
    }

    /// The parts of a range that the process has written to.
    pub fn written_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.written.partition_point(|run| run.end <= range.start);
        let runs = self.written[first..].iter().take_while(move |run| run.start < range.end);
        runs.map(move |run| run.start.max(range.start)..run.end.min(range.end))
    }

    fn note(failure: &mut Option<io::Error>, outcome: io::Result<usize>) -> usize {
        outcome.unwrap_or_else(|error| {
            if error.raw_os_error() != Some(libc::EFAULT) {
                *failure = Some(error);
            }
            0
        })
    }

    /// Moves the window to the first readable word from `address` on, if there is one before `end`.
    #[inline(never)]
    fn move_window(&mut self, mut address: u64, end: u64) -> Option<()> {
        while address < end {
            let run = self.written_in(address..u64::MAX).next().filter(|run| run.start < end)?;
            let wanted = WINDOW_WORDS.min(((run.end - run.start) / 8) as usize);
            let count = Self::note(&mut self.failure, read_into(self.process, run.start, &mut self.window[..wanted]));
            self.windowed = run.start..run.start + 8 * count as u64;
            if count > 0 {
                return Some(());
            }
            address = (run.start + 1).next_multiple_of(LINE_BYTES);
        }
        None
    }

    /// Shows `visit` each aligned word of a range that is not zero, with its address. It is quickest for ranges in order.
    #[inline]
    pub fn each_word(&mut self, range: Range<u64>, mut visit: impl FnMut(u64, u64)) {
        let mut address = range.start.next_multiple_of(8);
        let end = range.end & !7;
        while address < end {
            if !self.windowed.contains(&address) {
                let Some(()) = self.move_window(address, end) else { return };
                address = self.windowed.start;
            }
            let stop = end.min(self.windowed.end);
            let [first, last] = [address, stop].map(|at| ((at - self.windowed.start) / 8) as usize);
            for &word in &self.window[first..last] {
                if word != 0 {
                    visit(address, word);
                }
                address += 8;
            }
        }
    }

    /// The word at any aligned address.
    pub fn word(&mut self, address: u64) -> Option<u64> {
        address.is_multiple_of(8).then_some(())?;
        let start = address - address % LINE_BYTES;
        let index = (start / LINE_BYTES) as usize % LINES;
        let line = &mut self.lines[index * LINE_WORDS..][..LINE_WORDS];
        if self.line_starts[index] != Some(start) {
            self.line_starts[index] = None;
            (Self::note(&mut self.failure, read_into(self.process, start, line)) == LINE_WORDS).then_some(())?;
            self.line_starts[index] = Some(start);
        }
        Some(line[((address - start) / 8) as usize])
    }

    pub fn byte(&mut self, address: u64) -> Option<u8> {
        Some(self.word(address & !7)?.to_ne_bytes()[address as usize % 8])
    }

    /// The start of a C string.
    pub fn c_string(&mut self, address: u64, most: usize) -> String {
        let bytes =
            (0..most as u64).map_while(|index| self.byte(address.checked_add(index)?).filter(|&byte| byte != 0));
        String::from_utf8_lossy(&Vec::from_iter(bytes)).into()
    }
}
