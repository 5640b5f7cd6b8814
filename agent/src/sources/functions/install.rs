//! Hooks functions and imports for tracing, or says why one must be left alone.

use std::collections::{BTreeMap, BTreeSet};

use hook::symbols::{Exports, Function};
use hook::{Handler, Hook, Import, Module, Preserve, Refusal, Threads, Thunk};
use trace::record::Owner;

use super::traced::{TRACED, Traced};
use super::values::{Plan, Plans};
use super::{fast_path, handlers};
use crate::loader::{self, hookable_modules, patcher};
use crate::record::modules::{LoadedModule, modules};
use crate::sys::lock::{Guarded, Held};

/// The owner and type of the note that Go's linker writes.
const GO_NOTE: (&[u8], u32) = (b"Go\0\0", 4);

/// The functions that are known by name to be best left alone, and why.
const LEFT_OUT: &[(&str, &str)] = &[
    ("setjmp _setjmp sigsetjmp __sigsetjmp getcontext savectx vfork __vfork", "it returns twice"),
    (
        "mcount _mcount __fentry__ __cyg_profile_func_enter __cyg_profile_func_exit",
        "it is the compiler's own way to trace calls",
    ),
    (
        "_start _init _fini frame_dummy register_tm_clones deregister_tm_clones __do_global_dtors_aux",
        "it is start-up code that the linker adds",
    ),
];
/// The agent's hooks call these. At the program's imports they can still be traced.
const OWN_CALLS: &str = "__errno_location getauxval __getauxval";

/// These act on the module that their return address is in.
const LOOK_AT_CALLER: &str = "dlopen dlmopen dlsym dlvsym dl_iterate_phdr";

/// What runs ahead of some functions as soon as there can be thunks.
const GUARDS: &[(&str, Handler)] =
    &[(LOOK_AT_CALLER, handlers::restore_caller), ("longjmp __longjmp_chk", handlers::long_jump)];

/// The functions that have such a hook.
pub static GUARDED: Guarded<BTreeSet<usize>> = Guarded::new(BTreeSet::new());

/// A traced function, or why it could not be hooked.
pub type Outcome = Result<&'static Traced, String>;

fn is_among(name: &[u8], names: &str) -> bool {
    names.split(' ').any(|other| other.as_bytes() == name)
}

/// A hook that runs ahead of a function of any signature.
fn ahead(handler: Handler) -> Hook {
    Hook { preserve: Preserve::Frame, ..Hook::new(handler, 0) }
}

fn left_out(name: &[u8]) -> Result<(), String> {
    LEFT_OUT.iter().find(|(names, _)| is_among(name, names)).map_or(Ok(()), |&(_, reason)| Err(reason.into()))
}

/// Why a function's return address must stay its own. `swapcontext` is exempt: it only saves the address, and
/// tracing it is what reveals a switch of coroutines.
fn frame_obstacle(module: &Module, name: &[u8], function: Function) -> Option<Refusal> {
    module.frame_obstacle(function).filter(|_| name != b"swapcontext")
}

/// Hooks the functions that thunks could mislead, in every module that is not done yet.
pub fn guard(held: Held<'_>, threads: Threads) {
    Thunk::on_unwind(handlers::on_exception);
    for LoadedModule { module, .. } in hookable_modules(held) {
        let rows = GUARDS.iter().flat_map(|&(names, handler)| names.split(' ').map(move |name| (name, handler)));
        let defined = rows.filter_map(|(name, handler)| Some((name, handler, Exports::of(&module).function(name)?)));
        let new = Vec::from_iter(defined.filter(|(.., function)| GUARDED.borrow_mut(held).insert(function.address)));
        let jump_targets = loader::jump_targets(held, &module, new.iter().map(|&(.., function)| function));
        for (name, handler, function) in new {
            // SAFETY: the function is the module's and was scanned, and the handler suits any signature.
            let patched = unsafe { patcher(held).attach(&module, function, &jump_targets, ahead(handler), threads) };
            if patched.is_err() {
                for loaded in hookable_modules(held) {
                    for import in loaded.module.imports().filter(|import| import.name == name.as_bytes()) {
                        // SAFETY: the module is relocated.
                        let _ = unsafe { patcher(held).hook_import(&import, ahead(handler)) };
                    }
                }
            }
        }
    }
}

