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
pub(super) struct ElfFacts {
    build_id: Vec<u8>,
    has_debug_info: bool,
    /// The name and checksum of its debug file.
    link: Option<(PathBuf, u32)>,
    /// The path and build ID of the debug information that it shares with others.
    shared: Option<(PathBuf, Vec<u8>)>,
}

pub(super) fn map(path: &Path) -> io::Result<Mmap> {
    // Opening a FIFO would wait for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    // SAFETY: the mapped bytes do not change, because linkers and package managers replace a file and do not write into it.
    unsafe { Mmap::map(&File::open(path)?) }
}

impl ElfFacts {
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

fn has_build_id(path: &Path, id: &[u8]) -> bool {
    !id.is_empty() && ElfFacts::of(path).is_ok_and(|facts| facts.build_id == id)
}

/// Reads the file at a path, or says why it is not the module that ran.
pub(super) fn original(module: &Module, path: &Path) -> Result<ElfFacts, String> {
    let facts = ElfFacts::of(path).map_err(|error| error.to_string())?;
    if facts.build_id != module.build_id {
        return Err("it has been rebuilt since the run, and its build ID differs".into());
    }
    let modified_ns = |file: fs::Metadata| file.mtime().wrapping_mul(1_000_000_000).wrapping_add(file.mtime_nsec());
    if module.build_id.is_empty() && fs::metadata(path).map(modified_ns).ok() != Some(module.modified_ns as i64) {
        return Err("it has changed since the run, and has no build ID".into());
    }
    Ok(facts)
}

/// Where to look besides a module's own path and the system's debug files.
#[derive(Clone, Default)]
pub struct Search {
    /// Copies of other machines' root folders.
    pub sysroots: Vec<PathBuf>,
    /// Folders with files by build ID.
    pub debug_folders: Vec<PathBuf>,
}

impl Search {
    /// The path under each sysroot, and then on this machine.
    fn rooted<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
        self.sysroots.iter().map(move |root| root.join(path.strip_prefix("/").unwrap_or(path))).chain([path.to_owned()])
    }

    fn by_build_id(&self, id: &[u8]) -> Option<PathBuf> {
        let digits = String::from_iter(id.iter().map(|byte| format!("{byte:02x}")));
        let (first, rest) = digits.split_at_checked(2)?;
        // The first four are gdb's layout, and the last two are those of debuginfod's cache.
        let names = [".build-id/", ""].map(|top| [".debug", ""].map(|end| format!("{top}{first}/{rest}{end}")));
        let names =
            [names.as_flattened(), &["debuginfo", "executable"].map(|name| format!("{digits}/{name}"))].concat();
        let folders = self.debug_folders.iter().cloned().chain(self.rooted(DEBUG_ROOT.as_ref()));
        folders.flat_map(|folder| names.iter().map(move |name| folder.join(name))).find(|path| has_build_id(path, id))
    }

    /// Looks where gdb does for the debug file that the module at `path` names.
    fn by_link(&self, module: &Module, path: &Path, (name, crc): (PathBuf, u32)) -> Option<PathBuf> {
        let real = fs::canonicalize(path).ok()?;
        let folder = real.parent()?;
        let own = fs::canonicalize(module.path()).unwrap_or_else(|_| module.path().into());
        let central = Path::new(DEBUG_ROOT).join(own.parent()?.strip_prefix("/").ok()?);
        let matches = |path: &PathBuf| {
            has_build_id(path, &module.build_id) || map(path).is_ok_and(|file| crc32fast::hash(&file) == crc)
        };
        let folders = [folder.to_owned(), folder.join(".debug")].into_iter().chain(self.rooted(&central));
        folders.map(|folder| folder.join(&name)).filter(|path| *path != real).find(matches)
    }

    fn shared_part(&self, debug_file: &Path) -> Option<PathBuf> {
        let (name, id) = ElfFacts::of(debug_file).ok()?.shared?;
        let beside = fs::canonicalize(debug_file).ok()?.parent()?.join(name);
        Some(beside).filter(|path| has_build_id(path, &id)).or_else(|| self.by_build_id(&id))
    }

    /// Opens the best source of names for a module, or says why there is none.
    pub(super) fn load(&self, module: &Module) -> Result<Loader, String> {
        if cfg!(fuzzing) {
            return Err("a fuzzer's input must not lead to real files".into());
        }
        let tries = self.rooted(module.path()).map(|path| original(module, &path).map(|facts| (path, facts)));
        let installed = || self.by_build_id(&module.build_id);
        let path = match tries.reduce(Result::or).expect("there is the module's own path") {
            Ok((path, facts)) if facts.has_debug_info => path,
            Ok((path, facts)) => installed().or_else(|| self.by_link(module, &path, facts.link?)).unwrap_or(path),
            Err(why) => installed().ok_or(why)?,
        };
        Loader::new_with_sup(&path, self.shared_part(&path))
            .map_err(|error| format!("cannot read {}: {error}", path.display()))
    }
}
