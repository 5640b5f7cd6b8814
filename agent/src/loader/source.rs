//! What a source of events is, and how each is called. `start/sources.rs` has the one table of them.

use std::ops::Range;
use std::sync::OnceLock;

use hook::{Hook, Import, Module, SystemCall, Threads};
use trace::record::Owner;

use super::modules::{hookable_modules, patcher};
use crate::record::modules::LoadedModule;
use crate::record::{self, CallNames};
use crate::subscribe;
use crate::sys::lock::{Guarded, Held};

/// Runs in place of a system call that the program is about to make. It returns the call's result, or `None` to have the
/// call made at its own site, as the program would.
pub type SyscallHandler = unsafe fn(&SystemCall) -> Option<isize>;

/// Something that hooks the program, usually to produce one family of events. It keeps its state in statics of its own,
/// and implements only the methods that it needs. None of them is on an event's path: hooks lead straight to their handlers.
pub trait Source: Sync {
    /// Tells it from the other sources.
    fn name(&self) -> &'static str;

    /// Whether a preloaded agent enables it at start. The first subscriber enables every source.
    fn is_wanted(&self) -> bool {
        true
    }

    /// The calls that its events name.
    fn call_names(&self) -> Option<&'static CallNames> {
        None
    }

    /// Whether a library is an allocator, so that the memory which it maps is not the program's own.
    fn is_allocator(&self, _module: &Module) -> bool {
        false
    }

    /// Its handler for a system call, when that is made by code of `owner`. It is asked once, before any site is patched.
    fn system_call_handler(&self, _number: i64, _owner: Owner) -> Option<SyscallHandler> {
        None
    }

    /// Patches a module, after its relocation and before its constructors if it is newly loaded. The dynamic loader and
    /// the agent are left out.
    fn patch(&self, _held: Held<'_>, _loaded: &LoadedModule, _threads: Threads) {}

    /// Whether [`Source::import_hook`] can return a hook. Reading every import is skipped if no source's can.
    fn hooks_imports(&self, _held: Held<'_>) -> bool {
        false
    }

    /// Its hook for one of a module's imports.
    fn import_hook(&self, _held: Held<'_>, _import: &Import<'_>) -> Option<Hook> {
        None
    }

    /// Patches new modules when all other hooks are in. A hook put in here runs after those, so they see their real callers.
    fn patch_last(&self, _held: Held<'_>, _modules: &[LoadedModule], _threads: Threads) {}

    /// Forgets a module that is being unloaded, and that may be unmapped already. Another may take its addresses.
    fn unload(&self, _held: Held<'_>, _addresses: &Range<usize>) {}

    /// Forgets its hooks, which an attacher has taken out. Each module is then [unloaded](Source::unload), and may be
    /// patched again later with other settings.
    fn reset(&self, _held: Held<'_>) {}

    /// Runs before the first event of a forked child, and of each attachment.
    fn after_fork(&self, _held: Held<'_>) {}

    /// Runs when a recorded process exits, before its trace is sealed. The lock is not held.
    fn before_exit(&self) {}

    /// Whether a subscriber to these `abi` kinds of event would get all of this source's that it should.
    fn can_deliver(&self, _held: Held<'_>, _kinds: u32) -> bool {
        true
    }
}

static SOURCES: OnceLock<&[&dyn Source]> = OnceLock::new();
/// The sources that hook each module.
static ENABLED: Guarded<Vec<&dyn Source>> = Guarded::new(Vec::new());

/// Gives this layer the table of sources. Only the first call counts.
pub fn set_sources(table: &'static [&'static dyn Source]) {
    let _ = SOURCES.set(table);
}

pub(super) fn sources() -> impl Iterator<Item = &'static dyn Source> {
    SOURCES.get().into_iter().copied().flatten().copied()
}

/// Numbers the calls of all sources, and returns their names by number.
pub fn call_names() -> Vec<String> {
    let mut all = Vec::new();
    sources().filter_map(|source| source.call_names()).for_each(|names| names.append_to(&mut all));
    all
}

/// Has the sources that `is_chosen` hook the modules that are loaded, and all that will be.
pub fn enable(held: Held<'_>, threads: Threads, is_chosen: impl Fn(&dyn Source) -> bool) {
    let is_enabled = |source: &dyn Source| ENABLED.borrow(held).iter().any(|other| other.name() == source.name());
    let new = Vec::from_iter(sources().filter(|&source| is_chosen(source) && !is_enabled(source)));
    if !new.is_empty() {
        let all = sources().filter(|&source| is_chosen(source) || is_enabled(source)).collect();
        *ENABLED.borrow_mut(held) = all;
        hook_with(held, &new, &hookable_modules(held), threads);
    }
}

/// Has no source hook any further module, and each forget its hooks.
pub(super) fn reset_sources(held: Held<'_>) {
    ENABLED.borrow_mut(held).clear();
    sources().for_each(|source| source.reset(held));
}

/// Has the enabled sources hook new modules.
pub(super) fn hook_modules(held: Held<'_>, modules: &[LoadedModule], threads: Threads) {
    if !modules.is_empty() {
        hook_with(held, &ENABLED.borrow(held), modules, threads);
    }
}

fn hook_with(held: Held<'_>, sources: &[&dyn Source], modules: &[LoadedModule], threads: Threads) {
    for loaded in modules.iter().filter(|loaded| !loaded.is_agent && loaded.owner != Owner::Loader) {
        sources.iter().for_each(|source| source.patch(held, loaded, threads));
    }
    let by_import = Vec::from_iter(sources.iter().copied().filter(|source| source.hooks_imports(held)));
    if !by_import.is_empty() {
        modules.iter().for_each(|loaded| hook_imports(held, &by_import, loaded));
    }
    sources.iter().for_each(|source| source.patch_last(held, modules, threads));
}

fn hook_imports(held: Held<'_>, sources: &[&dyn Source], loaded: &LoadedModule) {
    for import in loaded.module.imports() {
        let Some(hook) = sources.iter().find_map(|source| source.import_hook(held, &import)) else { continue };
        // SAFETY: the module is relocated, and the source has chosen the hook by the function's name.
        if let Err(refusal) = unsafe { patcher(held).hook_import(&import, hook) } {
            let function = String::from_utf8_lossy(import.name);
            let reason = format!("cannot hook the import of {function} in {}, because {refusal}", loaded.path());
            record::mark_incomplete(held, reason);
        }
    }
}

/// Tells each layer and each source that the process is a forked child.
pub fn after_fork(held: Held<'_>) {
    subscribe::after_fork();
    before_new_image(held);
}

/// Has the recorder and each source forget what they have put into the last image's trace.
pub fn before_new_image(held: Held<'_>) {
    record::after_fork(held);
    sources().for_each(|source| source.after_fork(held));
}

/// Tells each source that the process is exiting.
pub fn before_exit() {
    sources().for_each(|source| source.before_exit());
}

/// Whether a subscriber to these `abi` kinds of event would get them all.
pub fn can_deliver(held: Held<'_>, kinds: u32) -> bool {
    sources().all(|source| source.can_deliver(held, kinds))
}
