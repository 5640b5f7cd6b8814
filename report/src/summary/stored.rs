//! A summary as a file of the trace: a signature, a checksum, and compressed CBOR.
//!
//! Fields are stored by name, and a missing one reads as zero. So none may be renamed, and a new one needs a default.
//!
//! A launcher keeps the latest file locked, by which readers tell that it is still there to write another.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use trace::read::keep_innermost_ranks;

use super::{Curve, Growing, Part, Summary};
use crate::stacks::Stack;

const SIGNATURE: &[u8] = b"inject totals 2\n";
/// That of the first release. Its CBOR is not compressed, and has no history.
const FIRST_SIGNATURE: &[u8] = b"inject totals 1\n";

fn open(path: &Path) -> Option<File> {
    File::open(Some(path).filter(|path| path.is_file())?).ok()
}

/// Whether a file of totals is from a release whose totals cannot be narrowed.
pub fn lacks_history(path: &Path) -> bool {
    let mut start = [0; FIRST_SIGNATURE.len()];
    open(path).is_some_and(|mut file| file.read_exact(&mut start).is_ok()) && start == FIRST_SIGNATURE
}

/// Whether the launcher that wrote a file may still run. It unlocks a file only after it has put another in its place.
fn has_writer(file: &File, path: &Path) -> bool {
    file.try_lock_shared().is_err()
        || file.metadata().map(|own| own.ino()).ok() != path.metadata().map(|latest| latest.ino()).ok()
}

/// The parts of a summary that are relative to its own start.
struct Timeline {
    wall_ns: u64,
    duration_ns: u64,
    curve: Curve,
}

impl Summary {
    fn timeline(&self) -> Option<Timeline> {
        let timeline = Timeline { wall_ns: self.wall_ns, duration_ns: self.duration_ns, curve: self.curve.clone() };
        (!self.processes.is_empty()).then_some(timeline)
    }

    /// Writes the file by renaming a new one over it, so that a reader never sees a part. The caller must keep the
    /// result open until it has stored the next, or the run is over.
    pub fn store(&self, path: &Path) -> io::Result<File> {
        let mut encoder = BufWriter::new(DeflateEncoder::new(Vec::new(), Compression::fast()));
        ciborium::into_writer(self, &mut encoder).map_err(io::Error::other)?;
        let body = encoder.into_inner()?.finish()?;
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(&[SIGNATURE, &crc32fast::hash(&body).to_le_bytes(), &body].concat())?;
        let _ = file.as_file().try_lock();
        Ok(file.persist(path)?)
    }

    fn load(path: &Path) -> Option<Self> {
        let mut file = open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (signature, rest) = bytes.split_at_checked(SIGNATURE.len())?;
        let (checksum, body) = rest.split_first_chunk()?;
        let mut summary: Self = match signature {
            _ if crc32fast::hash(body).to_le_bytes() != *checksum => return None,
            SIGNATURE => ciborium::from_reader(BufReader::new(DeflateDecoder::new(body))).ok()?,
            FIRST_SIGNATURE => ciborium::from_reader(body).ok()?,
            _ => return None,
        };
        if !summary.histories.iter().all(|history| history.is_sound(summary.processes.len(), summary.stacks_counted()))
        {
            return None;
        }
        if summary.running && !has_writer(&file, path) {
            summary.running = false;
            summary.is_catching_up = false;
            summary.processes.iter_mut().for_each(|process| process.image.running = false);
            summary.gaps.push("the totals end before the run does: its launcher was killed, or this is a copy".into());
        }
        Some(summary)
    }

