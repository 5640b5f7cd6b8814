//! Lets UCX patch a function that the agent has patched already.
//!
//! UCX refuses a function that starts with a jump, or else overwrites the jump. So it is given a stub to patch instead,
//! which every call of the function passes after the agent's hooks.

use hook::symbols::Exports;
use hook::{Call, Hook, Threads};

use crate::loader::{self, Source, patcher};
use crate::record::modules::LoadedModule;
use crate::sys::lock::{self, Held};

pub struct Ucx;

impl Source for Ucx {
    fn name(&self) -> &'static str {
        "ucx"
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
        let Some(function) = Exports::of(&loaded.module).function("ucm_bistro_patch") else { return };
        // If this fails, UCX says that it cannot patch, and hooks imports instead.
        // SAFETY: the function is the module's, and takes five pointers.
        let _ = unsafe { loader::attach(held, &loaded.module, function, Hook::new(on_patch, 0), threads) };
    }
}

unsafe extern "C-unwind" fn on_patch(call: &Call) -> usize {
    let mut arguments = call.arguments;
    arguments[0] = lock::with(|held| patcher(held).patchable_stub(arguments[0])).flatten().unwrap_or(arguments[0]);
    // SAFETY: the program made this call, and a patch on the stub does what one on the function would.
    unsafe { call.forward_with(arguments) }
}
