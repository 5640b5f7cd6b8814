//! Finds the heap functions that a module defines, and hooks them as the settings say.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use hook::symbols::{self, Exports, Function};
use hook::{Hook, Import, JumpTargets, Module, Preserve, Threads};
use protocol::settings::Level;
use trace::record::Owner;

use super::align::{self, Aligner, USUAL_ALIGNMENT};
use super::functions::{self, FUNCTIONS, Shape};
use super::target::Target;
use super::{handlers, sample};
use crate::environment::Environment;
use crate::log;
use crate::modules::Known;
use crate::start::settings;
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

/// `DYNAMIC_MMAP_THRESH=no`. glibc stops moving the threshold once it has been set.
pub fn pin_mmap_threshold(state: &State) {
    const FIRST_THRESHOLD: i32 = 128 << 10;
    let names_it = |entry: &[u8]| {
        entry.starts_with(b"MALLOC_MMAP_THRESHOLD_=")
            || entry.starts_with(b"GLIBC_TUNABLES=") && String::from_utf8_lossy(entry).contains("mmap_threshold")
    };
    if settings().is_some_and(|settings| !settings.dynamic_mmap_threshold)
        && !Environment::initial().entries().any(names_it)
    {
        for mallopt in state
            .modules
            .iter()
            .filter(|known| known.owner == Owner::Libc)
            .filter_map(|known| Exports::of(&known.module).function("mallopt"))
        {
            // SAFETY: that is its signature, and no other thread is in the allocator yet.
            unsafe {
                std::mem::transmute::<usize, extern "C" fn(i32, i32) -> i32>(mallopt.address)(
                    libc::M_MMAP_THRESHOLD,
                    FIRST_THRESHOLD,
                )
            };
        }
    }
}

/// One of a module's heap functions.
struct Hooked {
    function: Function,
    target: &'static Target,
    /// Where to call it so that the handler sees that, and so that it does not.
    seen: usize,
    unseen: usize,
}

struct Installer<'a> {
    known: &'a Known,
    found: BTreeMap<usize, Function>,
    landings: JumpTargets,
    preserve: Preserve,
    threads: Threads,
}

