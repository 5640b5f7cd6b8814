//! Takes hooks out again. Their stubs and listeners stay, since a thread may be in one at any time.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::batch::{Batch, Write, can_write_at_once};
use crate::import::SlotChange;
use crate::{Listener, Patcher, gate};

/// A jump that has been written over a module's code.
pub(crate) struct Patch {
    pub write: Write,
    /// The function that it is at the start of, with its first listener, if that one's handler makes the call itself.
    pub wrapped: Option<(usize, &'static Listener)>,
}

/// What a [`Patcher`] has changed, in order.
#[derive(Default)]
pub(crate) struct Journal {
    pub patches: Vec<Patch>,
    pub slots: Vec<SlotChange>,
    /// The listeners whose handlers make the call themselves, each with the address of its function, or for an import of its stub.
    pub wrappers: Vec<(usize, &'static Listener)>,
    /// The first listener of each function whose patch an undo has spared.
    pub spared: BTreeMap<usize, &'static Listener>,
}

impl Journal {
    pub const fn new() -> Self {
        Self { patches: Vec::new(), slots: Vec::new(), wrappers: Vec::new(), spared: BTreeMap::new() }
    }

    pub fn forget(&mut self, module: &Range<usize>) {
        self.patches.retain(|patch| !module.contains(&patch.write.address));
        self.slots.retain(|change| !module.contains(&change.place));
        self.wrappers.retain(|(address, _)| !module.contains(address));
        self.spared.retain(|address, _| !module.contains(address));
    }
}

/// Which hooks to take out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Undo {
    /// All of them.
    All,
    /// All but the patches of functions whose handlers make the call themselves, as an allocator's do.
    SpareWrappers,
}

impl Undo {
    fn spares(self, patch: &Patch) -> bool {
        self == Self::SpareWrappers && patch.wrapped.is_some()
    }
}

impl Patcher {
    /// What a debugger must write for the code to be as it was. No thread has to move, since a patch is one instruction.
    pub fn plan_undo(&self, undo: Undo) -> Batch {
        let patches = self.journal.patches.iter().rev().filter(|patch| !undo.spares(patch));
        let mut batch = Batch::new();
        patches
            .filter(|patch| can_write_at_once(patch.write.address))
            .for_each(|patch| batch.add(patch.write.reversed()));
        batch
    }

    /// Completes an undo whose [plan](Self::plan_undo) has been tried: restores the imports, and has the handlers
    /// that can still be reached only pass their calls on. Functions and sites can then be hooked anew.
    ///
    /// # Safety
    ///
    /// Each module with a hooked import must still be loaded, or else have been [forgotten](Self::forget).
    pub unsafe fn finish_undo(&mut self, undo: Undo) {
        let journal = &mut self.journal;
        // SAFETY: the caller promises that the slots' modules are loaded.
        journal.slots.drain(..).rev().for_each(|change| unsafe { change.undo() });
        // A patch that the debugger has not got to is left for the next undo.
        journal.patches.retain(|patch| patch.write.is_in_place());
        journal.patches.iter_mut().filter(|patch| !undo.spares(patch)).for_each(|patch| patch.wrapped = None);
        journal.spared = journal.patches.iter().filter_map(|patch| patch.wrapped).collect();
        let ended = journal.wrappers.extract_if(.., |(address, _)| !journal.spared.contains_key(address));
        ended.for_each(|(_, listener)| listener.detach());
        self.functions.retain(|address, _| journal.spared.contains_key(address));
        self.gated.retain(|address| journal.spared.contains_key(address));
        self.imports.clear();
        self.batch = Batch::new();
        if self.gated.is_empty() {
            gate::reset();
        }
    }
}
