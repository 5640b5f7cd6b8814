//! Finds the heap functions that a module defines, and hooks them as the settings say.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use hook::symbols::{self, Exports, Function};
use hook::{Hook, Import, JumpTargets, Module, Preserve, Threads};
use protocol::settings::Level;
use trace::record::Owner;

use super::align::{self, Aligner, USUAL_ALIGNMENT};
use super::functions::{self, FUNCTIONS, Quirk, Shape};
use super::target::Target;
use super::{callback_heap, gates, handlers};
use crate::loader::{self, patcher};
use crate::record;
use crate::record::allocator_scope::has_gates;
use crate::record::modules::{LoadedModule, modules};
use crate::sys::lock::{Guarded, Held};
use crate::sys::log;
use crate::sys::settings::settings;

/// The functions that are also hooked at their imports, by symbol.
static IMPORT_HOOKS: Guarded<BTreeMap<&[u8], ImportHook>> = Guarded::new(BTreeMap::new());

#[derive(Clone, Copy)]
struct ImportHook {
    hook: Hook,
    /// Whether the function has no patch. If it has one, this hook is there to tell the function from an alias.
    is_only_hook: bool,
}

/// The hook for an import, if it needs one.
pub fn import_hook(held: Held<'_>, import: &Import<'_>) -> Option<Hook> {
    let wanted = *IMPORT_HOOKS.borrow(held).get(import.name)?;
    (wanted.is_only_hook || import.call_only).then_some(wanted.hook)
}

/// Forgets which imports need hooks.
pub fn reset(held: Held<'_>) {
    IMPORT_HOOKS.borrow_mut(held).clear();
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

/// One of a module's heap functions, once it is hooked.
struct Hooked {
    function: Function,
    target: &'static Target,
    /// An address that calls it through its handler.
    with_handler: usize,
    /// An address that calls it past its handler.
    without_handler: usize,
}

/// Hooks the heap functions of one module.
struct Installer<'a> {
    held: Held<'a>,
    loaded: &'a LoadedModule,
    /// By their rows in [`FUNCTIONS`].
    found: BTreeMap<usize, Function>,
    jump_targets: JumpTargets,
    preserve: Preserve,
    threads: Threads,
}