impl Installer<'_> {
    /// Leads a function to its handler, behind a gate if it can have one. Returns the way past them.
    fn attach(&self, state: &mut State, symbol: &str, function: Function, hook: Hook) -> Result<usize, hook::Refusal> {
        let in_libc = self.known.owner == Owner::Libc;
        let may_have_gate =
            sample::is_gated() && (in_libc || !self.found.keys().any(|&row| FUNCTIONS[row].symbol == "malloc"));
        let hook = Hook { gate: sample::gate_for(symbol, in_libc).filter(|_| may_have_gate), ..hook };
        // SAFETY: the function is the module's, was surveyed, and has the signature of its row.
        unsafe { state.patcher.attach(&self.known.module, function, &self.landings, hook, self.threads) }
            .map(hook::Listener::next)
    }

    fn hook_all(&self, state: &mut State) -> BTreeMap<&'static str, Hooked> {
        let (module, mut outcomes, mut all) = (&self.known.module, BTreeMap::new(), BTreeMap::new());
        // With neither, the hooks are only there to serve callbacks.
        let ways = settings().map(|settings| (settings.malloc_hooks, settings.malloc_reloc));
        let (by_symbol, by_import) = ways.filter(|&ways| ways != (false, false)).unwrap_or((true, true));
        for (&row, &function) in &self.found {
            let (symbol, (target, hook)) =
                (FUNCTIONS[row].symbol, Target::hook(row, self.known, function, self.preserve));
            let is_alias = outcomes.contains_key(&function.address);
            let outcome = *outcomes
                .entry(function.address)
                .or_insert_with(|| by_symbol.then(|| self.attach(state, symbol, function, hook)));
            // Such a function is often too short to patch, and its calls are seen where it leads.
            let only_forwards =
                || module.forwards(function).is_some_and(|goal| self.found.values().any(|other| other.address == goal));
            let unseen =
                outcome.and_then(|outcome| outcome.ok().or_else(|| only_forwards().then_some(function.address)));
            if let (Some(Err(refusal)), None) = (outcome, unseen) {
                let rest = if by_import { "; only calls through imports are seen" } else { "" };
                // A policy holds for them all, and is said once.
                let what = if matches!(refusal, hook::Refusal::System(_)) { "the heap functions" } else { symbol };
                state.recorder.blind(format!("cannot patch {what} in {}, because {refusal}{rest}", self.known.name()));
            }
            let seen = unseen.is_none().then(|| state.patcher.wrap(module, function, hook).ok()).flatten();
            let [seen, past] = [seen, unseen].map(|address| address.unwrap_or(function.address));
            all.insert(symbol, Hooked { function, target, seen, unseen: past });
            if by_import && (is_alias || unseen.is_none()) {
                let hook = Hook { preserve: Preserve::Convention, ..hook };
                state.heap.0.entry(symbol.as_bytes()).or_insert(ByImport { hook, unpatched: false }).unpatched |=
                    unseen.is_none();
            }
        }
        all
    }

    fn align_all(&self, state: &mut State, all: &BTreeMap<&str, Hooked>, least: usize) -> Result<(), String> {
        let lack = |name: &str| format!("it has no {name}");
        let [posix_memalign, free] = ["posix_memalign", "free"].map(|name| all.get(name).ok_or_else(|| lack(name)));
        let (posix_memalign, free, mut done) = (posix_memalign?.unseen, free?, std::collections::BTreeSet::new());
        done.insert(free.function.address);
        let in_order = FUNCTIONS.iter().filter(|row| Aligner::is_for(row.symbol)).filter_map(|row| all.get(row.symbol));
        // The frees go first: without them no block may be aligned.
        let (frees, others): (Vec<_>, Vec<_>) = in_order
            .filter(|one| done.insert(one.function.address))
            .partition(|one| matches!(one.target.shape, Shape::Free));
        for &Hooked { function, target, .. } in frees.into_iter().chain(others) {
            let context =
                std::ptr::from_ref(Box::leak(Box::new(Aligner { target, least, posix_memalign, free: free.unseen })))
                    as usize;
            let hook = Hook { preserve: self.preserve, ..Hook::new(align::handle, context) };
            // SAFETY: the function is the module's, was surveyed, and has the signature of its row.
            unsafe { state.patcher.attach(&self.known.module, function, &self.landings, hook, self.threads) }
                .map_err(|refusal| refusal.to_string())?;
        }
        Ok(())
    }
}

/// Patches the heap functions that a module defines.
pub fn patch(state: &mut State, known: &Known, threads: Threads) {
    hook::on_unwind(handlers::exception_left);
    let (module, Some(settings)) = (&known.module, settings()) else { return };
    // The C++ runtime only passes calls on, and an unsampled one is quicker past a gate than through a handler.
    if settings.sample_bytes != 0 && Exports::of(module).soname().is_some_and(|name| name.starts_with(b"libstdc++.so"))
    {
        return;
    }
    let found = defined_in(module);
    // Only within a program can the compiler be sure which `malloc` it calls, and lean on its registers.
    let preserve = if module.is_program() { Preserve::Everything } else { Preserve::Convention };
    let installer =
        Installer { known, landings: JumpTargets::scan(module, found.values().copied()), found, preserve, threads };
    let all = installer.hook_all(state);
    for (&symbol, Hooked { target, .. }) in &all {
        let free = if matches!(target.shape, Shape::Free) { symbol } else { functions::free_for(symbol) };
        target.free.store(all.get(free).map_or(0, |free| free.seen), Relaxed);
    }
    if settings.alloc_align > USUAL_ALIGNMENT
        && all.contains_key("malloc")
        && let Err(cause) = installer.align_all(state, &all, settings.alloc_align)
    {
        log::at(Level::Warn, format_args!("ALLOC_ALIGN does not hold in {}, because {cause}", known.name()));
    }
}
