//! Lets UCX patch a function that the agent has patched already.
//!
//! UCX refuses a function that starts with a jump, or else overwrites the jump. So it is given other code to patch,
//! which every call of the function passes after the agent's hooks.

use hook::symbols::Exports;
use hook::{Call, Hook, JumpTargets, Threads};

use crate::modules::Known;
use crate::state::{self, State};

const PATCHER: &str = "ucm_bistro_patch";

unsafe extern "C-unwind" fn offer_pad(call: &Call) -> usize {
    let mut arguments = call.arguments;
    arguments[0] = state::with(|state| state.patcher.patchable_stub(arguments[0])).flatten().unwrap_or(arguments[0]);
    // SAFETY: the program made this call, and a patch on the pad does what one on the function would.
    unsafe { call.forward_with(arguments) }
}

/// Hooks UCX's patcher, if this module has it.
pub fn patch(state: &mut State, known: &Known, threads: Threads) {
    let Some(function) = Exports::of(&known.module).function(PATCHER) else { return };
    let (hook, landings) = (Hook::new(offer_pad, 0), JumpTargets::scan(&known.module, [function]));
    // If this fails, UCX says that it cannot patch, and hooks imports instead.
    // SAFETY: the function is the module's, was surveyed, and takes five pointers.
    let _ = unsafe { state.patcher.attach(&known.module, function, &landings, hook, threads) };
}
