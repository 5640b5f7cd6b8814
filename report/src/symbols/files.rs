//! Finds the file that has a module's names, and makes sure that it is of the build that ran.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use addr2line::Loader;
use memmap2::Mmap;
use object::Object as _;
use trace::message::Module;

const DEBUG_ROOT: &str = "/usr/lib/debug";

/// What an ELF file says about itself and its debug files.
struct Facts {
    build_id: Vec<u8>,
    has_debug_info: bool,
    /// The name and checksum of its debug file.
    link: Option<(PathBuf, u32)>,
    /// The path and build ID of the debug information that it shares with others.
    shared: Option<(PathBuf, Vec<u8>)>,
}

fn map(path: &Path) -> io::Result<Mmap> {
    // Opening a FIFO would wait for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    // SAFETY: linkers and package managers replace a file; they do not write into it.
    unsafe { Mmap::map(&File::open(path)?) }
}

impl Facts {
    fn of(path: &Path) -> io::Result<Self> {
        let bytes = map(path)?;
        let file = object::File::parse(&*bytes).map_err(io::Error::other)?;
        let as_path = |name: &[u8]| PathBuf::from(OsStr::from_bytes(name));
        Ok(Self {
            build_id: file.build_id().ok().flatten().unwrap_or_default().to_vec(),
            has_debug_info: file.has_debug_symbols(),
            link: file.gnu_debuglink().ok().flatten().map(|(name, crc)| (as_path(name), crc)),
            shared: file.gnu_debugaltlink().ok().flatten().map(|(name, id)| (as_path(name), id.to_vec())),
        })
    }
}

fn by_build_id(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first()?;
    let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
    Some(format!("{DEBUG_ROOT}/.build-id/{first:02x}/{rest}.debug").into())
}

fn has_build_id(path: &Path, id: &[u8]) -> bool {
    !id.is_empty() && Facts::of(path).is_ok_and(|facts| facts.build_id == id)
}

/// The module's own file, if it is still the one that ran.
fn original(module: &Module) -> Result<Facts, String> {
    let facts = Facts::of(module.path()).map_err(|error| error.to_string())?;
    if facts.build_id != module.build_id {
        return Err("it has been rebuilt since the run, and its build ID differs".into());
    }
    let modified_ns = |file: fs::Metadata| file.mtime().wrapping_mul(1_000_000_000).wrapping_add(file.mtime_nsec());
    if module.build_id.is_empty()
        && fs::metadata(module.path()).map(modified_ns).ok() != Some(module.modified_ns as i64)
    {
        return Err("it has changed since the run, and has no build ID".into());
    }
    Ok(facts)
}

/// Looks where gdb does for the debug file that a module names.
fn by_link(module: &Module, (name, crc): (PathBuf, u32)) -> Option<PathBuf> {
    let real = fs::canonicalize(module.path()).ok()?;
    let folder = real.parent()?;
    let folders =
        [folder.to_owned(), folder.join(".debug"), Path::new(DEBUG_ROOT).join(folder.strip_prefix("/").ok()?)];
    let matches = |path: &PathBuf| {
        has_build_id(path, &module.build_id) || map(path).is_ok_and(|file| crc32fast::hash(&file) == crc)
    };
    folders.into_iter().map(|folder| folder.join(&name)).filter(|path| *path != real).find(matches)
}

fn shared_part(debug_file: &Path) -> Option<PathBuf> {
    let (name, id) = Facts::of(debug_file).ok()?.shared?;
    let beside = fs::canonicalize(debug_file).ok()?.parent()?.join(name);
    [Some(beside), by_build_id(&id)].into_iter().flatten().find(|path| has_build_id(path, &id))
}

/// Opens the best source of names for a module, or says why there is none.
pub fn load(module: &Module) -> Result<Loader, String> {
    if cfg!(fuzzing) {
        return Err("a fuzzer's input must not lead to real files".into());
    }
    let installed = || by_build_id(&module.build_id).filter(|path| has_build_id(path, &module.build_id));
    let path = match original(module) {
        Ok(facts) if facts.has_debug_info => module.path().to_owned(),
        Ok(facts) => installed().or_else(|| by_link(module, facts.link?)).unwrap_or_else(|| module.path().to_owned()),
        Err(why) => installed().ok_or(why)?,
    };
    Loader::new_with_sup(&path, shared_part(&path)).map_err(|error| format!("cannot read {}: {error}", path.display()))
}
