//! Tells when a trace has grown too large to go on keeping events: for `--max-trace`, or for its disk.

use std::time::{Duration, Instant};

use report::live::Overflow;
use trace::clock::thread_cpu_ns;
use trace::folder::Folder;

/// Going over to totals begins this share of the trace's size short of the limit. Events keep coming while the launcher
/// finds its way through the old ones, and the totals need room too.
const HEADROOM_SHARE: u64 = 8;
/// A disk is nearly full with less than a twentieth free, within these bounds.
const SMALLEST_RESERVE: u64 = 8 << 20;
const LARGEST_RESERVE: u64 = 1 << 30;
/// Measuring takes at most this share of the launcher's time.
const MEASURING_SHARE: u32 = 50;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);
/// This near to `--max-trace`, a few drains could use up the headroom, so each is measured.
const NEAR_BYTES: u64 = 32 << 20;

/// A file system's size and free space, in bytes.
#[derive(Clone, Copy)]
struct Disk {
    total: u64,
    free: u64,
}

impl Disk {
    fn of(folder: &Folder) -> Option<Self> {
        let status = rustix::fs::statvfs(folder.path()).ok().filter(|status| status.f_blocks > 0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(status.f_frsize);
        Some(Self { total: bytes(status.f_blocks), free: bytes(status.f_bavail) })
    }

    fn reserve(self, trace_bytes: u64) -> u64 {
        (self.total / 20).clamp(SMALLEST_RESERVE, LARGEST_RESERVE).max(trace_bytes / HEADROOM_SHARE)
    }

    /// A trace that is small beside the space that is left keeps its events, since giving them up would gain little.
    fn is_nearly_full(self, trace_bytes: u64) -> bool {
        self.free < self.reserve(trace_bytes) && trace_bytes > self.free
    }
}

pub struct Limit {
    /// The whole trace, and the part of it that this launcher writes.
    trace: Folder,
    folder: Folder,
    /// `--max-trace`, or 0.
    max_bytes: u64,
    /// How many ranks share that, and this part's size when they were counted.
    ranks: u64,
    counted_at_bytes: u64,
    due: Instant,
}

impl Limit {
    pub fn new(trace: Folder, folder: Folder, max_bytes: u64) -> Self {
        Self { trace, folder, max_bytes, ranks: 1, counted_at_bytes: 0, due: Instant::now() }
    }

    /// This launcher's share of `--max-trace`, less a `1 / margin` of it.
    fn own_bytes(&self, margin: u64) -> u64 {
        let share = self.max_bytes / self.ranks;
        if self.max_bytes == 0 { u64::MAX } else { share - share / margin }
    }

    /// Why the trace must give up its events now, if it must. It measures only when that is due.
    pub fn check(&mut self) -> Option<Overflow> {
        (Instant::now() >= self.due).then_some(())?;
        // By the wall clock, a launcher that has had to wait for a core would not look again for a long time.
        let start_ns = thread_cpu_ns();
        // No trace is larger than what is used of its disk, so a disk with room saves adding up the files.
        let disk = Disk::of(&self.folder).filter(|disk| disk.is_nearly_full(disk.total.saturating_sub(disk.free)));
        let bytes = if self.max_bytes > 0 || disk.is_some() { self.folder.bytes_on_disk() } else { 0 };
        // Ranks may still be starting, but a shared file system should not be asked often.
        if self.trace.path() != self.folder.path() && bytes > self.counted_at_bytes / 4 * 5 {
            self.ranks = (self.trace.parts().len() as u64).saturating_sub(1).max(1);
            self.counted_at_bytes = bytes;
        }
        let cost = Duration::from_nanos(thread_cpu_ns().saturating_sub(start_ns));
        let is_near = bytes.saturating_add(NEAR_BYTES) > self.own_bytes(HEADROOM_SHARE);
        self.due =
            Instant::now() + if is_near { Duration::ZERO } else { SHORTEST_INTERVAL.max(cost * MEASURING_SHARE) };
        if bytes > self.own_bytes(HEADROOM_SHARE) {
            return Some(Overflow::MaxTrace(self.max_bytes));
        }
        disk.filter(|disk| disk.is_nearly_full(bytes.saturating_mul(self.ranks))).map(|disk| Overflow::Disk(disk.free))
    }

    /// Whether more events may go to disk, while the launcher works through the old ones.
    pub fn has_room(&self) -> bool {
        Disk::of(&self.folder).is_none_or(|disk| disk.free > SMALLEST_RESERVE / 2)
            && (self.max_bytes == 0 || self.folder.bytes_on_disk() < self.own_bytes(2 * HEADROOM_SHARE))
    }

    /// `--max-trace`, if the trace is larger than that. It measures only when that is due.
    pub fn exceeded(&mut self) -> Option<u64> {
        let start = Some(Instant::now()).filter(|&now| self.max_bytes > 0 && now >= self.due)?;
        let is_exceeded = self.folder.bytes_on_disk() > self.max_bytes / self.ranks;
        self.due = Instant::now() + start.elapsed() * MEASURING_SHARE;
        is_exceeded.then_some(self.max_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_disk_is_nearly_full_only_for_a_trace_that_matters_to_it() {
        let with = |free| Disk { total: 1000 * GIB, free };
        assert!(!with(2 * GIB).is_nearly_full(8 * GIB));
        assert!(with(GIB / 2).is_nearly_full(GIB));
        assert!(!with(GIB / 2).is_nearly_full(GIB / 100));
        assert!(with(40 * GIB).is_nearly_full(400 * GIB), "a large trace takes long to add up");
    }
}
