//! Module events. Each module is met after its relocation and before its constructors, and hooked then.
//!
//! `dlopen` is not wrapped, since it acts on who calls it. Instead the loader gives two signs: it makes
//! a module's relocated data read-only, and the module's start-up code calls `__gmon_start__`.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hook::symbols::Exports;
use hook::{Call, Hook, Module, Threads};
use protocol::settings::{Level, MmapHookMode};
use trace::message::{self, Message};
use trace::record::Owner;

use crate::abi::{self, Event};
use crate::environment::Environment;
use crate::hub::{self, Phase};
use crate::recording::Recorder;
use crate::start::settings;
use crate::state::{self, State};
use crate::thread::Thread;
use crate::{functions, gpu, heap, log, mapping, neighbours, plugins, process, system_calls};

/// Whether none of the loader's system calls could be patched.
pub static MISSES_LOADER: AtomicBool = AtomicBool::new(false);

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

/// The modules in memory.
#[derive(Default)]
pub struct Loaded {
    /// By first address.
    known: BTreeMap<usize, Known>,
    /// What is hooked in each.
    hooked: Hooks,
    /// Whether a mapping system call could not be patched.
    pub misses_mappings: bool,
    /// Whether none could be in libc.
    pub misses_libc: bool,
}

/// Which families of hooks.
#[derive(Clone, Copy, Default)]
pub struct Hooks {
    pub heap: bool,
    /// Mappings, CUDA, the process's forks and execs, and the functions that the settings choose.
    pub system_calls: bool,
}

/// Whether this copy of the agent is in a module.
pub fn holds_agent(module: &Module) -> bool {
    module.range().contains(&(holds_agent as *const () as usize))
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
            _ if !module.is_program() && (exports.function("malloc").is_some() || gpu::is_driver(&module)) => {
                Owner::Allocator
            }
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
        Self {
            module,
            owner,
            is_agent: holds_agent(&module) && exports.soname() == Some(b"libagent.so"),
            is_go_between: patches_libc || interposes,
            described,
        }
    }

    /// Its path, for a message.
    pub fn name(&self) -> std::path::Display<'_> {
        self.described.path().display()
    }

    pub fn file_name(&self) -> std::borrow::Cow<'_, str> {
        self.described.path().file_name().unwrap_or_default().to_string_lossy()
    }
}

impl Loaded {
    pub fn at(&self, address: usize) -> Option<&Known> {
        self.known
            .range(..=address)
            .next_back()
            .map(|(_, known)| known)
            .filter(|known| (address as u64) < known.described.end)
    }

    /// Those that can be hooked.
    pub fn iter(&self) -> impl Iterator<Item = &Known> {
        self.known.values().filter(|known| !known.module.is_vdso())
    }

    /// The same, for use while the state changes.
    pub fn all(&self) -> Vec<Known> {
        self.iter().cloned().collect()
    }

    /// Tells a new image what it has inherited.
    pub fn announce_all(&self, recorder: &mut Recorder) {
        self.known.values().for_each(|known| recorder.message(Message::Load(known.described.clone())));
    }
}

/// Whether the process has other threads.
pub fn threads() -> Threads {
    // A folder has two links, and one more for each folder in it.
    let alone = rustix::fs::stat(c"/proc/self/task").ok().is_none_or(|tasks| tasks.st_nlink <= 3);
    if alone { Threads::Absent } else { Threads::Running }
}

fn hook(state: &mut State, modules: &[Known], hooks: Hooks, threads: Threads) {
    let Some(settings) = settings() else { return };
    for known in modules.iter().filter(|known| !known.is_agent) {
        if hooks.system_calls && known.owner != Owner::Loader {
            system_calls::patch(state, known, threads);
            process::patch(state, known, threads);
            plugins::patch(state, known, threads);
            gpu::patch(state, known, threads);
            neighbours::patch(state, known, threads);
        }
        if hooks.heap && known.owner != Owner::Loader {
            heap::patch(state, known, threads);
        }
    }
    let mode = settings.mmap_hook_mode;
    let by_relocation =
        hooks.system_calls && (mode == MmapHookMode::Reloc || mode == MmapHookMode::Patch && state.modules.misses_libc);
    let for_loader = hooks.system_calls && MISSES_LOADER.load(Relaxed);
    let for_gpu = hooks.system_calls && state.gpu.want_imports();
    for known in modules.iter().filter(|_| hooks.heap || by_relocation || for_gpu || for_loader) {
        for import in known.module.imports() {
            let for_heap = state.heap.for_import(&import).filter(|_| hooks.heap);
            let hook = for_heap.or_else(|| by_relocation.then(|| mapping::hook_for(&import))?);
            let hook = hook.or_else(|| for_gpu.then(|| state.gpu.for_import(&import))?);
            let hook = hook.or((for_loader && import.name == b"dlclose").then_some(Hook::new(close, 0)));
            // SAFETY: the module is relocated, and the hook was chosen by the function's name.
            if let Some(Err(refusal)) = hook.map(|hook| unsafe { state.patcher.hook_import(&import, hook) }) {
                let function = String::from_utf8_lossy(import.name);
                state
                    .recorder
                    .blind(format!("cannot hook the import of {function} in {}, because {refusal}", known.name()));
            }
        }
    }
    // These come last, so that the other hooks see their real callers.
    if hooks.system_calls && !modules.is_empty() {
        functions::patch(state, modules, threads);
    }
}

