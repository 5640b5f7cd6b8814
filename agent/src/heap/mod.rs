//! Heap events: finds the allocators' `functions` in each module, and leads them to the `handlers`.
//! Subscribers can `intercept` a call, and their own calls are `divert`ed.

mod divert;
mod functions;
mod handlers;
mod intercept;
mod scope;
mod target;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use hook::symbols::{self, Exports, Function};
use hook::{Hook, Import, Landings, Module, Preserve, Threads};

pub use self::divert::{PutOff, arm, hand_over};
pub use self::functions::FUNCTIONS;
use self::functions::Shape;
pub use self::scope::{Scope, in_allocator};
use self::target::Target;
use crate::modules::Known;
use crate::state::State;

/// The functions that are also hooked at their imports, by symbol.
#[derive(Default)]
pub struct Hooks(BTreeMap<&'static [u8], ByImport>);

#[derive(Clone, Copy)]
struct ByImport {
    hook: Hook,
    /// Whether that is the only hook. If not, it is there to tell the function from an alias.
    unpatched: bool,
}

impl Hooks {
    /// The hook for an import, if it needs one.
    pub fn for_import(&self, import: &Import<'_>) -> Option<Hook> {
        self.0.get(import.name).filter(|wanted| wanted.unpatched || import.call_only).map(|wanted| wanted.hook)
    }
}

/// The rows of [`FUNCTIONS`] that a module defines.
fn defined_in(module: &Module) -> BTreeMap<usize, Function> {
    let exports = Exports::of(module);
    let exported = |(row, function): (usize, &functions::Function)| Some((row, exports.function(function.symbol)?));
    let mut found: BTreeMap<usize, Function> = FUNCTIONS.iter().enumerate().filter_map(exported).collect();
    // A program exports only what its libraries ask for.
    if module.is_program() {
        let rows: BTreeMap<&[u8], usize> =
            (0..).zip(FUNCTIONS).map(|(row, function)| (function.symbol.as_bytes(), row)).collect();
        symbols::each_in_file(module, |symbol| {
            if let Some(&row) = rows.get(symbol.name).filter(|_| !symbol.is_local && !symbol.is_indirect) {
                found.insert(row, symbol.function);
            }
        });
    }
    found
}

/// Patches the heap functions that a module defines.
pub fn patch(state: &mut State, known: &Known, threads: Threads) {
    hook::on_unwind(handlers::exception_left);
    let (module, found) = (&known.module, defined_in(&known.module));
    let landings = Landings::survey(module, found.values().copied());
    // Only within a program can the compiler be sure which `malloc` it calls, and lean on its registers.
    let preserve = if module.is_program() { Preserve::Everything } else { Preserve::Convention };
    let (mut outcomes, mut entries) = (BTreeMap::new(), BTreeMap::new());
    for (&row, &function) in &found {
        let (target, hook) = Target::hook(row, known, function, preserve);
        let is_alias = outcomes.contains_key(&function.address);
        let outcome = *outcomes.entry(function.address).or_insert_with(|| {
            // SAFETY: the function is the module's, was surveyed, and has the signature of its row.
            unsafe { state.patcher.attach(module, function, &landings, hook, threads) }.map(drop)
        });
        // Such a function is often too short to patch, and its calls are seen where it leads.
        let is_hooked = |target: usize| found.values().any(|other| other.address == target);
        let outcome =
            outcome.or_else(|refusal| module.forwards(function).is_some_and(is_hooked).then_some(()).ok_or(refusal));
        let symbol = FUNCTIONS[row].symbol;
        if let Err(refusal) = outcome {
            state.recorder.blind(format!(
                "cannot patch {symbol} in {}, because {refusal}; only calls through imports are seen",
                known.name()
            ));
        }
        let entry = outcome.map(|()| function.address).or_else(|_| state.patcher.wrap(module, function, hook));
        entries.insert(symbol, (target, entry.unwrap_or(function.address)));
        if is_alias || outcome.is_err() {
            let hook = Hook { preserve: Preserve::Convention, ..hook };
            state.heap.0.entry(symbol.as_bytes()).or_insert(ByImport { hook, unpatched: false }).unpatched |=
                outcome.is_err();
        }
    }
    for (&symbol, &(target, _)) in &entries {
        let free = match target.shape {
            Shape::Free => symbol,
            _ => functions::free_for(symbol),
        };
        target.free.store(entries.get(free).map_or(0, |&(_, entry)| entry), Relaxed);
    }
}
