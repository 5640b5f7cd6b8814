//! The modules in memory, as the trace has them. The loader layer keeps this map, and the unwinder reads it.

use std::borrow::Cow;
use std::cell::Ref;
use std::collections::BTreeMap;
use std::ops::Range;

use hook::Module;
use hook::frames::Entry;
use trace::message::{self, Message};
use trace::record::Owner;

use super::message;
use crate::sys::lock::{Guarded, Held};

static MODULES: Guarded<ModuleMap> = Guarded::new(ModuleMap(BTreeMap::new()));

/// A program or library that is loaded.
#[derive(Clone)]
pub struct LoadedModule {
    pub module: Module,
    /// On whose behalf its code maps memory.
    pub owner: Owner,
    /// Whether it is this copy of `libagent.so`.
    pub is_agent: bool,
    /// Whether it only passes other modules' mapping calls on to libc, as preloaded wrappers and UCX do.
    pub is_interposer: bool,
    /// What the trace says of it.
    pub description: message::Module,
}

impl LoadedModule {
    /// Its path, for a message.
    pub fn path(&self) -> std::path::Display<'_> {
        self.description.path().display()
    }

    pub fn file_name(&self) -> Cow<'_, str> {
        self.description.path().file_name().unwrap_or_default().to_string_lossy()
    }

    /// Whether the code at an address was generated beforehand and embedded, as V8's built-in functions are. It then has
    /// no unwind entry, in a module whose compiler gave one to most code.
    pub fn is_generated(&self, address: usize) -> bool {
        const SAMPLES: usize = 64;
        let has_entry = |address: usize| Entry::at(&self.module, address).is_some();
        let is_mostly_described = |code: &[u8]| {
            let samples = (0..SAMPLES).map(|index| code.as_ptr() as usize + code.len() * index / SAMPLES);
            samples.filter(|&address| has_entry(address)).count() > SAMPLES / 2
        };
        !has_entry(address) && self.module.code().max_by_key(|code| code.len()).is_some_and(is_mostly_described)
    }

    /// Its addresses. Unlike [`Module::range`], this may be asked when the module has been unmapped.
    pub fn range(&self) -> Range<usize> {
        self.description.start as usize..self.description.end as usize
    }
}

/// The loaded modules, by first address.
pub struct ModuleMap(BTreeMap<usize, LoadedModule>);

impl ModuleMap {
    /// The module that an address is in.
    pub fn at(&self, address: usize) -> Option<&LoadedModule> {
        self.0.range(..=address).next_back().map(|(_, loaded)| loaded).filter(|loaded| address < loaded.range().end)
    }

    /// The modules that can be hooked: all but the vDSO.
    pub fn iter(&self) -> impl Iterator<Item = &LoadedModule> {
        self.0.values().filter(|loaded| !loaded.module.is_vdso())
    }

    /// The first address of each module.
    pub fn starts(&self) -> impl Iterator<Item = usize> {
        self.0.keys().copied()
    }
}

pub fn modules(held: Held<'_>) -> Ref<'_, ModuleMap> {
    MODULES.borrow(held)
}

/// Adds a module and records its loading. Returns false, and records nothing, if one at its address was there already.
pub fn add(held: Held<'_>, loaded: &LoadedModule) -> bool {
    let is_new = MODULES.borrow_mut(held).0.insert(loaded.range().start, loaded.clone()).is_none();
    if is_new {
        message(held, Message::Load(loaded.description.clone()));
    }
    is_new
}

/// Takes out the modules that start in a range, records their unloading, and returns them.
pub fn remove(held: Held<'_>, range: Range<usize>) -> Vec<LoadedModule> {
    let gone = Vec::from_iter(MODULES.borrow_mut(held).0.extract_if(range, |_, _| true).map(|(_, loaded)| loaded));
    gone.iter().for_each(|loaded| message(held, Message::Unload(loaded.description.clone())));
    gone
}

/// Records the loading of every module again, for a forked child's image.
pub(super) fn record_all(held: Held<'_>) {
    modules(held).0.values().for_each(|loaded| message(held, Message::Load(loaded.description.clone())));
}
