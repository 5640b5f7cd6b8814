//! The places where distributions, gdb and debuginfod put debug files.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Where a system's debug packages are installed.
pub const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// A build ID as file names and URLs have it.
pub fn hex(build_id: &[u8]) -> String {
    build_id.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The paths that a file with this build ID may have in some folders.
pub fn by_build_id(folders: &[PathBuf], build_id: &[u8]) -> Vec<PathBuf> {
    let digits = hex(build_id);
    let Some((first, rest)) = digits.split_at_checked(2) else { return Vec::new() };
    let as_gdb = [".build-id/", ""].map(|top| [".debug", ""].map(|end| format!("{top}{first}/{rest}{end}")));
    let as_debuginfod = ["debuginfo", "executable"].map(|name| format!("{digits}/{name}"));
    let names = [as_gdb.as_flattened(), &as_debuginfod].concat();
    folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name))).collect()
}

/// The paths that the debug file may have which a module names in its `link`. The module ran from the path `ran_from`,
/// and its file is now at `file`. Neither path may have a symbolic link in it.
pub fn by_link(folders: &[PathBuf], ran_from: &Path, file: &Path, link: &Path) -> Vec<PathBuf> {
    let beside = file.parent().unwrap_or(file);
    let below = ran_from.parent().and_then(|parent| parent.strip_prefix("/").ok()).unwrap_or("".as_ref());
    let central = folders.iter().flat_map(|folder| [folder.join(below), folder.clone()]);
    let all = [beside.to_owned(), beside.join(".debug")].into_iter().chain(central);
    all.map(|folder| folder.join(link)).filter(|path| path != file).collect()
}

/// The paths that the file may have which `dwz` has made of the parts that `debug_file` shares with others.
pub fn shared(folders: &[PathBuf], debug_file: &Path, link: &Path, build_id: &[u8]) -> Vec<PathBuf> {
    // A package that is unpacked somewhere else still names the place where it would be installed.
    let from_dwz = PathBuf::from_iter(link.iter().skip_while(|&part| part != ".dwz"));
    let below = link.strip_prefix(SYSTEM_FOLDER).unwrap_or(&from_dwz);
    let moved = folders.iter().map(|folder| folder.join(below));
    [debug_file.with_file_name(link)].into_iter().chain(moved).chain(by_build_id(folders, build_id)).collect()
}

/// The folder in which gdb and other clients of debuginfod keep what they have fetched.
pub fn debuginfod_cache(variable: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    let path = |name: &str| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let older = || Some(path("HOME")?.join(".debuginfod_client_cache")).filter(|old| rustix::fs::stat(old).is_ok());
    let usual =
        || Some(path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")))?.join("debuginfod_client"));
    path("DEBUGINFOD_CACHE_PATH").or_else(older).or_else(usual)
}
