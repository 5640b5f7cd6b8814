//! GPU events. The functions in the `table` lead to the `handler`, by a patch in the driver or at a module's imports.
//! It reads the `request`, works out the sizes of `arrays`, asks the `driver` the rest, and keeps the `tracker`.

mod arrays;
mod driver;
mod handler;
mod request;
mod table;
mod tracker;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use hook::symbols::Exports;
use hook::{Hook, Import, JumpTargets, Module, Threads};

pub use self::handler::Scope;
pub use self::table::ROWS;
use crate::abi;
use crate::modules::Known;
use crate::start::settings;
use crate::state::State;

pub const KINDS: u32 = abi::GPU_ALLOC | abi::GPU_FREE | abi::GPU_ALLOC_FAILED | abi::GPU_MAP | abi::GPU_UNMAP;

/// The part of the agent's state that is about GPUs.
#[derive(Default)]
pub struct Hooks {
    tracker: tracker::Tracker,
    /// The rows that could not be patched.
    unpatched: BTreeSet<usize>,
}

impl Hooks {
    /// Whether a subscriber would get all the events that the settings promise.
    pub fn are_whole(&self) -> bool {
        self.unpatched.is_empty() && settings().is_some_and(|settings| settings.cuda_patch || settings.cuda_reloc)
    }

    pub fn want_imports(&self) -> bool {
        !self.unpatched.is_empty() || settings().is_some_and(|settings| settings.cuda_reloc)
    }

    /// The hook for an import, if it needs one.
    pub fn for_import(&self, import: &Import<'_>) -> Option<Hook> {
        import.name.starts_with(b"cu").then_some(())?;
        let place = ROWS.iter().position(|row| row.name.to_bytes() == import.name)?;
        (settings()?.cuda_reloc || self.unpatched.contains(&place)).then(|| hook(place))
    }

    /// Forgets a module that is being unloaded.
    pub fn forget(&mut self, module: &Range<usize>) {
        if driver::forget(module) {
            self.tracker.clear();
        }
    }
}

fn hook(place: usize) -> Hook {
    Hook::new(handler::handle, place)
}

/// Whether a module is the driver, or stands in front of it.
pub fn is_driver(module: &Module) -> bool {
    ["cuInit", "cuMemAlloc_v2"].iter().any(|name| Exports::of(module).function(name).is_some())
}

/// Patches a module's entry points, if it is the driver.
pub fn patch(state: &mut State, known: &Known, threads: Threads) {
    let module = &known.module;
    if !is_driver(module) {
        return;
    }
    driver::meet(module);
    if !settings().is_some_and(|settings| settings.cuda_patch) {
        return;
    }
    let mut found = BTreeMap::new();
    for (place, row) in ROWS.iter().enumerate().filter(|(_, row)| !row.is_runtime()) {
        if let Some(function) = Exports::of(module).function(row.name.to_bytes()) {
            found.entry(function.address).or_insert((place, function));
        }
    }
    let landings = JumpTargets::scan(module, found.values().map(|&(_, function)| function));
    for &(place, function) in found.values() {
        // SAFETY: the function is the module's, was surveyed, and has the signature of its row.
        let outcome = unsafe { state.patcher.attach(module, function, &landings, hook(place), threads) };
        // A function that only jumps to another is seen there.
        if let Some(refusal) =
            outcome.err().filter(|_| module.forwards(function).is_none_or(|target| !found.contains_key(&target)))
        {
            state.gpu.unpatched.insert(place);
            let (name, module) = (ROWS[place].name.to_string_lossy(), known.name());
            state.recorder.blind(format!(
                "cannot patch {name} in {module}, because {refusal}; only calls through imports are seen"
            ));
        }
    }
}
