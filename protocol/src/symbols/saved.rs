//! The files in which the agent saves a module, or its names, in the trace.

use std::path::{Path, PathBuf};

use trace::folder::SAVED_MODULE;
use trace::message::Module;

use super::debug_files::hex;
use crate::settings::Settings;

/// The most that a trace keeps of one module. It is 0 if names are not wanted.
pub fn most_bytes(settings: &Settings) -> usize {
    match settings.max_trace_bytes {
        _ if !settings.save_symbols || settings.stack_depth == 0 => 0,
        0 => 64 << 20,
        limit => (limit / 64).min(64 << 20) as usize,
    }
}

/// The folder of the whole trace, given that of a rank's part or of a launcher that adds events up.
pub fn trace_folder(part: &Path) -> &Path {
    let is_inner = |parent: &&Path| {
        parent.file_name().is_some_and(|name| name == "live" || name.as_encoded_bytes().starts_with(b"ranks-"))
    };
    let outer = part.parent().filter(is_inner).and_then(Path::parent);
    outer.filter(|outer| rustix::fs::stat(outer.join("manifest")).is_ok()).map_or(part, trace_folder)
}

/// Where a trace has its copy of a module, if it has one.
pub fn path(trace: &Path, module: &Module) -> PathBuf {
    let id = match &module.build_id[..] {
        [] => format!("{:08x}-{:x}", crc32fast::hash(&module.path), module.modified_ns),
        build_id => hex(build_id),
    };
    trace.join(format!("{SAVED_MODULE}{id}"))
}

/// Whether a module is where packages install theirs, so that it is not rebuilt or deleted from one run to the next.
pub fn is_installed(module: &Module) -> bool {
    let path = module.path();
    ["/usr", "/bin", "/sbin", "/opt", "/nix"].iter().any(|folder| path.starts_with(folder))
        || path.iter().any(|folder| folder == "lib" || folder == "lib64")
}

/// Whether a time of a file's is not before `start_ns`, in nanoseconds since 1970.
pub fn is_since(seconds: i64, nanoseconds: u64, start_ns: u64) -> bool {
    // A file's time can be a tick of the kernel's clock behind.
    const TICK_NS: u64 = 10_000_000;
    (seconds as u64).saturating_mul(1_000_000_000).saturating_add(nanoseconds) >= start_ns.saturating_sub(TICK_NS)
}

/// The calling process's view of the file system: its mount namespace and its root. Paths mean the same to processes for
/// which this is equal.
pub fn file_system_view() -> Option<u64> {
    let namespace = rustix::fs::stat(c"/proc/self/ns/mnt").ok()?;
    let root = rustix::fs::stat(c"/").ok()?;
    let root = crc32fast::hash([root.st_dev, root.st_ino].map(u64::to_le_bytes).as_flattened());
    Some(namespace.st_ino << 32 | u64::from(root))
}

/// Whether a [`file_system_view`] is in the mount namespace that the machine started with.
pub fn is_hosts_view(view: u64) -> bool {
    // The kernel numbers namespaces upwards from here, or gives the first ones fixed numbers just below.
    const LAST_INITIAL_NAMESPACE: u64 = 0xf000_0001;
    view >> 32 <= LAST_INITIAL_NAMESPACE
}
