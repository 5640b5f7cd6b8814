//! Saves a module's symbols in the trace if its file may be gone, or be another, when the trace is read.
//!
//! When a run ends, its launcher saves the names on its stacks. So the agent has only to save what the launcher will not
//! find, and what costs next to nothing.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use hook::MappedFile;
use hook::symbols::Exports;
use protocol::symbols::elf::{Elf, Keep};
use protocol::symbols::{perf_map, saved};
use rustix::fs::{self, OFlags};
use rustix::io::{self, Errno};
use trace::file::{File, check_size_limit};
use trace::message::Module;

use super::ProcessRecorder;
use super::modules::LoadedModule;
use crate::sys::lock::{Guarded, Held};
use crate::sys::sandbox;
use crate::sys::settings::settings;

/// What a process spends on modules that will probably still be there. Copying takes about half a millisecond a MiB.
const CHEAP_BYTES: usize = 2 << 20;
/// Events come first: a copy is made only if this much room is left on the disk.
const SPARE_DISK_BYTES: u64 = 256 << 20;

struct State {
    cheap_bytes_left: usize,
    /// The first addresses of the modules that have been on a stack.
    on_stacks: BTreeSet<usize>,
}

static STATE: Guarded<State> = Guarded::new(State { cheap_bytes_left: CHEAP_BYTES, on_stacks: BTreeSet::new() });

/// Where the trace is to have its copy of a module, unless it has one or wants none.
pub(super) fn destination(held: Held<'_>, module: &Module) -> Option<PathBuf> {
    settings().filter(|settings| saved::most_bytes(settings) > 0)?;
    let path = saved::path(saved::trace_folder(ProcessRecorder::get(held)?.folder.path()), module);
    (fs::stat(&path).err() == Some(Errno::NOENT)).then_some(path)
}

/// Writes a new file of the trace. Its first byte comes last, so that a reader takes no unfinished file for a whole one.
pub(super) fn write(path: &Path, pieces: &[Cow<'_, [u8]>]) -> io::Result<()> {
    let Some((first_byte, rest)) = pieces.first().and_then(|piece| piece.split_at_checked(1)) else { return Ok(()) };
    let size = pieces.iter().map(|piece| piece.len() as u64).sum::<u64>();
    check_size_limit(|| Ok(size))?;
    let disk = fs::statfs(path.parent().unwrap_or(path))?;
    if disk.f_blocks != 0 && disk.f_bavail.saturating_mul(disk.f_bsize as u64) < size + SPARE_DISK_BYTES {
        return Err(Errno::NOSPC);
    }
    let file = File::open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    let write_at = |mut offset: u64, mut bytes: &[u8]| {
        while !bytes.is_empty() {
            let count = io::pwrite(&file, bytes, offset)?;
            bytes = &bytes[count..];
            offset += count as u64;
        }
        Ok(offset)
    };
    let mut later = [rest].into_iter().chain(pieces[1..].iter().map(|piece| &**piece));
    later.try_fold(1, write_at).and_then(|_| write_at(0, first_byte)).map(drop).inspect_err(|_| _ = fs::unlink(path))
}

/// Saves a file's symbols and DWARF if those have at most `dwarf_bytes`, or else its symbols if those have at most
/// `symbol_bytes`. Returns the size of what it has saved.
fn save(path: &Path, file: &MappedFile, dwarf_bytes: usize, symbol_bytes: usize) -> Option<usize> {
    let elf = Elf::parse(file)?;
    [(Keep::Dwarf, dwarf_bytes), (Keep::Symbols, symbol_bytes)].into_iter().find_map(|(keep, most)| {
        let pieces = elf.without_code(keep)?;
        let size = pieces.iter().map(|piece| piece.len()).sum();
        (size <= most.min(settings().map_or(0, saved::most_bytes)) && write(path, &pieces).is_ok()).then_some(size)
    })
}

/// Saves the functions that a module exports, which are in memory, in the form of a perf map.
fn save_exports(path: &Path, module: &hook::Module) {
    let line = |symbol: hook::symbols::Symbol<'_>| {
        let start = symbol.function.address.wrapping_sub(module.bias()) as u64;
        perf_map::line(start, symbol.function.size as u64, symbol.name)
    };
    let _ = write(path, &[Exports::of(module).functions().flat_map(line).collect()]);
}

/// Whether a module's file has no name, or was made by the process, as one that is unpacked for a moment is.
fn is_temporary(loaded: &LoadedModule, start_ns: u64) -> bool {
    let path = if loaded.module.is_program() { "/proc/self/exe".as_ref() } else { loaded.description.path() };
    fs::stat(path).is_ok_and(|file| {
        file.st_nlink == 0
            || !loaded.module.is_program() && saved::is_since(file.st_ctime, file.st_ctime_nsec, start_ns)
    })
}

/// Runs when a module has been loaded, before the program can delete its file.
pub fn on_load(held: Held<'_>, loaded: &LoadedModule) {
    let mut state = STATE.borrow_mut(held);
    state.on_stacks.remove(&loaded.range().start);
    let is_system = ["/usr", "/lib", "/lib64"].iter().any(|folder| loaded.description.path().starts_with(folder));
    if is_system || loaded.is_agent || loaded.module.is_vdso() {
        return;
    }
    let mut consider = || {
        let start_ns = ProcessRecorder::get(held)?.info.wall_ns;
        let is_temporary = is_temporary(loaded, start_ns);
        (is_temporary || !saved::is_installed(&loaded.description) && state.cheap_bytes_left > 0).then_some(())?;
        let path = destination(held, &loaded.description)?;
        let most = if is_temporary { usize::MAX } else { state.cheap_bytes_left };
        let size = save(&path, &loaded.module.file()?, most, most)?;
        state.cheap_bytes_left = state.cheap_bytes_left.saturating_sub(size);
        Some(())
    };
    let _ = sandbox::unless_confined(|| Ok(consider()));
}

/// Whether a launcher will save a module's names when the run ends, or else the file can be trusted to stay.
fn is_provided_for(held: Held<'_>, module: &Module) -> bool {
    let is_rank = ProcessRecorder::get(held).is_some_and(|recorder| recorder.info.rank.is_some());
    let view = saved::file_system_view();
    match settings().and_then(|settings| settings.launchers_view).filter(|_| !is_rank) {
        Some(launchers) => view == Some(launchers),
        None => saved::is_installed(module) && view.is_some_and(saved::is_hosts_view),
    }
}

/// Runs when a walk has come to an address in a module.
pub fn on_stack(held: Held<'_>, loaded: &LoadedModule) {
    if !STATE.borrow_mut(held).on_stacks.insert(loaded.range().start) || loaded.is_agent || loaded.module.is_vdso() {
        return;
    }
    let consider = || {
        let path = destination(held, &loaded.description)?;
        match loaded.module.file() {
            Some(file) if file.status.st_nlink > 0 && is_provided_for(held, &loaded.description) => {}
            Some(file) => _ = save(&path, &file, CHEAP_BYTES, usize::MAX),
            None => save_exports(&path, &loaded.module),
        }
        Some(())
    };
    let _ = sandbox::unless_confined(|| Ok(consider()));
}
