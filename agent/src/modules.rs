//! Module events. Each module is met after its relocation and before its constructors, and hooked then.
//!
//! `dlopen` is not wrapped, since it acts on who calls it. Instead the loader gives two signs: it makes
//! a module's relocated data read-only, and the module's start-up code calls `__gmon_start__`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use hook::symbols::Exports;
use hook::{Module, Threads};
use trace::message::{self, Message};
use trace::record::Owner;
use trace::settings::{Events, MmapHookMode};

use crate::environment::Environment;
use crate::recording::Recorder;
use crate::start::settings;
use crate::state::{self, State};
use crate::thread::Thread;
use crate::{heap, mapping, process, system_calls};

/// A module that the agent has met.
#[derive(Clone)]
pub struct Known {
    pub module: Module,
    pub owner: Owner,
    pub is_agent: bool,
    /// Whether it stands between others and libc's mapping functions, as interposers and UCX do.
    pub is_go_between: bool,
    pub described: message::Module,
}

/// The modules in memory, by first address.
#[derive(Default)]
pub struct Loaded(BTreeMap<usize, Known>);

pub fn is_agent(module: &Module) -> bool {
    module.range().contains(&(is_agent as *const () as usize))
}

fn path_of(module: &Module) -> Vec<u8> {
    let mut name = module.name().to_bytes().to_vec();
    if module.is_program() {
        // SAFETY: it only reads what the kernel passed to the process.
        let run_by_loader = unsafe { libc::getauxval(libc::AT_BASE) } == 0;
        name = match rustix::fs::readlink(c"/proc/self/exe", Vec::new()) {
            Ok(path) if !run_by_loader => path.into_bytes(),
            _ => Environment::initial().arguments().next().unwrap_or_default().to_vec(),
        };
    }
    if name.starts_with(b"/") || module.is_vdso() {
        return name;
    }
    let here = rustix::process::getcwd(Vec::new()).unwrap_or_default();
    let path = Path::new(OsStr::from_bytes(here.as_bytes())).join(OsStr::from_bytes(&name));
    path.components().collect::<std::path::PathBuf>().into_os_string().into_vec()
}

impl Known {
    fn of(module: Module) -> Self {
        let exports = Exports::of(&module);
        let owner = match exports.soname().unwrap_or_default() {
            _ if module.is_loader() => Owner::Loader,
            b"libc.so.6" | b"libpthread.so.0" => Owner::Libc,
            _ if !module.is_program() && exports.function("malloc").is_some() => Owner::Allocator,
            _ => Owner::Program,
        };
        let (path, build_id, range) =
            (path_of(&module), module.build_id().unwrap_or_default().to_vec(), module.range());
        let file = build_id.is_empty().then(|| rustix::fs::stat(&path).ok()).flatten();
        let modified_ns =
            file.map_or(0, |file| (file.st_mtime as u64).wrapping_mul(1_000_000_000).wrapping_add(file.st_mtime_nsec));
        let (bias, start, end) = (module.bias() as u64, range.start as u64, range.end as u64);
        let described = message::Module { path, build_id, bias, start, end, modified_ns };
        let patches_libc =
            exports.soname().is_some_and(|name| name.starts_with(b"libucm.so") || name.starts_with(b"libopen-pal.so"));
        let interposes = !module.is_program() && owner != Owner::Libc && exports.function("mmap").is_some();
        Self { module, owner, is_agent: is_agent(&module), is_go_between: patches_libc || interposes, described }
    }

    /// Its path, for a message.
    pub fn name(&self) -> std::path::Display<'_> {
        self.described.path().display()
    }
}

impl Loaded {
    pub fn at(&self, address: usize) -> Option<&Known> {
        self.0
            .range(..=address)
            .next_back()
            .map(|(_, known)| known)
            .filter(|known| (address as u64) < known.described.end)
    }

    /// Tells a new image what it has inherited.
    pub fn announce_all(&self, recorder: &mut Recorder) {
        self.0.values().for_each(|known| recorder.message(Message::Load(known.described.clone())));
    }
}