impl Installer<'_> {
    /// Adds a hook to one of the functions that were found. Returns the address that calls it past that hook.
    fn attach(&self, function: Function, hook: Hook) -> Result<usize, hook::Refusal> {
        // SAFETY: the function is the module's, was scanned, and has the signature of the row that the hook is for.
        unsafe { patcher(self.held).attach(&self.loaded.module, function, &self.jump_targets, hook, self.threads) }
            .map(hook::Listener::next)
    }

    /// Adds sampling's gate to a function's hook, if it can have one.
    fn with_gate(&self, symbol: &str, hook: Hook) -> Hook {
        let in_libc = self.loaded.owner == Owner::Libc;
        let may_have_gate =
            has_gates() && (in_libc || !self.found.keys().any(|&row| FUNCTIONS[row].symbol == "malloc"));
        Hook { gate: gates::gate_for(symbol, in_libc).filter(|_| may_have_gate), ..hook }
    }

    /// Whether a function only jumps to another heap function. It is often too short to patch, and is seen where it leads.
    fn only_forwards(&self, function: Function) -> bool {
        self.loaded.module.forwards(function).is_some_and(|goal| self.found.values().any(|other| other.address == goal))
    }

    /// The quirk for a function's patch, which gets the calls of its aliases too. One of those may not be told the size.
    fn quirk_of_patch(&self, row: usize, function: Function) -> Quirk {
        let mut aliases = self.found.iter().filter(|(_, other)| other.address == function.address);
        match FUNCTIONS[row].quirk {
            Quirk::Sized if aliases.any(|(&alias, _)| FUNCTIONS[alias].quirk != Quirk::Sized) => Quirk::None,
            quirk => quirk,
        }
    }

    /// Whether a block from the callback heap could reach a function that has no patch, past the hooks at its imports.
    fn could_get_callbacks_block(&self, row: usize) -> bool {
        let functions::Function { symbol, shape, quirk, .. } = FUNCTIONS[row];
        if !matches!(shape, Shape::Free | Shape::Reallocate(..)) || quirk == Quirk::WholeHeap {
            return false;
        }
        if self.loaded.module.is_program() || ["free", "realloc"].contains(&symbol) {
            return true;
        }
        // The other functions of the C and C++ libraries pass the block on to those two.
        let soname = Exports::of(&self.loaded.module).soname().unwrap_or_default();
        let passes_on =
            self.loaded.owner == Owner::Libc || soname.starts_with(b"libstdc++.") || soname.starts_with(b"libc++");
        // A module that only calls the function through its PLT never learns the address.
        let takes_address = |loaded: &LoadedModule| {
            loaded.module.imports().any(|import| import.name == symbol.as_bytes() && !import.call_only)
        };
        !passes_on && modules(self.held).iter().any(takes_address)
    }

    fn hook_all(&self) -> BTreeMap<&'static str, Hooked> {
        // With both ways turned off, the hooks are still needed to serve callbacks.
        let ways = settings().map(|settings| (settings.malloc_hooks, settings.malloc_reloc));
        let (by_patch, by_import) = ways.filter(|&ways| ways != (false, false)).unwrap_or((true, true));
        let mut patches = BTreeMap::new();
        let mut all = BTreeMap::new();
        for (&row, &function) in &self.found {
            let symbol = FUNCTIONS[row].symbol;
            let is_alias = patches.contains_key(&function.address);
            let quirk = if is_alias { FUNCTIONS[row].quirk } else { self.quirk_of_patch(row, function) };
            let (target, hook) = Target::hook(self.held, row, quirk, self.loaded, function, self.preserve);
            let patch = *patches
                .entry(function.address)
                .or_insert_with(|| by_patch.then(|| self.attach(function, self.with_gate(symbol, hook))));
            let past_patch =
                patch.and_then(|patch| patch.ok().or_else(|| self.only_forwards(function).then_some(function.address)));
            if let (Some(Err(refusal)), None) = (patch, past_patch) {
                let rest = if by_import { "; only calls through imports are seen" } else { "" };
                // A system's policy holds for them all, and is said once.
                let what = if matches!(refusal, hook::Refusal::System(_)) { "the heap functions" } else { symbol };
                let reason = format!("cannot patch {what} in {}, because {refusal}{rest}", self.loaded.path());
                record::mark_incomplete(self.held, reason);
                if self.could_get_callbacks_block(row) {
                    callback_heap::note_unpatched_free(self.held, self.loaded.module.is_program(), || {
                        format!("{symbol} in {} cannot be patched, because {refusal}", self.loaded.path())
                    });
                }
            }
            let with_handler = match past_patch {
                Some(_) => function.address,
                None => patcher(self.held).wrap(&self.loaded.module, function, hook).unwrap_or(function.address),
            };
            let without_handler = past_patch.unwrap_or(function.address);
            all.insert(symbol, Hooked { function, target, with_handler, without_handler });
            if by_import && (is_alias || past_patch.is_none()) {
                let new = ImportHook { hook: Hook { preserve: Preserve::Convention, ..hook }, is_only_hook: false };
                IMPORT_HOOKS.borrow_mut(self.held).entry(symbol.as_bytes()).or_insert(new).is_only_hook |=
                    past_patch.is_none();
            }
        }
        all
    }

    /// Adds the hooks that give every block an alignment of at `least` this.
    fn align_all(&self, all: &BTreeMap<&str, Hooked>, least: usize) -> Result<(), String> {
        let find = |name: &str| all.get(name).ok_or_else(|| format!("it has no {name}"));
        let posix_memalign = find("posix_memalign")?.without_handler;
        let free = find("free")?;
        let mut done = BTreeSet::from([free.function.address]);
        let in_order = FUNCTIONS.iter().filter(|row| Aligner::is_for(row.symbol)).filter_map(|row| all.get(row.symbol));
        // The frees go first: without them no block may be aligned.
        let (frees, others): (Vec<_>, Vec<_>) = in_order
            .filter(|one| done.insert(one.function.address))
            .partition(|one| matches!(one.target.shape, Shape::Free));
        for &Hooked { function, target, .. } in frees.into_iter().chain(others) {
            let aligner = Box::leak(Box::new(Aligner { target, least, posix_memalign, free: free.without_handler }));
            let hook =
                Hook { preserve: self.preserve, ..Hook::new(align::handle, std::ptr::from_ref(aligner) as usize) };
            self.attach(function, hook).map_err(|refusal| refusal.to_string())?;
        }
        Ok(())
    }
}

/// Patches the heap functions that a module defines.
pub fn patch(held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
    hook::on_unwind(handlers::on_exception);
    let Some(settings) = settings() else { return };
    let module = &loaded.module;
    // The C++ runtime only passes calls on, and an unsampled one is quicker past a gate than through a handler.
    if settings.sample_bytes != 0 && Exports::of(module).soname().is_some_and(|name| name.starts_with(b"libstdc++.so"))
    {
        return;
    }
    let found = defined_in(module);
    let jump_targets = loader::jump_targets(held, module, found.values().copied());
    // Only within a program can the compiler be sure which `malloc` it calls, and keep values in the registers that it spares.
    let preserve = if module.is_program() { Preserve::Everything } else { Preserve::Convention };
    let installer = Installer { held, loaded, found, jump_targets, preserve, threads };
    let all = installer.hook_all();
    for (&symbol, Hooked { target, .. }) in &all {
        let free = if matches!(target.shape, Shape::Free) { symbol } else { functions::free_for(symbol) };
        target.free.store(all.get(free).map_or(0, |free| free.with_handler), Relaxed);
    }
    if settings.alloc_align > USUAL_ALIGNMENT
        && all.contains_key("malloc")
        && let Err(cause) = installer.align_all(&all, settings.alloc_align)
    {
        log::at(Level::Warn, format_args!("ALLOC_ALIGN does not hold in {}, because {cause}", loaded.path()));
    }
}
