//! Heap events.
//!
//! `install` finds the allocators' `functions` in each module, and leads each to a handler, with a `target` that describes
//! it. Most calls take the `fast_path`, and the rest go on to the `handlers` or to `quirks`. Subscribers can `intercept` a call, and
//! their own allocations come from the `callback_heap`. Settings can `align` the blocks, `clear` them, or sample them behind `gates`.

mod align;
mod callback_heap;
mod clear;
mod fast_path;
mod functions;
mod gates;
mod handlers;
mod install;
mod intercept;
mod libc_allocator;
mod local;
mod quirks;
mod target;
mod validation;

use hook::symbols::Exports;
use hook::{Hook, Import, Module, Threads};
use trace::record::Events;

pub use self::callback_heap::enable as enable_callback_heap;
pub use self::libc_allocator::{check_for_earlier_blocks, pin_mmap_threshold};
use crate::loader::Source;
use crate::record::modules::LoadedModule;
use crate::record::{self, CallNames};
use crate::subscribe::abi;
use crate::sys::lock::Held;
use crate::sys::settings::settings;

pub struct Heap;

impl Source for Heap {
    fn name(&self) -> &'static str {
        "heap"
    }

    /// Subscribers need the heap hooked whatever they ask for, and that is best done while there is one thread.
    fn is_wanted(&self) -> bool {
        settings().is_some_and(|settings| {
            settings.caught_events().contains(Events::HEAP)
                || settings.alloc_align > align::USUAL_ALIGNMENT
                || !settings.subscribers.is_empty()
                || settings.vt_hooks.is_some()
        })
    }

    fn call_names(&self) -> Option<&'static CallNames> {
        Some(&functions::CALL_NAMES)
    }

    fn is_allocator(&self, module: &Module) -> bool {
        Exports::of(module).function("malloc").is_some()
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
        install::patch(held, loaded, threads);
    }

    fn hooks_imports(&self, _: Held<'_>) -> bool {
        true
    }

    fn import_hook(&self, held: Held<'_>, import: &Import<'_>) -> Option<Hook> {
        install::import_hook(held, import)
    }

    fn reset(&self, held: Held<'_>) {
        install::reset(held);
        record::sample::forget_all();
    }

    fn after_fork(&self, _: Held<'_>) {
        local::Local::current().sampler.reseed();
    }

    fn can_deliver(&self, _: Held<'_>, kinds: u32) -> bool {
        kinds & abi::HEAP_KINDS == 0
            || settings().is_some_and(|settings| settings.malloc_hooks || settings.malloc_reloc)
    }
}
