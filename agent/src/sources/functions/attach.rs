//! Hooks the functions that a subscriber asks for, to hear of their calls or to replace one.

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use hook::symbols::Function;
use protocol::settings::Glob;
use rustix::io::Errno;

use super::names::{Names, demangled_name};
use super::traced::{TRACED, Traced};
use super::values::Plans;
use super::{install, select};
use crate::loader::{self, hookable_modules};
use crate::record::modules::{LoadedModule, modules};
use crate::subscribe::abi;
use crate::sys::fast_path;
use crate::sys::lock::{self, Held};

/// How the agent's own functions and those that it calls begin, where it is linked into the program.
const OWN_CRATES: [&str; 6] = ["inject_", "core::", "std::", "alloc::", "rustix::", "__rust"];

/// Which functions a subscriber means.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    Named(&'a [u8]),
    At(usize),
}

/// Why a request is refused.
pub struct Failure {
    pub error: Errno,
    /// What to tell people.
    pub reason: String,
}

fn refused(name: &[u8], reason: &str) -> Failure {
    Failure { error: Errno::PERM, reason: format!("cannot hook {}: {reason}", demangled_name(name)) }
}

fn is_agents_own(loaded: &LoadedModule, symbol: &[u8]) -> bool {
    let is_own = |name: String| {
        OWN_CRATES
            .iter()
            .any(|own| name.trim_start_matches(['<', '&']).starts_with(own) || name.contains(&format!(" as {own}")))
    };
    loaded.is_agent || loader::holds_agent(&loaded.module) && is_own(demangled_name(symbol))
}

/// The functions that are wanted, each with its module.
fn find(held: Held<'_>, wanted: Wanted<'_>) -> Result<Vec<(LoadedModule, select::Found)>, Failure> {
    let modules = modules(held);
    let mut all = Vec::new();
    match wanted {
        Wanted::Named(text) => {
            let text = String::from_utf8_lossy(text);
            let glob = Glob::parse(&text)
                .ok_or_else(|| Failure { error: Errno::INVAL, reason: format!("{text:?} is not a glob") })?;
            let applies =
                |loaded: &&LoadedModule| !glob.has_module() || glob.matches_module(&loaded.path().to_string());
            for loaded in modules.iter().filter(applies) {
                // Without a module, it means what a call by that name could reach.
                let is_visible = |is_local: bool| !is_local || glob.has_module() || loaded.module.is_program();
                let found = select::defined(loaded, |symbol| {
                    is_visible(symbol.is_local)
                        && Names::of(symbol.name).matches(&glob)
                        && !is_agents_own(loaded, symbol.name)
                });
                all.extend(found.into_iter().map(|found| (loaded.clone(), found)));
            }
            if all.is_empty() {
                return Err(Failure { error: Errno::NOENT, reason: format!("no function matches {text:?}") });
            }
        }
        Wanted::At(address) => {
            let loaded = modules
                .at(address)
                .ok_or_else(|| Failure { error: Errno::NOENT, reason: format!("{address:#x} is in no module") })?;
            let name = format!("{}+{:#x}", loaded.file_name(), address - loaded.module.bias());
            // A patch anywhere else could split an instruction, and would take other data for a return address.
            if !loaded.module.is_function_start(address) {
                let reason = format!("cannot hook {name}: no symbol or unwind entry says that a function starts there");
                return Err(Failure { error: Errno::NOENT, reason });
            }
            let nameless =
                select::Found { name: name.into(), function: Function { address, size: 0 }, is_indirect: false };
            let found =
                select::defined(loaded, |symbol| symbol.function.address == address && !symbol.is_indirect).pop();
            all.push((loaded.clone(), found.unwrap_or(nameless)));
        }
    }
    Ok(all)
}

/// Hooks every module's calls of a function that cannot be patched.
fn hook_imports(held: Held<'_>, name: &[u8]) -> Vec<&'static Traced> {
    let mut all = Vec::new();
    for loaded in hookable_modules(held).iter().filter(|loaded| !loaded.is_agent) {
        for (name, slots) in install::slots(&loaded.module, |imported| imported == name) {
            all.extend(install::import(held, loaded, name, &slots, None));
        }
    }
    all
}

fn hook(held: Held<'_>, wanted: Wanted<'_>, by_import: bool) -> Result<Vec<&'static Traced>, Failure> {
    let found = find(held, wanted)?;
    let threads = loader::threads();
    let mut all = Vec::new();
    install::guard(held, threads);
    for group in found.chunk_by(|(one, _), (other, _)| one.module.bias() == other.module.bias()) {
        let (loaded, _) = &group[0];
        let (indirect, direct): (Vec<_>, Vec<_>) =
            group.iter().map(|(_, found)| found).partition(|found| found.is_indirect);
        let list = Vec::from_iter(direct.iter().map(|found| (&found.name[..], found.function)));
        let outcomes = install::functions(held, loaded, &list, &Plans::new(), threads).into_iter();
        let outcomes = outcomes.chain(indirect.iter().map(|_| Err("the loader picks its code".into())));
        for (outcome, found) in outcomes.zip(direct.iter().chain(&indirect)) {
            let imports = if by_import && outcome.is_err() { hook_imports(held, &found.name) } else { Vec::new() };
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
pub fn attach(held: Held<'_>, wanted: Wanted<'_>, slot: usize) -> Result<(), Failure> {
    hook(held, wanted, true)?.iter().for_each(|traced| _ = traced.attached_slots.fetch_or(1 << slot, Relaxed));
    fast_path::invalidate();
    Ok(())
}

/// Undoes [`attach`].
pub fn detach(slot: usize) {
    lock::with(|held| {
        TRACED.borrow(held).values().for_each(|traced| _ = traced.attached_slots.fetch_and(!(1 << slot), Relaxed))
    });
}

/// Sends one function's calls to `replacement`, once `original` holds an address that calls the function itself. Returns a context,
/// and the function that undoes it all when given that.
///
/// # Safety
///
/// The replacement must do all that the function's callers rely on.
pub unsafe fn replace(
    held: Held<'_>,
    wanted: Wanted<'_>,
    replacement: usize,
    original: &AtomicUsize,
) -> Result<(*mut c_void, abi::Release), Failure> {
    unsafe extern "C" fn restore(context: *mut c_void) {
        // SAFETY: it is the context that is returned below, and `original` is where the patch led before.
        lock::hold(|| unsafe {
            let traced = Traced::from_context(context as usize);
            if let Some(patch) = traced.patch.get() {
                patch.set_next(traced.original.swap(0, Relaxed));
            }
        });
    }
    let [traced] = hook(held, wanted, false)?[..] else {
        return Err(Failure { error: Errno::INVAL, reason: "more than one function matches".into() });
    };
    let patch = traced.patch.get().filter(|_| traced.original.load(Relaxed) == 0);
    let patch = patch.ok_or_else(|| refused(&traced.symbol, "it is replaced already"))?;
    traced.original.store(patch.next(), Relaxed);
    original.store(patch.next(), Release);
    // SAFETY: the replacement does all that the function's callers rely on.
    unsafe { patch.set_next(replacement) };
    Ok((std::ptr::from_ref(traced).cast_mut().cast(), restore))
}