/// Patches functions of one module, and returns what came of each. Those that have `plans` get their values recorded.
pub fn functions(
    held: Held<'_>,
    loaded: &LoadedModule,
    wanted: &[(&[u8], Function)],
    plans: &Plans,
    threads: Threads,
) -> Vec<Outcome> {
    let module = &loaded.module;
    let jump_targets = loader::jump_targets(held, module, wanted.iter().map(|&(_, function)| function));
    // With `-finstrument-functions`, and on aarch64 with `-pg`, every function looks at its caller, only to tell the profiler.
    let is_instrumented = || {
        let mut found = module.imports().any(|import| is_among(import.name, "__cyg_profile_func_enter _mcount"));
        hook::symbols::each_in_file(module, |symbol| found |= symbol.name == b"__cyg_profile_func_enter");
        found && loaded.owner != Owner::Libc
    };
    let is_instrumented = std::cell::LazyCell::new(is_instrumented);
    let patch = |&(name, function): &(&[u8], Function)| {
        if let Some(&traced) = TRACED.borrow(held).get(&function.address) {
            return Ok(traced);
        }
        left_out(name)?;
        match () {
            () if loaded.owner == Owner::Loader || loaded.is_agent => Err("it is part of the loader or the agent")?,
            () if module.note(GO_NOTE).is_some() => Err("Go moves its stacks by their return addresses")?,
            () if loaded.is_generated(function.address) => {
                Err("it has no unwind entry, so it may be a runtime's generated code")?
            }
            () if loaded.owner == Owner::Libc && is_among(name, OWN_CALLS) => Err("the agent calls it")?,
            () => {}
        }
        // SAFETY: the function is the module's and was scanned, and these handlers suit any signature.
        let attach = |hook: Hook| unsafe { patcher(held).attach(module, function, &jump_targets, hook, threads) };
        match frame_obstacle(module, name, function) {
            Some(Refusal::LooksAtCaller) if *is_instrumented => {}
            Some(obstacle) => {
                if obstacle == Refusal::LooksAtCaller && GUARDED.borrow_mut(held).insert(function.address) {
                    let _ = attach(ahead(handlers::restore_caller));
                }
                return Err(obstacle.to_string());
            }
            None => {}
        }
        let plan = plans.get(&function.address).copied();
        let traced = Traced::leak(function.address, name, &loaded.file_name(), plan, fast_path::exit_hook);
        let _ = traced.patch.set(attach(fast_path::entry_hook(traced)).map_err(|refusal| refusal.to_string())?);
        TRACED.borrow_mut(held).insert(function.address, traced);
        Ok(traced)
    };
    wanted.iter().map(patch).collect()
}

/// A module's slots for one function.
#[derive(Default)]
pub struct Slots<'a> {
    /// Those that are only called through.
    called: Vec<Import<'a>>,
    /// The address in one that the module may also compare or pass on, and which therefore must not change.
    pub taken: Option<usize>,
}

/// The functions that a module imports and `wanted` picks, by name.
pub fn slots<'a>(module: &'a Module, mut wanted: impl FnMut(&[u8]) -> bool) -> BTreeMap<&'a [u8], Slots<'a>> {
    let imports = Vec::from_iter(module.imports().filter(|import| import.is_function && wanted(import.name)));
    let doubtful = BTreeSet::from_iter(imports.iter().filter(|import| !import.call_only).map(Import::slot));
    let only_called = module.only_called(&doubtful);
    let mut by_name = BTreeMap::<_, Slots<'_>>::new();
    for import in imports.into_iter().filter(|import| import.target() != 0) {
        let slots = by_name.entry(import.name).or_default();
        if import.call_only || only_called.contains(&import.slot()) {
            slots.called.push(import);
        // A program that is not relocatable takes the address of its own stub, which goes through a slot.
        } else if !module.range().contains(&import.target()) {
            slots.taken = Some(import.target());
        }
    }
    by_name
}

/// The functions that any module exports under a name.
pub fn exported(held: Held<'_>, name: &[u8]) -> Vec<(LoadedModule, Function)> {
    modules(held)
        .iter()
        .filter_map(|loaded| Some((loaded.clone(), Exports::of(&loaded.module).function(name)?)))
        .collect()
}

/// Hooks the slots through which a module only calls a function.
pub fn import(
    held: Held<'_>,
    loaded: &LoadedModule,
    name: &[u8],
    slots: &Slots<'_>,
    plan: Option<&'static Plan>,
) -> Outcome {
    let key = name.as_ptr() as usize;
    if let Some(&traced) = TRACED.borrow(held).get(&key) {
        return Ok(traced);
    }
    left_out(name)?;
    let obstacle =
        exported(held, name).iter().find_map(|(owner, function)| frame_obstacle(&owner.module, name, *function));
    if let Some(obstacle) = obstacle.or(is_among(name, LOOK_AT_CALLER).then_some(Refusal::LooksAtCaller)) {
        return Err(obstacle.to_string());
    }
    let traced = Traced::leak(
        slots.called.first().ok_or("its address is taken")?.slot(),
        name,
        &loaded.file_name(),
        plan,
        fast_path::exit_hook,
    );
    for slot in &slots.called {
        // SAFETY: the module is relocated, and the handler suits any signature.
        unsafe { patcher(held).hook_import(slot, fast_path::entry_hook(traced)) }
            .map_err(|refusal| refusal.to_string())?;
    }
    TRACED.borrow_mut(held).insert(key, traced);
    Ok(traced)
}