/// Whether the process has other threads.
fn threads() -> Threads {
    // A folder has two links, and one more for each folder in it.
    let alone = rustix::fs::stat(c"/proc/self/task").ok().is_none_or(|tasks| tasks.st_nlink <= 3);
    if alone { Threads::Absent } else { Threads::Running }
}

/// Records and hooks the new modules that `wanted` picks.
///
/// # Safety
///
/// No other thread may be loading or unloading, and those modules must be relocated.
unsafe fn meet(state: &mut State, threads: Threads, wanted: impl Fn(&Module) -> bool) {
    let Some(settings) = settings() else { return };
    // SAFETY: the caller's promise. `loader_unmaps` drops each module before it goes.
    let modules: Vec<Module> =
        unsafe { hook::modules(|address| state.modules.at(address).is_none()) }.filter(wanted).collect();
    let mut new = Vec::new();
    for known in modules.into_iter().map(Known::of) {
        // The loader is in every namespace.
        if state.modules.0.insert(known.module.range().start, known.clone()).is_none() {
            state.stacks.forget_code(&known.module.range());
            state.recorder.message(Message::Load(known.described.clone()));
            if known.is_agent {
                state.handoff.agent_is_at(&known.described.path);
            } else if !known.module.is_vdso() {
                new.push(known);
            }
        }
    }
    for known in &new {
        system_calls::patch(state, known, threads);
        process::patch(state, known, threads);
        if settings.events.contains(Events::GPU) && Exports::of(&known.module).soname() == Some(b"libcuda.so.1") {
            state.recorder.blind("it uses CUDA, and this release does not record GPU memory".into());
        }
        if settings.events.contains(Events::HEAP) && known.owner != Owner::Loader {
            heap::patch(state, known, threads);
        }
    }
    let by_relocation = settings.events.contains(Events::MAP) && settings.mmap_hook_mode == MmapHookMode::Reloc;
    for known in &new {
        for import in known.module.imports() {
            let hook = state.heap.for_import(&import).or_else(|| by_relocation.then(|| mapping::hook_for(&import))?);
            // SAFETY: the module is relocated, and the hook was chosen by the function's name.
            if let Some(Err(refusal)) = hook.map(|hook| unsafe { state.patcher.hook_import(&import, hook) }) {
                let function = String::from_utf8_lossy(import.name);
                state
                    .recorder
                    .blind(format!("cannot hook the import of {function} in {}, because {refusal}", known.name()));
            }
        }
    }
}

/// Hooks what the process started with.
pub fn hook_all(state: &mut State) {
    // SAFETY: the loader has relocated everything, and is running the first constructor.
    unsafe { meet(state, threads(), |_| true) };
}

pub fn loader_maps() {
    Thread::current().loading.set(true);
}

/// The loader has made this range read-only: the last step in relocating a module.
pub fn loader_has_relocated(range: Range<usize>) {
    let overlaps = |module: &Module| module.range().start < range.end && range.start < module.range().end;
    // SAFETY: this thread is in `dlopen`, and holds the loader's lock.
    state::with(|state| unsafe { meet(state, Threads::Absent, overlaps) });
}

/// Catches modules that have no data to make read-only.
pub fn before_constructors() {
    if Thread::current().loading.take() {
        // One of them could be left from an earlier `dlopen`, and be running.
        // SAFETY: this thread is in `dlopen`, which relocates every module before it runs a constructor.
        state::with(|state| unsafe { meet(state, threads(), |_| true) });
    }
}

/// The loader is about to unmap this range.
pub fn loader_unmaps(range: Range<usize>) {
    state::with(|state| {
        for (_, known) in state.modules.0.extract_if(range, |_, _| true) {
            state.patcher.forget(&known.module.range());
            state.stacks.forget_code(&known.module.range());
            state.recorder.message(Message::Unload(known.described));
        }
    });
}
