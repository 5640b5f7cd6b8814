//! GPU events, from CUDA and HIP. The functions in the `table` lead to the `handler`, by a patch in the driver or at a module's imports.
//! It reads the `request`, works out its `place` and the sizes of `arrays`, asks the `driver` the rest, and keeps the
//! `tracker`. What goes with a context during the `exit` stays a leak.

mod arrays;
mod driver;
mod exit;
mod handler;
mod place;
mod request;
mod table;
mod tracker;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use hook::symbols::Exports;
use hook::{Hook, Import, Module, Threads};

use self::table::ROWS;
use crate::loader::{self, Source, patcher};
use crate::record::modules::LoadedModule;
use crate::record::{self, CallNames};
use crate::subscribe::abi;
use crate::sys::lock::{Guarded, Held};
use crate::sys::settings::settings;

/// The rows whose function in the driver could not be patched.
static UNPATCHED: Guarded<BTreeSet<usize>> = Guarded::new(BTreeSet::new());

pub struct Gpu;

impl Source for Gpu {
    fn name(&self) -> &'static str {
        "gpu"
    }

    fn call_names(&self) -> Option<&'static CallNames> {
        Some(&table::CALL_NAMES)
    }

    fn is_allocator(&self, module: &Module) -> bool {
        // HIP gets its memory from the HSA runtime.
        is_driver(module) || Exports::of(module).function("hsa_init").is_some()
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
        if is_driver(&loaded.module) {
            driver::find_queries(&loaded.module);
            exit::watch(held);
            if settings().is_some_and(|settings| settings.cuda_patch) {
                patch_driver(held, loaded, threads);
            }
        }
    }

    fn hooks_imports(&self, held: Held<'_>) -> bool {
        !UNPATCHED.borrow(held).is_empty() || settings().is_some_and(|settings| settings.cuda_reloc)
    }

    fn import_hook(&self, held: Held<'_>, import: &Import<'_>) -> Option<Hook> {
        (import.name.starts_with(b"cu") || import.name.starts_with(b"hip")).then_some(())?;
        let index = ROWS.iter().position(|row| row.name.to_bytes() == import.name)?;
        (settings()?.cuda_reloc || UNPATCHED.borrow(held).contains(&index)).then(|| hook(index))
    }

    fn unload(&self, held: Held<'_>, addresses: &Range<usize>) {
        if let Some(vendor) = driver::forget(addresses) {
            tracker::TRACKERS.borrow_mut(held)[vendor as usize].clear();
        }
    }

    fn reset(&self, held: Held<'_>) {
        UNPATCHED.borrow_mut(held).clear();
    }

    fn can_deliver(&self, held: Held<'_>, kinds: u32) -> bool {
        let is_on = settings().is_some_and(|settings| settings.cuda_patch || settings.cuda_reloc);
        kinds & abi::GPU_KINDS == 0 || is_on && UNPATCHED.borrow(held).is_empty()
    }
}

fn hook(index: usize) -> Hook {
    Hook::new(handler::handle, index)
}

/// Whether a module is CUDA's driver or HIP, or stands in front of one.
fn is_driver(module: &Module) -> bool {
    ["cuInit", "cuMemAlloc_v2", "hipMalloc"].iter().any(|name| Exports::of(module).function(name).is_some())
}

fn patch_driver(held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
    let module = &loaded.module;
    let mut found = BTreeMap::new();
    for (index, row) in ROWS.iter().enumerate().filter(|(_, row)| !row.is_runtime()) {
        if let Some(function) = Exports::of(module).function(row.name.to_bytes()) {
            found.entry(function.address).or_insert((index, function));
        }
    }
    let jump_targets = loader::jump_targets(held, module, found.values().map(|&(_, function)| function));
    for &(index, function) in found.values() {
        // SAFETY: the function is the module's, was scanned, and has the signature of its row.
        let outcome = unsafe { patcher(held).attach(module, function, &jump_targets, hook(index), threads) };
        // A function that only jumps to another is seen there.
        if let Some(refusal) =
            outcome.err().filter(|_| module.forwards(function).is_none_or(|target| !found.contains_key(&target)))
        {
            UNPATCHED.borrow_mut(held).insert(index);
            let name = ROWS[index].name.to_string_lossy();
            let module = loaded.path();
            record::mark_incomplete(
                held,
                format!("cannot patch {name} in {module}, because {refusal}; only calls through imports are seen"),
            );
        }
    }
}
