//! A summary as a file of the trace: a signature, a checksum, and CBOR.
//!
//! Fields go by their names, so none may be renamed, and a new one needs a default.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{Curve, Summary};
use crate::stacks::Stack;

const SIGNATURE: &[u8] = b"inject totals 1\n";

impl Summary {
    /// Replaces a file whole, so that a reader never sees a part.
    pub fn store(&self, path: &Path) -> io::Result<()> {
        let (mut body, mut file) = (Vec::new(), tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?);
        ciborium::into_writer(self, &mut body).map_err(io::Error::other)?;
        file.write_all(&[SIGNATURE, &crc32fast::hash(&body).to_le_bytes(), &body].concat())?;
        Ok(file.persist(path).map(drop)?)
    }

    fn load(path: &Path) -> Option<Self> {
        let bytes = std::fs::read(Some(path).filter(|path| path.is_file())?).ok()?;
        let (checksum, body) = bytes.strip_prefix(SIGNATURE)?.split_first_chunk()?;
        (crc32fast::hash(body).to_le_bytes() == *checksum).then(|| ciborium::from_reader(body).ok())?
    }

    fn absorb(&mut self, mut other: Self) -> Option<()> {
        let (numbers, first) = (self.stacks.absorb(&other.stacks)?, self.processes.len());
        let renumbered = |stack: Stack| numbers.get(stack.0 as usize).copied().unwrap_or_default();
        self.heap.absorb(&other.heap, first, renumbered);
        self.mapped.absorb(&other.mapped, first, renumbered);
        self.gpu.all.absorb(&other.gpu.all, first, renumbered);
        other
            .gpu
            .places
            .iter()
            .for_each(|(&place, ledger)| self.gpu.places.entry(place).or_default().absorb(ledger, first, renumbered));
        for process in &mut other.processes {
            let readings = process.resident.iter_mut().chain(&mut process.most_resident);
            let resident = readings
                .flat_map(|resident| resident.mappings.iter_mut().chain(&mut resident.untouched))
                .map(|(stack, _)| stack);
            let failed = process
                .gpu_failures
                .iter_mut()
                .flat_map(|one| one.holders.iter_mut().map(|(stack, _)| stack).chain([&mut one.stack]));
            let others = process
                .largest_blocks
                .iter_mut()
                .map(|block| &mut block.stack)
                .chain(process.crash.iter_mut().map(|(_, stack)| stack));
            resident.chain(failed).chain(others).for_each(|stack| *stack = renumbered(*stack));
            process.account.iter_mut().for_each(|account| account.renumber(renumbered));
        }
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
        let mut curves =
            Vec::from_iter((!self.processes.is_empty()).then(|| (self.wall_ns, self.duration_ns, self.curve.clone())));
        for path in paths {
            let add =
                |other: Self| Some((other.wall_ns, other.duration_ns, other.curve.clone())).zip(self.absorb(other));
            match Self::load(path).and_then(add) {
                Some((curve, ())) => curves.push(curve),
                None => self.gaps.push(format!("the totals in {} are damaged", path.display())),
            }
        }
        let Some(wall_ns) = curves.iter().map(|&(wall_ns, ..)| wall_ns).min().filter(|_| !paths.is_empty()) else {
            return;
        };
        self.curve = Curve::sum(&Vec::from_iter(curves.iter().map(|(own_ns, _, curve)| (own_ns - wall_ns, curve))));
        self.duration_ns = curves
            .iter()
            .map(|(own_ns, duration_ns, _)| duration_ns.saturating_add(own_ns - wall_ns))
            .max()
            .unwrap_or(0);
        self.remarks.extend(
            (curves.len() > 1).then(|| "with --aggregate, the peak of a job is the sum of its ranks' peaks".into()),
        );
    }
}
