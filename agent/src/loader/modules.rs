//! Registers modules as they are loaded, has the sources hook them, and forgets them as they go.

use std::cell::RefMut;
use std::ffi::{CString, c_void};
use std::ops::Range;

use hook::{Module, Patcher, Threads, Undo};
use protocol::settings::{Level, Pinning};

use super::classify::classify;
use super::source::{hook_modules, reset_sources, sources};
use crate::record::modules::{self, LoadedModule, modules};
use crate::record::{saved_modules, stack};
use crate::sys::lock::{Guarded, Held};
use crate::sys::{log, sandbox, thread};

static PATCHER: Guarded<Patcher> = Guarded::new(Patcher::new());

/// The process's one patcher.
pub fn patcher(held: Held<'_>) -> RefMut<'_, Patcher> {
    PATCHER.borrow_mut(held)
}

/// A copy of the list of modules that can be hooked.
pub fn hookable_modules(held: Held<'_>) -> Vec<LoadedModule> {
    modules(held).iter().cloned().collect()
}

/// Whether the process has other threads. Where that cannot be found out, as without `/proc`, it may have.
pub fn threads() -> Threads {
    // A folder has two links, and one more for each folder in it.
    let is_alone =
        sandbox::unless_confined(|| rustix::fs::stat(c"/proc/self/task")).is_ok_and(|tasks| tasks.st_nlink == 3);
    if is_alone { Threads::Absent } else { Threads::Running }
}

/// Registers the modules in the loader's list that are new and that `is_wanted`, and returns their paths.
///
/// # Safety
///
/// No other thread may be loading or unloading, and those modules must be relocated.
pub unsafe fn discover_modules(held: Held<'_>, threads: Threads, is_wanted: impl Fn(&Module) -> bool) -> Vec<CString> {
    // SAFETY: the loader's list stands still, and `unregister_modules` drops each module before it is unmapped.
    let new = unsafe { hook::modules(|address| modules(held).at(address).is_none()) }.filter(is_wanted).collect();
    register_modules(held, threads, new)
}

/// Records and hooks modules, and returns their paths.
pub fn register_modules(held: Held<'_>, threads: Threads, modules: Vec<Module>) -> Vec<CString> {
    let mut new = Vec::new();
    // The dynamic loader is in every namespace's list, and is added once.
    for loaded in modules.into_iter().map(classify).filter(|loaded| modules::add(held, loaded)) {
        stack::forget_code(held, &loaded.range());
        saved_modules::on_load(held, &loaded);
        let path = loaded.description.path();
        log::at(Level::Debug, format_args!("process {} has {path:?} at {:#x}", thread::pid(), loaded.range().start));
        if !loaded.module.is_vdso() {
            new.push(loaded);
        }
    }
    hook_modules(held, &new, threads);
    paths(new)
}

/// Forgets the modules that start in a range, and returns their paths.
pub fn unregister_modules(held: Held<'_>, range: Range<usize>) -> Vec<CString> {
    let gone = modules::remove(held, range);
    for addresses in gone.iter().map(LoadedModule::range) {
        patcher(held).forget(&addresses);
        forget_module(held, &addresses);
    }
    paths(gone)
}

fn forget_module(held: Held<'_>, addresses: &Range<usize>) {
    sources().for_each(|source| source.unload(held, addresses));
    stack::forget_code(held, addresses);
}

/// Goes back to knowing no module, once an attacher has restored the code. The loader is no longer followed after that.
pub fn forget_hooks(held: Held<'_>, undo: Undo) {
    // SAFETY: imports are hooked only while the loader is followed, so each unloaded module has been forgotten. One
    // that is being unloaded now waits for the lock.
    unsafe { patcher(held).finish_undo(undo) };
    reset_sources(held);
    modules::remove(held, 0..usize::MAX).iter().for_each(|loaded| forget_module(held, &loaded.range()));
}

/// The result has no capacity if it is empty, so that dropping it frees nothing and needs no lock.
fn paths(modules: Vec<LoadedModule>) -> Vec<CString> {
    modules.iter().filter_map(|loaded| CString::new(loaded.description.path.as_slice()).ok()).collect()
}

/// Keeps the library at an address loaded for good.
pub fn pin(address: *const c_void, how: Pinning) {
    let mode = match how {
        Pinning::Lazy => libc::RTLD_LAZY,
        Pinning::Now => libc::RTLD_NOW,
        Pinning::None => return,
    };
    // SAFETY: `dladdr` fills in the name when it succeeds, and opening a library that is loaded runs none of its code.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let program = libc::getauxval(libc::AT_PHDR) as usize & !(hook::page_size() - 1);
        if libc::dladdr(address, &mut found) != 0 && found.dli_fbase as usize != program {
            libc::dlopen(found.dli_fname, mode | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}
