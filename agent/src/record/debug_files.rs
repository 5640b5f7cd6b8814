//! Finds the symbols, unwind tables and DWARF that were stripped from a module.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use hook::MappedFile;
use hook::symbols::{Symbol, each_in_bytes};
use protocol::symbols::debug_files::{self, SYSTEM_FOLDER};
use protocol::symbols::elf::Elf;

use super::modules::LoadedModule;
use crate::sys::sandbox;
use crate::sys::settings::settings;

/// A variable that the program has hidden beyond this many bytes of its environment counts as unset.
const MAX_ENVIRONMENT_BYTES: usize = 128 << 10;

fn folders() -> Vec<PathBuf> {
    // Another thread may be changing libc's environment, so this reads the kernel's.
    let mut buffer = vec![0; MAX_ENVIRONMENT_BYTES];
    let environment = trace::file::read_small(c"/proc/self/environ", &mut buffer).unwrap_or_default();
    let variable = |name: &str| {
        let mut entries = environment.split(|&byte| byte == 0);
        let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(OsStr::from_bytes(value).to_owned())
    };
    let chosen = settings().into_iter().flat_map(|settings| settings.debug_folders.iter().cloned());
    chosen.chain([SYSTEM_FOLDER.into()]).chain(debug_files::debuginfod_cache(variable)).collect()
}

fn first_of(paths: Vec<PathBuf>, build_id: &[u8], checksum: Option<u32>) -> Option<(PathBuf, MappedFile)> {
    let matches = |file: &MappedFile| Elf::parse(file).is_some_and(|elf| elf.is_debug_file_of(build_id, checksum));
    paths.into_iter().find_map(|path| MappedFile::open(&path).filter(matches).map(|file| (path, file)))
}

/// The path of a module's file, without links.
fn real_path(loaded: &LoadedModule) -> PathBuf {
    OsStr::from_bytes(loaded.module.mapped_path().as_ref().unwrap_or(&loaded.description.path)).into()
}

/// The separate debug file of a module, whose own file is `elf`.
fn separate(loaded: &LoadedModule, elf: &Elf<'_>) -> Option<(PathBuf, MappedFile)> {
    let build_id = &loaded.description.build_id;
    let folders = folders();
    first_of(debug_files::by_build_id(&folders, build_id), build_id, None).or_else(|| {
        let (link, checksum) = elf.debug_link()?;
        let real = real_path(loaded);
        first_of(debug_files::by_link(&folders, &real, &real, link), build_id, Some(checksum))
    })
}

/// Shows `visit` the file of a module that has a section, and its path: the module's own, or else its debug file.
fn with_file_that_has<T>(
    loaded: &LoadedModule,
    section: &str,
    visit: impl FnOnce(&Elf<'_>, Option<&Path>) -> Option<T>,
) -> Option<T> {
    let search = || {
        let file = loaded.module.file()?;
        let own = Elf::parse(&file)?;
        if own.has(section) {
            return visit(&own, None);
        }
        let (path, file) = separate(loaded, &own)?;
        visit(&Elf::parse(&file).filter(|elf| elf.has(section))?, Some(&path))
    };
    sandbox::unless_confined(|| Ok(search())).ok()?
}

/// The contents of a module's section that is not loaded, wherever that is.
pub fn section(loaded: &LoadedModule, name: &str) -> Option<Vec<u8>> {
    with_file_that_has(loaded, name, |elf, _| Some(elf.section(name)?.into_owned()))
}

/// Shows `visit` the file with a module's DWARF, and the one that `dwz` has moved a part of that into.
pub fn with_dwarf<T>(loaded: &LoadedModule, visit: impl FnOnce(&Elf<'_>, Option<&Elf<'_>>) -> Option<T>) -> Option<T> {
    with_file_that_has(loaded, ".debug_info", |elf, path| {
        let shared = elf.shared_link().and_then(|(link, build_id)| {
            let path = path.map_or_else(|| real_path(loaded), Path::to_owned);
            first_of(debug_files::shared(&folders(), &path, link, build_id), build_id, None)
        });
        visit(elf, shared.as_ref().and_then(|(_, file)| Elf::parse(file)).as_ref())
    })
}

/// Calls `visit` for each function in a module's full symbol table, wherever that is.
pub fn each_function(loaded: &LoadedModule, mut visit: impl FnMut(Symbol<'_>)) -> Option<()> {
    let module = &loaded.module;
    with_file_that_has(loaded, ".symtab", |elf, _| each_in_bytes(module, elf.bytes(), &mut visit)).or_else(|| {
        let file = sandbox::unless_confined(|| Ok(module.file())).ok()??;
        each_in_bytes(module, &Elf::parse(&file)?.mini_debug_info()?, visit)
    })
}
