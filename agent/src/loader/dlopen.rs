//! Finds out when the dynamic loader loads or unloads a module. A new one is hooked after its relocation and before its
//! constructors.
//!
//! `dlopen` is not wrapped, since it acts on who calls it. Instead the loader gives two signs: it makes a module's
//! relocated data read-only, and the module's start-up code calls `__gmon_start__`. Before an unload, it calls `munmap`.

use std::cell::Cell;
use std::ffi::CString;
use std::ops::Range;
use std::sync::LazyLock;

use hook::{Call, Hook, Import, Module, SyscallHook, SystemCall, Threads, system_call};
use trace::record::Owner;

use super::modules::{discover_modules, hookable_modules, register_modules, threads, unregister_modules};
use super::source::Source;
use super::system_calls::{self, Routes, misses_loader};
use crate::record;
use crate::record::modules::{LoadedModule, modules};
use crate::subscribe::abi::{self, Event};
use crate::subscribe::{self, Phase};
use crate::sys::foreign;
use crate::sys::lock::{self, Held};
use crate::sys::thread::static_thread_local;

struct Local {
    /// Whether the loader has mapped something for this thread since it last looked for new modules.
    is_loading: Cell<bool>,
}

static_thread_local!(Local, "inject_loader_local");

static ROUTES: LazyLock<Routes> = LazyLock::new(|| Routes::for_code_of(Owner::Loader));
static HOOK: LazyLock<SyscallHook> = LazyLock::new(|| SyscallHook {
    numbers: ROUTES.numbers().with(&[libc::SYS_mmap, libc::SYS_munmap, libc::SYS_mprotect]),
    handler: on_system_call,
});

/// The source of module events. It also patches the system-call sites that other sources want.
pub struct DynamicLoader;

impl Source for DynamicLoader {
    fn name(&self) -> &'static str {
        "loader"
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
        system_calls::patch(held, loaded, threads);
    }

    fn reset(&self, held: Held<'_>) {
        system_calls::reset(held);
    }

    fn hooks_imports(&self, _: Held<'_>) -> bool {
        misses_loader()
    }

    fn import_hook(&self, _: Held<'_>, import: &Import<'_>) -> Option<Hook> {
        (import.name == b"dlclose").then(|| Hook::new(on_dlclose, 0))
    }
}

impl DynamicLoader {
    /// Patches the loader's own system calls, once it has been registered. Call it once for each registration.
    pub fn follow(held: Held<'_>, threads: Threads) {
        for loaded in hookable_modules(held).iter().filter(|loaded| loaded.owner == Owner::Loader) {
            system_calls::patch_sites(held, loaded, &HOOK, &(0..0), threads);
        }
    }
}

/// Tells subscribers of modules. Their callbacks must run outside the agent's lock.
fn publish(kind: u32, paths: Option<Vec<CString>>) {
    let Some(paths) = paths.filter(|paths| paths.capacity() > 0) else { return };
    paths.iter().for_each(|path| subscribe::publish(&mut Event::new(kind, path.as_bytes(), 0, 0), Phase::Any));
    lock::hold(|| drop(paths));
}

unsafe extern "C-unwind" fn on_system_call(call: &mut SystemCall) -> bool {
    if !foreign::is_native() {
        record::count_foreign();
        return false;
    }
    let number = call.number();
    let [address, size, prot, ..] = call.arguments;
    match number {
        libc::SYS_mmap => Local::current().is_loading.set(true),
        libc::SYS_munmap => unload(address..address.saturating_add(size)),
        _ => {}
    }
    // SAFETY: the loader was about to make this call, and it is made once.
    let result = unsafe { ROUTES.route(call).unwrap_or_else(|| system_call(number, call.arguments)) };
    if number == libc::SYS_mprotect && prot as i32 == libc::PROT_READ && result == 0 {
        after_relocation(address..address + size);
    }
    call.finish(result)
}

/// Runs `register` under the lock, unless an attacher has let go during this `dlopen`. The module's unloading would not be
/// noticed then, and the next attachment would read its memory.
fn while_followed(register: impl FnOnce(Held<'_>) -> Vec<CString>) -> Option<Vec<CString>> {
    let is_followed = |held: Held<'_>| modules(held).iter().any(|loaded| loaded.owner == Owner::Loader);
    lock::with(|held| is_followed(held).then(|| register(held))).flatten()
}

/// The loader has made this range read-only, which is the last step in relocating a module.
fn after_relocation(range: Range<usize>) {
    let overlaps = |module: &Module| module.range().start < range.end && range.start < module.range().end;
    // SAFETY: this thread is in `dlopen` and holds the loader's lock, and the module with that range is relocated.
    let mut paths = while_followed(|held| unsafe { discover_modules(held, Threads::Absent, overlaps) });
    if paths.as_ref().is_some_and(|paths| paths.capacity() == 0)
        // SAFETY: this thread holds the loader's lock, so the module stays while it is looked at.
        && let Some(module) = unsafe { hook::unlisted_module_at(range.start) }
    {
        paths = while_followed(|held| register_modules(held, Threads::Absent, vec![module]));
    }
    publish(abi::LOAD, paths);
}

/// The loader is about to unmap this range, or has.
fn unload(range: Range<usize>) {
    publish(abi::UNLOAD, lock::with(|held| unregister_modules(held, range)));
}

/// Runs when a library's start-up code calls `__gmon_start__`. That catches modules that have no data to make read-only.
pub fn before_constructors() {
    if !foreign::is_native() {
        return;
    }
    if misses_loader() {
        find_unloaded();
    }
    if Local::current().is_loading.take() || misses_loader() {
        // A module could be left from an earlier `dlopen`, and be running, so threads count here.
        // SAFETY: this thread is in `dlopen`, which relocates every module before it runs a constructor.
        let discover = |held: Held<'_>| unsafe { discover_modules(held, threads(), |_| true) };
        publish(abi::LOAD, while_followed(discover));
    }
}

/// Forgets the modules that are no longer in the loader's list. This is for when its `munmap` is not patched.
fn find_unloaded() {
    hook::with_modules(|listed| {
        let find = |held: Held<'_>| {
            let present = Vec::from_iter(listed.map(|module| module.range().start));
            Vec::from_iter(modules(held).starts().filter(|start| !present.contains(start)))
        };
        let gone = lock::with(find).unwrap_or_default();
        gone.iter().for_each(|&start| unload(start..start + 1));
        lock::hold(|| drop(gone));
    });
}

unsafe extern "C-unwind" fn on_dlclose(call: &Call) -> usize {
    // SAFETY: the program made this call.
    let result = unsafe { call.forward() };
    find_unloaded();
    result
}

/// Registers the modules of a process that is under way, where another thread may be half way through a `dlopen`.
pub fn discover_in_running_process() {
    let mut present = Vec::new();
    hook::with_modules(|listed| {
        present.extend(listed.map(|module| module.range()));
        lock::with(|held| {
            // SAFETY: the list stands still, and the loader relocated itself first of all.
            if !unsafe { discover_modules(held, threads(), Module::is_loader) }.is_empty() {
                DynamicLoader::follow(held, threads());
            }
        });
    });
    // This waits for that `dlopen`. What is relocated from now on is found through the loader's system calls.
    // SAFETY: it only writes the description.
    unsafe { libc::dladdr(discover_in_running_process as *const _, &mut std::mem::zeroed()) };
    hook::with_modules(|_| {
        // SAFETY: the list stands still, and the modules that were in it before the wait are relocated by now.
        lock::with(|held| unsafe { discover_modules(held, threads(), |module| present.contains(&module.range())) });
    });
}
