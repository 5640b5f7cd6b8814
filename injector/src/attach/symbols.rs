//! Saves in the trace the symbols of modules that only the process can find, as in a container. Its agent cannot, since it
//! cannot open the trace.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use protocol::settings::Settings;
use protocol::symbols::elf::{Elf, Keep};
use protocol::symbols::saved;
use trace::message::Module;

use super::process::Mapping;
use super::{Target, is_same_file};

/// The files of such modules, by their names in the trace. A mapped file outlasts its container.
#[derive(Default)]
pub struct HiddenModules(BTreeMap<PathBuf, Mmap>);

/// A mapping's module and file, unless this process finds that file at the same path.
fn open_hidden(target: &Target, mapping: &Mapping) -> Option<(Module, Mmap)> {
    let exact = format!("/proc/{}/map_files/{:x}-{:x}", target.pid(), mapping.range.start, mapping.range.end);
    // Only root may follow the first.
    let by_name = target.process.path("root").join(mapping.name.trim_start_matches('/'));
    let path = [exact.into(), by_name].into_iter().find(|path: &PathBuf| path.is_file())?;
    // After a `chroot` the kernel gives this process another path than the one that the agent records.
    let is_visible =
        is_same_file(&path, mapping.name.as_ref()) && is_same_file(&target.process.path("root"), "/".as_ref());
    let file = File::open(Some(path).filter(|_| !is_visible)?).ok()?;
    let status = file.metadata().ok()?;
    // SAFETY: the mapped bytes do not change, because nobody writes into the file of code that is running.
    let bytes = unsafe { Mmap::map(&file) }.ok()?;
    let build_id = Elf::parse(&bytes)?.build_id().into();
    let modified_ns = status.mtime().wrapping_mul(1_000_000_000).wrapping_add(status.mtime_nsec()) as u64;
    Some((Module { path: mapping.name.clone().into(), build_id, modified_ns, ..Module::default() }, bytes))
}

impl HiddenModules {
    /// Adds those that the process has now.
    pub fn look_at(&mut self, target: &Target) {
        let mappings = target.process.mappings().unwrap_or_default();
        let is_module =
            |mapping: &&Mapping| mapping.is_executable && mapping.inode != 0 && !mapping.name.contains("libagent.so");
        let hidden = mappings.iter().filter(is_module).filter_map(|mapping| open_hidden(target, mapping));
        self.0.extend(hidden.map(|(module, bytes)| (saved::path("".as_ref(), &module), bytes)));
    }

    /// Writes each one's symbols into a trace's folder, with its DWARF if that is not too large.
    pub fn save(self, settings: &Settings, trace: &Path) -> io::Result<()> {
        let most = saved::most_bytes(settings);
        for (name, bytes) in self.0.iter().filter(|(name, _)| !trace.join(name).exists()) {
            let mut copies =
                [Keep::Dwarf, Keep::Symbols].into_iter().filter_map(|keep| Elf::parse(bytes)?.without_code(keep));
            if let Some(pieces) = copies.find(|pieces| pieces.iter().map(|piece| piece.len()).sum::<usize>() <= most) {
                let mut file = tempfile::NamedTempFile::new_in(trace)?;
                pieces.iter().try_for_each(|piece| file.write_all(piece))?;
                file.persist(trace.join(name))?;
            }
        }
        Ok(())
    }
}
