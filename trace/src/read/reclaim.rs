//! Gives back the disk space of the events that a tail has consumed, and then deletes their files.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::fs::{self, FallocateFlags, OFlags};

use super::index::Image;
use crate::file::File;
use crate::folder::{Folder, ImageName};
use crate::message::Ending;

/// Holes begin and end at multiples of this, so that they free whole blocks.
const HOLE_BYTES: u64 = 64 << 10;
/// How long the next program of a process may take to begin its image.
const EXEC_PATIENCE: Duration = Duration::from_secs(2);

/// Frees the blocks within a range of a file, which keeps its length. Returns where the next such range should start.
pub fn punch(path: &CStr, range: Range<u64>) -> u64 {
    let start = range.start.next_multiple_of(HOLE_BYTES);
    let end = range.end / HOLE_BYTES * HOLE_BYTES;
    if start >= end {
        return range.start;
    }
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let _ = File::open(path, OFlags::WRONLY).and_then(|file| fs::fallocate(file, flags, start, end - start));
    end
}

/// The images of one process ID that have been consumed.
struct Chain {
    serials: BTreeSet<u32>,
    /// When its files may go. `None` if they stay until the run is over.
    due: Option<Instant>,
}

/// The consumed images whose files are still there.
///
/// An image is found by counting up its process ID's serial numbers from 0. So the files of one ID go all together.
#[derive(Default)]
pub struct Ended {
    /// By space and process ID.
    chains: BTreeMap<(u32, u32), Chain>,
}

fn all_of(space: u32, pid: u32) -> std::ops::RangeInclusive<ImageName> {
    ImageName { space, pid, serial: 0 }..=ImageName { space, pid, serial: u32::MAX }
}

impl Ended {
    /// Empties an image's file, and notes when that may go.
    pub fn add(&mut self, image: &Image, events: &CStr) {
        let _ = File::open(events, OFlags::WRONLY | OFlags::TRUNC);
        let ImageName { space, pid, serial } = image.name;
        let chain = self.chains.entry((space, pid)).or_insert(Chain { serials: BTreeSet::new(), due: None });
        // The launcher looks for its own child's file, to know that the agent has started there.
        let is_own_child = image.info.parent_pid == std::process::id();
        let delay = if image.ending == Ending::Exec { EXEC_PATIENCE } else { Duration::ZERO };
        chain.due = (!is_own_child).then(|| Instant::now() + delay);
        chain.serials.insert(serial);
    }

    /// Deletes the files of the processes that are gone, and takes their names out of `known`.
    pub fn remove_finished(&mut self, folder: &Folder, known: &mut BTreeSet<ImageName>) {
        let now = Instant::now();
        self.chains.retain(|&(space, pid), Chain { serials, due }| {
            let name = |serial| ImageName { space, pid, serial };
            let is_finished = due.is_some_and(|due| due <= now)
                && known.range(all_of(space, pid)).all(|name| serials.contains(&name.serial))
                && !folder.has(name(serials.last().map_or(0, |last| last.saturating_add(1))));
            if is_finished {
                for &serial in serials.iter().rev() {
                    if fs::unlink(folder.image(name(serial)).events).is_ok() {
                        known.remove(&name(serial));
                    }
                }
            }
            !is_finished
        });
    }

    /// Deletes all their files.
    pub fn remove_all(&mut self, folder: &Folder) {
        for ((space, pid), chain) in std::mem::take(&mut self.chains) {
            for serial in chain.serials {
                let _ = fs::unlink(folder.image(ImageName { space, pid, serial }).events);
            }
        }
    }
}
