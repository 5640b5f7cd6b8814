//! Patches functions of a module, after the search for jumps into them that a patch needs.

use hook::symbols::Function;
use hook::{Hook, Module, Refusal, Threads};

use super::jump_cache::jump_targets;
use super::modules::patcher;
use crate::sys::lock::Held;

/// Sends every call of a function to a hook.
///
/// # Safety
///
/// The function must be the module's, the handler must suit its signature, and `threads` must be true.
pub unsafe fn attach(
    held: Held<'_>,
    module: &Module,
    function: Function,
    hook: Hook,
    threads: Threads,
) -> Result<(), Refusal> {
    let targets = jump_targets(held, module, [function]);
    // SAFETY: the function was searched for, and the caller vouches for the rest.
    unsafe { patcher(held).attach(module, function, &targets, hook, threads) }.map(drop)
}

/// The same for several, with one search. Those that cannot be patched are left alone.
///
/// # Safety
///
/// As for [`attach`], with each.
pub unsafe fn attach_where_possible(held: Held<'_>, module: &Module, hooks: &[(Function, Hook)], threads: Threads) {
    let targets = jump_targets(held, module, hooks.iter().map(|&(function, _)| function));
    for &(function, hook) in hooks {
        // SAFETY: the function was searched for, and the caller vouches for the rest.
        let _ = unsafe { patcher(held).attach(module, function, &targets, hook, threads) };
    }
}