    /// Adds everything of `other` but its timeline. Fails if its stacks are damaged.
    fn absorb(&mut self, mut other: Self) -> Option<()> {
        let numbers = self.stacks.absorb(&other.stacks)?;
        let first = self.processes.len();
        let renumbered = |stack: Stack| numbers.get(stack.index()).copied().unwrap_or_default();
        self.heap.absorb(&other.heap, first, renumbered);
        self.mapped.absorb(&other.mapped, first, renumbered);
        self.gpu.all.absorb(&other.gpu.all, first, renumbered);
        other
            .gpu
            .places
            .iter()
            .for_each(|(&place, ledger)| self.gpu.places.entry(place).or_default().absorb(ledger, first, renumbered));
        self.python.absorb(&other.python, first, renumbered);
        self.tensors.all.absorb(&other.tensors.all, first, renumbered);
        for (&device, ledger) in &other.tensors.devices {
            self.tensors.devices.entry(device).or_default().absorb(ledger, first, renumbered);
        }
        for process in &mut other.processes {
            let readings = process.resident.iter_mut().chain(&mut process.most_resident);
            let resident = readings
                .flat_map(|resident| resident.mappings.iter_mut().chain(&mut resident.untouched))
                .map(|(stack, _)| stack);
            let failed = process
                .gpu_failures
                .iter_mut()
                .flat_map(|one| one.holders.iter_mut().map(|(stack, _)| stack).chain([&mut one.stack]));
            let failed_tensors = (process.tensors.failures.iter_mut())
                .flat_map(|one| one.holders.iter_mut().map(|(stack, _)| stack).chain([&mut one.stack]));
            let others = process
                .largest_blocks
                .iter_mut()
                .map(|block| &mut block.stack)
                .chain(process.crash.iter_mut().map(|(_, stack)| stack));
            resident.chain(failed).chain(failed_tensors).chain(others).for_each(|stack| *stack = renumbered(*stack));
            process.account.iter_mut().for_each(|account| account.renumber(renumbered));
            process.scan.iter_mut().for_each(|scan| scan.renumber(|stack| renumbered(Stack(stack)).0));
        }
        self.add_growth(other.growing.into_iter().map(|one| Growing { stack: renumbered(one.stack), ..one }));
        keep_innermost_ranks(other.processes.iter_mut().map(|process| &mut process.image));
        self.processes.append(&mut other.processes);
        for history in &mut other.histories {
            history.renumber(|process| process.saturating_add(first as u32), renumbered);
        }
        self.histories.append(&mut other.histories);
        self.running |= other.running;
        self.is_catching_up |= other.is_catching_up;
        self.coverage.absorb(other.coverage);
        self.gaps.append(&mut other.gaps);
        other.remarks.retain(|remark| !self.remarks.contains(remark));
        self.remarks.append(&mut other.remarks);
        self.lost_events = self.lost_events.saturating_add(other.lost_events);
        Some(())
    }

    /// Adds a `part` of the summaries that launchers have stored.
    pub fn add_files(&mut self, paths: &[PathBuf], part: &Part<'_>) {
        let load = |path: &PathBuf| {
            Self::load(path).unwrap_or_else(|| Self::of_gap(format!("the totals in {} are damaged", path.display())))
        };
        let all = Vec::from_iter(paths.iter().map(load));
        let begun = all.iter().chain([&*self]).filter(|summary| !summary.processes.is_empty());
        let first_ns = begun.map(|summary| summary.wall_ns).min().unwrap_or(0);
        let narrow = |summary: Self| {
            let own = part.seen_from(summary.wall_ns.saturating_sub(first_ns));
            summary.narrowed(&own)
        };
        self.add_all(all.into_iter().map(narrow).collect());
    }

    /// Adds summaries of other processes of the same run.
    pub fn add_all(&mut self, others: Vec<Self>) {
        let mut timelines = Vec::from_iter(self.timeline());
        let first_ns = others.iter().chain([&*self]).filter_map(|one| Some(one.timeline()?.wall_ns)).min();
        let shift = |summary: &mut Self| {
            let offset_ns = summary.wall_ns.saturating_sub(first_ns.unwrap_or(0));
            summary
                .histories
                .iter_mut()
                .for_each(|history| history.offset_ns = history.offset_ns.saturating_add(offset_ns));
        };
        shift(self);
        for mut other in others {
            shift(&mut other);
            let timeline = other.timeline();
            match self.absorb(other) {
                Some(()) => timelines.extend(timeline),
                None => self.gaps.push("the stacks in a file of totals are damaged".into()),
            }
        }
        let Some(first_ns) = first_ns.filter(|_| !timelines.is_empty()) else { return };
        self.wall_ns = first_ns;
        let start_ns = |timeline: &Timeline| timeline.wall_ns - first_ns;
        self.curve =
            Curve::sum(&Vec::from_iter(timelines.iter().map(|timeline| (start_ns(timeline), &timeline.curve))));
        let ends = timelines.iter().map(|timeline| start_ns(timeline).saturating_add(timeline.duration_ns));
        self.duration_ns = ends.max().unwrap_or(0);
        if timelines.len() > 1 {
            self.remarks.push("the ranks were added up apart, so the peak of the job is the sum of theirs".into());
        }
    }
}
