//! A summary as a file of the trace: a signature, a checksum, and CBOR.
//!
//! Fields are stored by name, and a missing one reads as zero. So none may be renamed, and a new one needs a default.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use trace::read::keep_innermost_ranks;

use super::{Curve, Summary};
use crate::stacks::Stack;

const SIGNATURE: &[u8] = b"inject totals 1\n";

/// The parts of a summary that are relative to its own start.
struct Timeline {
    wall_ns: u64,
    duration_ns: u64,
    curve: Curve,
}

impl Summary {
    fn timeline(&self) -> Timeline {
        Timeline { wall_ns: self.wall_ns, duration_ns: self.duration_ns, curve: self.curve.clone() }
    }

    /// Writes the file by renaming a new one over it, so that a reader never sees a part.
    pub fn store(&self, path: &Path) -> io::Result<()> {
        let mut body = Vec::new();
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        ciborium::into_writer(self, &mut body).map_err(io::Error::other)?;
        file.write_all(&[SIGNATURE, &crc32fast::hash(&body).to_le_bytes(), &body].concat())?;
        Ok(file.persist(path).map(drop)?)
    }

    fn load(path: &Path) -> Option<Self> {
        let bytes = std::fs::read(Some(path).filter(|path| path.is_file())?).ok()?;
        let (checksum, body) = bytes.strip_prefix(SIGNATURE)?.split_first_chunk()?;
        (crc32fast::hash(body).to_le_bytes() == *checksum).then(|| ciborium::from_reader(body).ok())?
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
        }
        keep_innermost_ranks(other.processes.iter_mut().map(|process| &mut process.image));
        self.processes.append(&mut other.processes);
        self.coverage.absorb(other.coverage);
        self.gaps.append(&mut other.gaps);
        other.remarks.retain(|remark| !self.remarks.contains(remark));
        self.remarks.append(&mut other.remarks);
        self.lost_events = self.lost_events.saturating_add(other.lost_events);
        Some(())
    }

    /// Adds the summaries that launchers have stored.
    pub fn add_files(&mut self, paths: &[PathBuf]) {
        if paths.is_empty() {
            return;
        }
        let mut timelines = Vec::from_iter((!self.processes.is_empty()).then(|| self.timeline()));
        for path in paths {
            let absorbed = Self::load(path).and_then(|other| {
                let timeline = other.timeline();
                self.absorb(other).map(|()| timeline)
            });
            match absorbed {
                Some(timeline) => timelines.push(timeline),
                None => self.gaps.push(format!("the totals in {} are damaged", path.display())),
            }
        }
        let Some(first_ns) = timelines.iter().map(|timeline| timeline.wall_ns).min() else { return };
        let start_ns = |timeline: &Timeline| timeline.wall_ns - first_ns;
        self.curve =
            Curve::sum(&Vec::from_iter(timelines.iter().map(|timeline| (start_ns(timeline), &timeline.curve))));
        let ends = timelines.iter().map(|timeline| start_ns(timeline).saturating_add(timeline.duration_ns));
        self.duration_ns = ends.max().unwrap_or(0);
        if timelines.len() > 1 {
            self.remarks.push("with --aggregate, the peak of a job is the sum of its ranks' peaks".into());
        }
    }
}
