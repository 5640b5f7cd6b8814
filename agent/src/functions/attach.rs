//! Hooks the functions that a subscriber asks for, to hear of their calls or to replace one.

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use hook::Threads;
use hook::symbols::Function;
use protocol::settings::Glob;
use rustix::io::Errno;

use super::names::{self, Names};
use super::{Traced, install, select};
use crate::modules::{self, Known};
use crate::state::{self, State};

/// How the agent's own functions and those that it calls begin, where it is linked into the program.
const OWN_CRATES: [&str; 6] = ["inject_", "core::", "std::", "alloc::", "rustix::", "__rust"];

/// Which functions.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    Named(&'a [u8]),
    At(usize),
}

/// An error number, and what to tell people.
pub type Failure = (Errno, String);

fn refused(name: &[u8], reason: &str) -> Failure {
    (Errno::PERM, format!("cannot hook {}: {reason}", names::shown(name, false)))
}

fn is_agents_own(known: &Known, symbol: &[u8]) -> bool {
    let is_own = |name: String| {
        OWN_CRATES
            .iter()
            .any(|own| name.trim_start_matches(['<', '&']).starts_with(own) || name.contains(&format!(" as {own}")))
    };
    known.is_agent || modules::holds_agent(&known.module) && is_own(names::shown(symbol, false))
}

/// Each function, with its module.
fn find(state: &State, wanted: Wanted<'_>) -> Result<Vec<(Known, select::Found)>, Failure> {
    let mut all = Vec::new();
    match wanted {
        Wanted::Named(text) => {
            let text = String::from_utf8_lossy(text);
            let glob = Glob::parse(&text).ok_or_else(|| (Errno::INVAL, format!("{text:?} is not a glob")))?;
            let applies = |known: &&Known| !glob.has_module() || glob.matches_module(&known.name().to_string());
            for known in state.modules.iter().filter(applies) {
                // Without a module, it means what a call by that name could reach.
                let is_visible = |is_local: bool| !is_local || glob.has_module() || known.module.is_program();
                let found = select::defined(known, |symbol| {
                    is_visible(symbol.is_local)
                        && Names::of(symbol.name).matches(&glob)
                        && !is_agents_own(known, symbol.name)
                });
                all.extend(found.into_iter().map(|found| (known.clone(), found)));
            }
            if all.is_empty() {
                return Err((Errno::NOENT, format!("no function matches {text:?}")));
            }
        }
        Wanted::At(address) => {
            let known =
                state.modules.at(address).ok_or_else(|| (Errno::NOENT, format!("{address:#x} is in no module")))?;
            let name = format!("{}+{:#x}", known.file_name(), address - known.module.bias()).into();
            let nameless = select::Found { name, function: Function { address, size: 0 }, is_indirect: false };
            let found =
                select::defined(known, |symbol| symbol.function.address == address && !symbol.is_indirect).pop();
            all.push((known.clone(), found.unwrap_or(nameless)));
        }
    }
    Ok(all)
}

/// Hooks every module's calls of a function that cannot be patched.
fn hook_imports(state: &mut State, name: &[u8]) -> Vec<&'static Traced> {
    let mut all = Vec::new();
    for known in state.modules.all().iter().filter(|known| !known.is_agent) {
        for (name, slots) in install::slots(&known.module, |imported| imported == name) {
            all.extend(install::import(state, known, name, &slots));
        }
    }
    all
}

fn hook(state: &mut State, wanted: Wanted<'_>, by_import: bool) -> Result<Vec<&'static Traced>, Failure> {
    let (found, threads, mut all): (_, Threads, _) = (find(state, wanted)?, modules::threads(), Vec::new());
    install::guard(state, threads);
    for group in found.chunk_by(|one, other| one.0.module.bias() == other.0.module.bias()) {
        let (indirect, direct): (Vec<_>, Vec<_>) =
            group.iter().map(|(_, found)| found).partition(|found| found.is_indirect);
        let list = Vec::from_iter(direct.iter().map(|found| (&found.name[..], found.function)));
        let outcomes = install::functions(state, &group[0].0, &list, threads).into_iter();
        let outcomes = outcomes.chain(indirect.iter().map(|_| Err("the loader picks its code".into())));
        for (outcome, found) in outcomes.zip(direct.iter().chain(&indirect)) {
            let imports = if by_import && outcome.is_err() { hook_imports(state, &found.name) } else { Vec::new() };
            all.extend(if imports.is_empty() {
                vec![outcome.map_err(|reason| refused(&found.name, &reason))?]
            } else {
                imports
            });
        }
    }
    Ok(all)
}

/// Has the subscription in a slot hear of the functions' calls.
pub fn attach(state: &mut State, wanted: Wanted<'_>, slot: usize) -> Result<(), Failure> {
    hook(state, wanted, true)?.iter().for_each(|traced| _ = traced.watchers.fetch_or(1 << slot, Relaxed));
    state::end_era();
    Ok(())
}

/// Undoes [`attach`].
pub fn detach(slot: usize) {
    state::with(|state| {
        state.functions.traced.values().for_each(|traced| _ = traced.watchers.fetch_and(!(1 << slot), Relaxed))
    });
}

/// Sends one function's calls to `replacement`, once `original` has a way to the function itself. Returns a context,
/// and the function that undoes it all when given that.
///
/// # Safety
///
/// The replacement must do all that the function's callers rely on.
pub unsafe fn replace(
    state: &mut State,
    wanted: Wanted<'_>,
    replacement: usize,
    original: &AtomicUsize,
) -> Result<(*mut c_void, crate::abi::Release), Failure> {
    unsafe extern "C" fn restore(context: *mut c_void) {
        // SAFETY: it is the context that is returned below, and the way is the one that the patch had.
        state::exclusive(|| unsafe {
            let traced = Traced::from_context(context as usize);
            if let Some(patch) = traced.patch.get() {
                patch.set_next(traced.original.swap(0, Relaxed));
            }
        });
    }
    let [traced] = hook(state, wanted, false)?[..] else {
        return Err((Errno::INVAL, "more than one function matches".into()));
    };
    let patch = traced.patch.get().filter(|_| traced.original.load(Relaxed) == 0);
    let patch = patch.ok_or_else(|| refused(&traced.symbol, "it is replaced already"))?;
    traced.original.store(patch.next(), Relaxed);
    original.store(patch.next(), Release);
    // SAFETY: the caller's promise.
    unsafe { patch.set_next(replacement) };
    Ok((std::ptr::from_ref(traced).cast_mut().cast(), restore))
}
