//! Notices that the process has begun to exit.
//!
//! CUDA's runtime releases its contexts in an exit handler. That frees what the program has leaked, so it must not
//! count. Handlers run latest first, so one of the agent's own could not be sure to run before the runtime's.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hook::symbols::Exports;
use hook::{Call, Hook};
use trace::record::Owner;

use crate::loader;
use crate::record;
use crate::record::modules::modules;
use crate::sys::fork;
use crate::sys::lock::Held;

static IS_WATCHED: AtomicBool = AtomicBool::new(false);
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

pub fn has_begun() -> bool {
    HAS_BEGUN.load(Relaxed)
}

/// Patches libc's `exit`, once. Only a process that has loaded a driver pays for that.
pub fn watch(held: Held<'_>) {
    if !record::is_on() || IS_WATCHED.swap(true, Relaxed) {
        return;
    }
    let found = modules(held).iter().filter(|loaded| loaded.owner == Owner::Libc).find_map(|loaded| {
        let function = Exports::of(&loaded.module).function("exit")?;
        Some((loaded.module, function))
    });
    let Some((libc, function)) = found else { return };
    let hook = Hook::new(on_exit, 0);
    // SAFETY: the function is the module's, and takes an integer.
    if let Err(refusal) = unsafe { loader::attach(held, &libc, function, hook, loader::threads()) } {
        let reason = format!("cannot patch exit, because {refusal}; GPU memory that is leaked may count as freed");
        record::mark_incomplete(held, reason);
    }
}

unsafe extern "C-unwind" fn on_exit(call: &Call) -> usize {
    // The child of a `vfork` would set its parent's flag.
    if !fork::shares_memory() {
        HAS_BEGUN.store(true, Relaxed);
    }
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}
