//! Describes a module: its file, and what part its code plays in the program.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use hook::Module;
use hook::symbols::Exports;
use trace::message;
use trace::record::Owner;

use super::source::sources;
use crate::record::modules::LoadedModule;
use crate::sys::environment::Environment;

/// Whether this copy of the agent is in a module, as `libagent.so` or linked into something else.
pub fn holds_agent(module: &Module) -> bool {
    module.range().contains(&(holds_agent as *const () as usize))
}

fn absolute_path(module: &Module) -> Vec<u8> {
    let mut name = module.name().to_bytes().to_vec();
    if module.is_program() {
        // SAFETY: it only reads what the kernel passed to the process.
        let is_run_by_loader = unsafe { libc::getauxval(libc::AT_BASE) } == 0;
        name = match rustix::fs::readlink(c"/proc/self/exe", Vec::new()) {
            Ok(path) if !is_run_by_loader => path.into_bytes(),
            _ => match module.mapped_path() {
                Some(path) => path,
                None => Environment::initial().arguments().next().unwrap_or_default().to_vec(),
            },
        };
    }
    if name.starts_with(b"/") || module.is_vdso() {
        return name;
    }
    let here = rustix::process::getcwd(Vec::new()).unwrap_or_default();
    let path = Path::new(OsStr::from_bytes(here.as_bytes())).join(OsStr::from_bytes(&name));
    path.components().collect::<PathBuf>().into_os_string().into_vec()
}

fn describe(module: &Module) -> message::Module {
    let path = absolute_path(module);
    let build_id = module.build_id().unwrap_or_default().to_vec();
    // Without a build ID, a report can tell only by this time whether the file has been replaced.
    let file = build_id.is_empty().then(|| rustix::fs::stat(&path).ok()).flatten();
    let modified_ns =
        file.map_or(0, |file| (file.st_mtime as u64).wrapping_mul(1_000_000_000).wrapping_add(file.st_mtime_nsec));
    let range = module.range();
    message::Module {
        path,
        build_id,
        bias: module.bias() as u64,
        start: range.start as u64,
        end: range.end as u64,
        modified_ns,
    }
}

pub fn classify(module: Module) -> LoadedModule {
    let exports = Exports::of(&module);
    let soname = exports.soname().unwrap_or_default();
    let owner = match soname {
        _ if module.is_loader() => Owner::Loader,
        b"libc.so.6" | b"libpthread.so.0" => Owner::Libc,
        _ if !module.is_program() && sources().any(|source| source.is_allocator(&module)) => Owner::Allocator,
        _ => Owner::Program,
    };
    let patches_libc = soname.starts_with(b"libucm.so") || soname.starts_with(b"libopen-pal.so");
    let wraps_mmap = !module.is_program() && owner != Owner::Libc && exports.function("mmap").is_some();
    LoadedModule {
        module,
        owner,
        is_agent: holds_agent(&module) && soname == b"libagent.so",
        is_interposer: patches_libc || wraps_mmap,
        description: describe(&module),
    }
}