/// Records and hooks the new modules that `wanted` picks, and returns their paths.
///
/// # Safety
///
/// No other thread may be loading or unloading, and those modules must be relocated.
pub unsafe fn meet(state: &mut State, threads: Threads, wanted: impl Fn(&Module) -> bool) -> Vec<CString> {
    // SAFETY: the caller's promise. `loader_unmaps` drops each module before it goes.
    let modules: Vec<Module> =
        unsafe { hook::modules(|address| state.modules.at(address).is_none()) }.filter(wanted).collect();
    admit(state, threads, modules)
}

fn admit(state: &mut State, threads: Threads, modules: Vec<Module>) -> Vec<CString> {
    let mut new = Vec::new();
    for known in modules.into_iter().map(Known::of) {
        // The loader is in every namespace.
        if state.modules.known.insert(known.module.range().start, known.clone()).is_some() {
            continue;
        }
        state.stacks.forget_code(&known.module.range(), &mut state.tables);
        state.recorder.message(Message::Load(known.described.clone()));
        log::at(
            Level::Debug,
            format_args!(
                "process {} has {:?} at {:#x}",
                crate::thread::pid(),
                known.described.path(),
                known.described.start
            ),
        );
        functions::connect(&known.module);
        if known.owner == Owner::Loader {
            system_calls::patch(state, &known, threads);
        }
        if let Some(handoff) = state.handoff.as_mut().filter(|_| known.is_agent) {
            handoff.agent_is_at(&known.described.path);
        }
        new.extend((!known.module.is_vdso()).then_some(known));
    }
    hook(state, &new, state.modules.hooked, threads);
    new.into_iter().filter_map(|known| CString::new(known.described.path).ok()).collect()
}

/// Adds hooks to the modules that have been met, and to all that will be.
pub fn add_hooks(state: &mut State, wanted: Hooks) {
    let had = state.modules.hooked;
    let new = Hooks { heap: wanted.heap && !had.heap, system_calls: wanted.system_calls && !had.system_calls };
    if new.heap || new.system_calls {
        state.modules.hooked = Hooks { heap: had.heap || new.heap, system_calls: had.system_calls || new.system_calls };
        hook(state, &state.modules.all(), new, threads());
    }
}

/// Tells subscribers of modules, outside the state's lock.
fn announce(kind: u32, paths: Option<Vec<CString>>) {
    let Some(paths) = paths.filter(|paths| paths.capacity() > 0) else { return };
    paths.iter().for_each(|path| hub::publish(&mut Event::new(kind, path.as_bytes(), 0, 0), Phase::Any));
    state::exclusive(|| drop(paths));
}

pub fn loader_maps() {
    Thread::current().loading.set(true);
}

/// The loader has made this range read-only: the last step in relocating a module.
pub fn loader_has_relocated(range: Range<usize>) {
    let overlaps = |module: &Module| module.range().start < range.end && range.start < module.range().end;
    // SAFETY: this thread is in `dlopen`, and holds the loader's lock.
    let mut paths = state::with(|state| unsafe { meet(state, Threads::Absent, overlaps) });
    if paths.as_ref().is_some_and(|paths| paths.capacity() == 0)
        // SAFETY: as above.
        && let Some(module) = unsafe { hook::unlisted_module_at(range.start) }
    {
        paths = state::with(|state| admit(state, Threads::Absent, vec![module]));
    }
    announce(abi::LOAD, paths);
}

/// Where the loader gives no sign: looks for the modules that have gone.
fn forget_unloaded() {
    hook::with_modules(|modules| {
        let find = |state: &mut State| {
            let present = Vec::from_iter(modules.map(|module| module.range().start));
            Vec::from_iter(state.modules.known.keys().copied().filter(|start| !present.contains(start)))
        };
        let gone = state::with(find).unwrap_or_default();
        gone.iter().for_each(|&start| loader_unmaps(start..start + 1));
        state::exclusive(|| drop(gone));
    });
}

unsafe extern "C-unwind" fn close(call: &Call) -> usize {
    // SAFETY: the program made this call.
    let result = unsafe { call.forward() };
    forget_unloaded();
    result
}

/// Catches modules that have no data to make read-only.
pub fn before_constructors() {
    if MISSES_LOADER.load(Relaxed) {
        forget_unloaded();
    }
    if Thread::current().loading.take() || MISSES_LOADER.load(Relaxed) {
        // One of them could be left from an earlier `dlopen`, and be running.
        // SAFETY: this thread is in `dlopen`, which relocates every module before it runs a constructor.
        announce(abi::LOAD, state::with(|state| unsafe { meet(state, threads(), |_| true) }));
    }
}

/// The loader is about to unmap this range.
pub fn loader_unmaps(range: Range<usize>) {
    let forget = |state: &mut State| {
        let gone = state.modules.known.extract_if(range, |_, _| true).filter_map(|(_, known)| {
            // It may be gone already.
            let range = known.described.start as usize..known.described.end as usize;
            state.patcher.forget(&range);
            state.gpu.forget(&range);
            state.functions.forget(&range);
            state.stacks.forget_code(&range, &mut state.tables);
            state.recorder.message(Message::Unload(known.described.clone()));
            CString::new(known.described.path).ok()
        });
        gone.collect()
    };
    announce(abi::UNLOAD, state::with(forget));
}
