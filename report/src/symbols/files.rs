//! Finds the files that have a module's names, and makes sure that they are of the build that ran.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use protocol::symbols::debug_files::{self, SYSTEM_FOLDER};
use protocol::symbols::elf::Elf;
use protocol::symbols::saved;
use trace::message::Module;

use super::debuginfod::Debuginfod;

pub(super) fn map(path: &Path) -> io::Result<Mmap> {
    // Opening a FIFO would wait for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    // SAFETY: the mapped bytes do not change, because linkers and package managers replace a file and do not write into it.
    unsafe { Mmap::map(&File::open(path)?) }
}

/// An ELF file in memory.
pub struct ElfFile {
    pub path: PathBuf,
    pub bytes: Mmap,
}

impl ElfFile {
    pub(super) fn open(path: PathBuf) -> io::Result<Self> {
        let bytes = map(&path)?;
        Elf::parse(&bytes).ok_or_else(|| io::Error::other("it is not a 64-bit ELF file"))?;
        Ok(Self { path, bytes })
    }

    pub fn elf(&self) -> Elf<'_> {
        Elf::parse(&self.bytes).expect("it was parsed when it was opened")
    }

    fn has_dwarf(&self) -> bool {
        [".debug_info", ".zdebug_info"].iter().any(|name| self.elf().has(name))
    }

    /// The files at these paths that have this build ID, or this checksum.
    fn matching(paths: Vec<PathBuf>, build_id: &[u8], checksum: Option<u32>) -> impl Iterator<Item = Self> {
        let opened = paths.into_iter().filter_map(|path| Self::open(path).ok());
        opened.filter(move |file| file.elf().is_debug_file_of(build_id, checksum))
    }

    /// Opens the file at a path, or says why it is not the module that ran.
    fn original(module: &Module, path: PathBuf) -> Result<Self, String> {
        let file = Self::open(path).map_err(|error| error.to_string())?;
        if file.elf().build_id() != module.build_id {
            return Err("it has been rebuilt since the run, and its build ID differs".into());
        }
        let modified_ns = |file: fs::Metadata| file.mtime().wrapping_mul(1_000_000_000).wrapping_add(file.mtime_nsec());
        if module.build_id.is_empty()
            && fs::metadata(&file.path).map(modified_ns).ok() != Some(module.modified_ns as i64)
        {
            return Err("it has changed since the run, and has no build ID".into());
        }
        Ok(file)
    }
}

/// The files that describe a module.
#[derive(Default)]
pub struct ModuleFiles {
    /// Each may have symbols. The module's own comes first, and the one with DWARF last.
    pub all: Vec<ElfFile>,
    /// The part of the DWARF that `dwz` has moved out.
    pub shared: Option<ElfFile>,
    /// Why the module's own file is not among them.
    pub why_missing: Option<String>,
    /// What has gone wrong with a server.
    pub warnings: Vec<String>,
}

impl ModuleFiles {
    /// The one with DWARF.
    pub fn dwarf(&self) -> Option<&ElfFile> {
        self.all.last().filter(|file| file.has_dwarf())
    }

    /// Takes more files, until it has one with DWARF.
    fn add<I: IntoIterator<Item = ElfFile>>(&mut self, find: impl FnOnce(&mut Self) -> I) {
        if self.dwarf().is_none() {
            let mut more = find(self).into_iter();
            while self.dwarf().is_none()
                && let Some(file) = more.next()
            {
                self.all.push(file);
            }
        }
    }
}

/// Where to look besides a module's own path, the system's debug files and debuginfod's cache.
#[derive(Clone, Default)]
pub struct Search {
    /// Copies of other machines' root folders.
    pub sysroots: Vec<PathBuf>,
    /// Folders of debug files.
    pub debug_folders: Vec<PathBuf>,
    /// The folders of the traces that are being read, which have names of their own.
    pub traces: Vec<PathBuf>,
    /// The servers to ask for what is nowhere else.
    pub servers: Option<Arc<Debuginfod>>,
}

impl Search {
    /// The path under each sysroot, and then on this machine.
    pub(super) fn rooted<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
        self.sysroots.iter().map(move |root| root.join(path.strip_prefix("/").unwrap_or(path))).chain([path.to_owned()])
    }

    /// Where the traces would have their copies of a module's symbols.
    pub(super) fn saved<'a>(&'a self, module: &'a Module) -> impl Iterator<Item = PathBuf> + 'a {
        self.traces.iter().map(|trace| saved::path(saved::trace_folder(trace), module))
    }

    fn folders(&self) -> Vec<PathBuf> {
        let cache = debug_files::debuginfod_cache(|name| std::env::var_os(name));
        self.debug_folders.iter().cloned().chain(self.rooted(SYSTEM_FOLDER.as_ref())).chain(cache).collect()
    }

    fn fetch(&self, build_id: &[u8], name: &Path, warnings: &mut Vec<String>) -> Option<ElfFile> {
        self.servers.as_ref()?.fetch(build_id, name, warnings)
    }

    /// Looks for a module's files wherever gdb does, and in the traces.
    pub fn files(&self, module: &Module) -> ModuleFiles {
        let mut files = ModuleFiles::default();
        // A fuzzer's input must not lead to real files.
        if cfg!(fuzzing) || !module.path().is_absolute() {
            return files;
        }
        let real = |path: &Path| fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let build_id = &module.build_id;
        let tries = self.rooted(module.path()).map(|path| ElfFile::original(module, path));
        match tries.reduce(Result::or).expect("there is the module's own path") {
            Ok(own) => files.all.push(own),
            Err(why) => files.why_missing = Some(why),
        }
        let own_path = real(files.all.first().map_or(module.path(), |own| &own.path));
        let folders = self.folders();
        files.add(|_| ElfFile::matching(debug_files::by_build_id(&folders, build_id), build_id, None));
        files.add(|_| self.saved(module).filter_map(|path| ElfFile::open(path).ok()));
        files.add(|files| {
            let (link, checksum) = files.all.iter().find_map(|file| file.elf().debug_link())?;
            let paths = debug_files::by_link(&folders, &real(module.path()), &own_path, link);
            ElfFile::matching(paths, build_id, Some(checksum)).next()
        });
        files.add(|files| self.fetch(build_id, module.path(), &mut files.warnings));
        let mut warnings = Vec::new();
        files.shared = files.dwarf().and_then(|dwarf| {
            let (link, build_id) = dwarf.elf().shared_link()?;
            let paths = debug_files::shared(&folders, &real(&dwarf.path), link, build_id);
            ElfFile::matching(paths, build_id, None).next().or_else(|| self.fetch(build_id, link, &mut warnings))
        });
        files.warnings.extend(warnings);
        files
    }

    /// Has debuginfod's cache hold the debug file of a program that is about to run, if it is stripped and has none here.
    /// Returns the warnings.
    pub fn prepare_for(&self, program: &Path) -> Vec<String> {
        let file = std::path::absolute(program).and_then(ElfFile::open).ok();
        let Some(file) = file.filter(|file| self.servers.is_some() && !file.elf().has(".symtab")) else {
            return Vec::new();
        };
        let path = file.path.as_os_str().as_encoded_bytes().into();
        self.files(&Module { path, build_id: file.elf().build_id().into(), ..Module::default() }).warnings
    }
}
