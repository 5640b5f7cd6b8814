//! Applies the `FUNCTION`, `ARGS` and `NOT_FUNCTION` globs to a module, and tells the trace what came of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use hook::Threads;
use hook::symbols::{Exports, Function, Symbol};
use protocol::settings::{Glob, Settings};
use trace::message::{self, Hooked, Message, Unhooked};

use super::install::{self, Outcome};
use super::names::{Names, demangled_name};
use super::traced::TRACED;
use super::values::{self, Plan, Plans};
use crate::loader::hookable_modules;
use crate::record::modules::LoadedModule;
use crate::record::{self, debug_files};
use crate::sys::lock::Held;
use crate::sys::settings::settings;

const EVERYWHERE: std::ops::Range<usize> = 0..usize::MAX;

/// A function of a module, under the best of its names.
pub struct Found {
    pub name: Vec<u8>,
    pub function: Function,
    pub is_indirect: bool,
}

/// The functions that a module defines and `wanted` picks. The parts that a compiler has split off as `.cold`
/// do not count.
pub fn defined(loaded: &LoadedModule, mut wanted: impl FnMut(&Symbol<'_>) -> bool) -> Vec<Found> {
    // Of several names, the one that people call it by is exported, and has the fewest underscores.
    let rank = |name: &[u8], is_local: bool| (is_local, name.iter().take_while(|&&byte| byte == b'_').count());
    let mut best = BTreeMap::new();
    let mut consider = |symbol @ Symbol { name, function, is_local, is_indirect }: Symbol<'_>| {
        let is_part = name.split(|&byte| byte == b'.').skip(1).any(|suffix| suffix == b"cold");
        let rank = rank(name, is_local);
        if !is_part && wanted(&symbol) && best.get(&function.address).is_none_or(|&(old, _)| rank < old) {
            best.insert(function.address, (rank, Found { name: name.into(), function, is_indirect }));
        }
    };
    Exports::of(&loaded.module).functions().for_each(&mut consider);
    debug_files::each_function(loaded, consider);
    best.into_values().map(|(_, found)| found).collect()
}

/// Whether a glob is about a module's functions. One that names no module is about the program's.
fn applies(glob: &Glob, loaded: &LoadedModule) -> bool {
    if glob.has_module() { glob.matches_module(&loaded.path().to_string()) } else { loaded.module.is_program() }
}

/// What the globs choose in one module.
struct Selection<'a> {
    loaded: &'a LoadedModule,
    /// The globs that are about this module, each with its index among those that choose functions.
    globs: Vec<(u32, &'a Glob)>,
    /// The globs of `ARGS` among those.
    value_globs: Vec<&'a Glob>,
    exclusions: Vec<&'a Glob>,
    matched: BTreeSet<u32>,
    hooked: u32,
}

impl<'a> Selection<'a> {
    fn new(settings: &'a Settings, loaded: &'a LoadedModule) -> Self {
        let globs = (0..).zip(settings.function_globs()).filter(|(_, glob)| applies(glob, loaded)).collect();
        let value_globs = settings.functions_with_values.iter().filter(|glob| applies(glob, loaded)).collect();
        let exclusions =
            settings.not_functions.iter().filter(|glob| !glob.has_module() || applies(glob, loaded)).collect();
        Self { loaded, globs, value_globs, exclusions, matched: BTreeSet::new(), hooked: 0 }
    }

    fn excludes(&self, symbol: &[u8]) -> bool {
        let names = Names::of(symbol);
        self.exclusions.iter().any(|glob| names.matches(glob))
    }

    fn includes(&mut self, symbol: &[u8], is_import: bool) -> bool {
        let names = Names::of(symbol);
        let matching = self.globs.iter().filter(|(_, glob)| !(is_import && glob.has_module()) && names.matches(glob));
        matching.fold(false, |_, &(index, _)| {
            self.matched.insert(index);
            true
        })
    }

    fn wants_values(&self, symbol: &[u8], is_import: bool) -> bool {
        let names = Names::of(symbol);
        self.value_globs.iter().any(|glob| !(is_import && glob.has_module()) && names.matches(glob))
    }

    fn report(&mut self, held: Held<'_>, symbol: &[u8], outcome: Result<(), String>) {
        let Err(reason) = outcome else { return self.hooked += 1 };
        let function =
            message::Function { name: demangled_name(symbol), module: self.loaded.file_name().into(), address: 0 };
        record::message(held, Message::Unhooked(Unhooked { function, reason }));
    }

