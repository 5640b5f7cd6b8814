//! Applies the `FUNCTION` and `NOT_FUNCTION` globs to a module, and tells the trace what came of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use hook::Threads;
use hook::symbols::{self, Exports, Function, Symbol};
use protocol::settings::{Glob, Settings};
use trace::message::{self, Hooked, Message, Unhooked};

use super::install::{self, Outcome};
use super::names::{self, Names};
use crate::modules::Known;
use crate::start::settings;
use crate::state::State;

const EVERYWHERE: std::ops::Range<usize> = 0..usize::MAX;

/// A function of a module, under the best of its names.
pub struct Found {
    pub name: Vec<u8>,
    pub function: Function,
    pub is_indirect: bool,
}

/// The functions that a module defines and `wanted` picks. The parts that a compiler has split off as `.cold`
/// are none.
pub fn defined(known: &Known, mut wanted: impl FnMut(&Symbol<'_>) -> bool) -> Vec<Found> {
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
    Exports::of(&known.module).functions().for_each(&mut consider);
    symbols::each_in_file(&known.module, consider);
    best.into_values().map(|(_, found)| found).collect()
}

/// Whether a glob is about a module's functions. One that names no module is about the program's.
fn applies(glob: &Glob, known: &Known) -> bool {
    if glob.has_module() { glob.matches_module(&known.name().to_string()) } else { known.module.is_program() }
}

struct Selection<'a> {
    known: &'a Known,
    /// With their places in the setting.
    globs: Vec<(u32, &'a Glob)>,
    exclusions: Vec<&'a Glob>,
    matched: BTreeSet<u32>,
    hooked: u32,
}

impl<'a> Selection<'a> {
    fn new(settings: &'a Settings, known: &'a Known) -> Self {
        let globs = (0..).zip(&settings.functions).filter(|(_, glob)| applies(glob, known)).collect();
        let exclusions =
            settings.not_functions.iter().filter(|glob| !glob.has_module() || applies(glob, known)).collect();
        Self { known, globs, exclusions, matched: BTreeSet::new(), hooked: 0 }
    }

    fn excludes(&self, symbol: &[u8]) -> bool {
        let names = Names::of(symbol);
        self.exclusions.iter().any(|glob| names.matches(glob))
    }

    fn includes(&mut self, symbol: &[u8], is_import: bool) -> bool {
        let names = Names::of(symbol);
        let matching = self.globs.iter().filter(|(_, glob)| !(is_import && glob.has_module()) && names.matches(glob));
        matching.fold(false, |_, &(place, _)| {
            self.matched.insert(place);
            true
        })
    }

    fn report(&mut self, state: &mut State, symbol: &[u8], outcome: Result<(), String>) {
        let Err(reason) = outcome else { return self.hooked += 1 };
        let function = message::Function { name: names::shown(symbol, false), module: self.known.file_name().into() };
        state.recorder.message(Message::Unhooked(Unhooked { function, reason }));
    }

    fn hook_functions(&mut self, state: &mut State, threads: Threads) {
        // A function is left out if any of its names is.
        let mut excluded = BTreeSet::new();
        let mut found = defined(self.known, |symbol| {
            excluded.extend(self.excludes(symbol.name).then_some(symbol.function.address));
            self.includes(symbol.name, false)
        });
        found.retain(|found| !excluded.contains(&found.function.address));
        let (indirect, direct): (Vec<_>, Vec<_>) = found.iter().partition(|found| found.is_indirect);
        for found in indirect {
            let reason = "the loader picks its code; a glob with no module traces the program's calls to it";
            self.report(state, &found.name, Err(reason.into()));
        }
        let wanted = Vec::from_iter(direct.iter().map(|found| (&found.name[..], found.function)));
        for (outcome, (name, _)) in install::functions(state, self.known, &wanted, threads).into_iter().zip(wanted) {
            self.report(state, name, outcome.map(|traced| traced.choose(EVERYWHERE)));
        }
    }

    /// Patches the functions whose address the program takes, to count the calls that come from it.
    fn hook_taken<'n>(state: &mut State, taken: &[(&'n [u8], usize)], threads: Threads) -> BTreeMap<&'n [u8], Outcome> {
        let mut outcomes = BTreeMap::new();
        for owner in state.modules.all() {
            let own = taken.iter().filter(|(_, address)| owner.module.range().contains(address));
            let wanted = Vec::from_iter(own.map(|&(name, address)| (name, Function { address, size: 0 })));
            outcomes
                .extend(wanted.iter().map(|&(name, _)| name).zip(install::functions(state, &owner, &wanted, threads)));
        }
        outcomes
    }

    fn hook_imports(&mut self, state: &mut State, threads: Threads) {
        let known = self.known;
        let mut imports = install::slots(&known.module, |name| self.includes(name, true) && !self.excludes(name));
        // A function that is traced in its library must not count twice.
        imports.retain(|name, _| {
            let traced = |(_, function): &(Known, Function)| state.functions.traced.get(&function.address);
            !install::exported(state, name).iter().filter_map(traced).any(|traced| traced.chosen.load(Relaxed))
        });
        let taken = Vec::from_iter(imports.iter().filter_map(|(&name, slots)| Some((name, slots.taken?))));
        let mut patched = Self::hook_taken(state, &taken, threads);
        for (name, slots) in imports {
            let outcome = match patched.remove(name) {
                Some(Ok(traced)) => {
                    traced.choose(known.module.range());
                    Ok(())
                }
                failed => {
                    let by_slot = install::import(state, known, name, &slots).map(|traced| traced.choose(EVERYWHERE));
                    let cause = failed.and_then(Result::err).unwrap_or_else(|| "it is in no module".into());
                    let missed = format!("calls through its address are missed: it cannot be patched, because {cause}");
                    if slots.taken.is_some() { Err(missed) } else { by_slot }
                }
            };
            self.report(state, name, outcome);
        }
    }
}

/// Hooks what the globs choose in these modules.
pub fn patch(state: &mut State, modules: &[Known], threads: Threads) {
    let Some(settings) = settings().filter(|settings| !settings.functions.is_empty()) else { return };
    install::guard(state, threads);
    // The program goes last, since its imports lead to the others.
    let (program, libraries): (Vec<_>, Vec<_>) = modules.iter().partition(|known| known.module.is_program());
    for known in libraries.into_iter().chain(program).filter(|known| !known.is_agent) {
        let mut selection = Selection::new(settings, known);
        if !selection.globs.is_empty() {
            selection.hook_functions(state, threads);
            if known.module.is_program() {
                selection.hook_imports(state, threads);
            }
            let (functions, globs) = (selection.hooked, selection.matched.into_iter().collect());
            state.recorder.message(Message::Hooked(Hooked { module: known.file_name().into(), functions, globs }));
        }
    }
}
