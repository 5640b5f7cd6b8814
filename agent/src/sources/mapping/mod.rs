//! Mapping events.
//!
//! One of the `calls` arrives at the `handler`, from a patched system-call site (`sites`) or through `imports`. `effects`
//! works out what it does to the address space, for the trace and for `publish`, which tells subscribers.

mod calls;
mod effects;
mod handler;
mod imports;
mod publish;
mod sites;

use hook::{Hook, Import};
use protocol::settings::MmapHookMode;
use trace::record::Owner;

pub use self::handler::handle;
use crate::loader::{Source, SyscallHandler, system_calls};
use crate::record::CallNames;
use crate::subscribe::abi;
use crate::sys::lock::Held;
pub use crate::sys::maps::existing;
use crate::sys::settings::settings;

fn mode() -> MmapHookMode {
    settings().map_or(MmapHookMode::None, |settings| settings.mmap_hook_mode)
}

pub struct Mappings;

impl Source for Mappings {
    fn name(&self) -> &'static str {
        "mapping"
    }

    fn call_names(&self) -> Option<&'static CallNames> {
        Some(&calls::CALL_NAMES)
    }

    /// The sites are patched even if the trace does not want their events, since a subscriber may come.
    fn system_call_handler(&self, number: i64, owner: Owner) -> Option<SyscallHandler> {
        sites::handler_for(number, owner).filter(|_| mode() == MmapHookMode::Patch)
    }

    fn reset(&self, held: Held<'_>) {
        handler::SEGMENTS.borrow_mut(held).clear();
    }

    fn hooks_imports(&self, _: Held<'_>) -> bool {
        mode() == MmapHookMode::Reloc || mode() == MmapHookMode::Patch && system_calls::misses_libc()
    }

    fn import_hook(&self, _: Held<'_>, import: &Import<'_>) -> Option<Hook> {
        imports::hook_for(import)
    }

    fn can_deliver(&self, held: Held<'_>, kinds: u32) -> bool {
        kinds & abi::MAPPING_KINDS == 0
            || match mode() {
                MmapHookMode::Patch => !system_calls::misses_any(held, |number| calls::index_of(number).is_some()),
                MmapHookMode::Reloc => true,
                MmapHookMode::None => false,
            }
    }
}