    fn hook_functions(&mut self, held: Held<'_>, threads: Threads) {
        // A function is left out if any of its names is.
        let mut excluded = BTreeSet::new();
        let mut with_values = BTreeSet::new();
        let mut found = defined(self.loaded, |symbol| {
            excluded.extend(self.excludes(symbol.name).then_some(symbol.function.address));
            with_values.extend(self.wants_values(symbol.name, false).then_some(symbol.function.address));
            self.includes(symbol.name, false)
        });
        found.retain(|found| !excluded.contains(&found.function.address));
        let (indirect, direct): (Vec<_>, Vec<_>) = found.iter().partition(|found| found.is_indirect);
        for found in indirect {
            let reason = "the loader picks its code; a glob with no module traces the program's calls to it";
            self.report(held, &found.name, Err(reason.into()));
        }
        let wanted = Vec::from_iter(direct.iter().map(|found| (&found.name[..], found.function)));
        let by_address = wanted.iter().map(|&(name, function)| (function.address, name));
        let to_plan = by_address.filter(|(address, _)| with_values.contains(address)).collect();
        let plans = values::plan_functions(held, self.loaded, &to_plan);
        let outcomes = install::functions(held, self.loaded, &wanted, &plans, threads);
        for (outcome, (name, _)) in outcomes.into_iter().zip(wanted) {
            self.report(held, name, outcome.map(|traced| traced.choose(EVERYWHERE)));
        }
    }

    /// Patches the functions whose address the program takes, to count the calls that come from it.
    fn hook_taken<'n>(
        held: Held<'_>,
        taken: &[(&'n [u8], usize)],
        plans: &BTreeMap<&[u8], &'static Plan>,
        threads: Threads,
    ) -> BTreeMap<&'n [u8], Outcome> {
        let plans = Plans::from_iter(taken.iter().filter_map(|&(name, address)| Some((address, *plans.get(name)?))));
        let mut outcomes = BTreeMap::new();
        for owner in hookable_modules(held) {
            let own = taken.iter().filter(|(_, address)| owner.module.range().contains(address));
            let wanted = Vec::from_iter(own.map(|&(name, address)| (name, Function { address, size: 0 })));
            outcomes.extend(
                wanted.iter().map(|&(name, _)| name).zip(install::functions(held, &owner, &wanted, &plans, threads)),
            );
        }
        outcomes
    }

    fn hook_imports(&mut self, held: Held<'_>, threads: Threads) {
        let loaded = self.loaded;
        let mut imports = install::slots(&loaded.module, |name| self.includes(name, true) && !self.excludes(name));
        // A function that is traced in its library must not count twice.
        imports.retain(|name, _| {
            let traced = |(_, function): &(LoadedModule, Function)| TRACED.borrow(held).get(&function.address).copied();
            !install::exported(held, name).iter().filter_map(traced).any(|traced| traced.is_chosen.load(Relaxed))
        });
        let taken = Vec::from_iter(imports.iter().filter_map(|(&name, slots)| Some((name, slots.taken?))));
        let to_plan = Vec::from_iter(imports.keys().copied().filter(|name| self.wants_values(name, true)));
        let plans = values::plan_imports(held, &to_plan);
        let mut patched = Self::hook_taken(held, &taken, &plans, threads);
        for (name, slots) in imports {
            let outcome = match patched.remove(name) {
                Some(Ok(traced)) => {
                    traced.choose(loaded.module.range());
                    Ok(())
                }
                failed => {
                    let by_slot = install::import(held, loaded, name, &slots, plans.get(name).copied())
                        .map(|traced| traced.choose(EVERYWHERE));
                    let cause = failed.and_then(Result::err).unwrap_or_else(|| "it is in no module".into());
                    let missed = format!("calls through its address are missed: it cannot be patched, because {cause}");
                    if slots.taken.is_some() { Err(missed) } else { by_slot }
                }
            };
            self.report(held, name, outcome);
        }
    }
}

/// Hooks what the globs choose in these modules.
pub fn patch(held: Held<'_>, modules: &[LoadedModule], threads: Threads) {
    let Some(settings) = settings().filter(|settings| settings.function_globs().next().is_some()) else { return };
    install::guard(held, threads);
    // The program goes last, since its imports lead to the others.
    let (program, libraries): (Vec<_>, Vec<_>) = modules.iter().partition(|loaded| loaded.module.is_program());
    for loaded in libraries.into_iter().chain(program).filter(|loaded| !loaded.is_agent) {
        let mut selection = Selection::new(settings, loaded);
        if !selection.globs.is_empty() {
            selection.hook_functions(held, threads);
            if loaded.module.is_program() {
                selection.hook_imports(held, threads);
            }
            let functions = selection.hooked;
            let globs = selection.matched.into_iter().collect();
            record::message(held, Message::Hooked(Hooked { module: loaded.file_name().into(), functions, globs }));
        }
    }
}
