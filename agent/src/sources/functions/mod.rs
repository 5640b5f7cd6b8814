//! Function events.
//!
//! `select` decides what to trace, by its `names`, and `install` leads each such function, a `traced` one, to the
//! `handlers`. They keep each thread's open calls on its `shadow_stack`, and `emit` events to the trace and subscribers.
//! Most calls take the `fast_path` instead. A record may have the call's `values`, and its time `off_cpu`. `ticks`
//! lets a hook compare durations, and `cost` measures what a hook takes.
//!
//! The program can mark `regions` of its own, and use the `switches` that turn recording on and off. A subscriber can
//! `attach` to any function.

mod attach;
mod cost;
mod emit;
mod fast_path;
mod handlers;
mod install;
mod local;
mod names;
mod off_cpu;
mod regions;
mod select;
mod shadow_stack;
mod switches;
mod ticks;
mod traced;
mod values;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use hook::Threads;

pub use self::attach::{Failure, Wanted, attach, detach, replace};
pub use self::cost::measure_cost;
pub use self::names::demangled_name;
pub use self::regions::mark;
pub use self::switches::{on_switch, toggle};
pub use self::traced::name_of;
use crate::loader::Source;
use crate::record::modules::LoadedModule;
use crate::sys::lock::Held;

pub struct Functions;

impl Source for Functions {
    fn name(&self) -> &'static str {
        "functions"
    }

    fn patch(&self, _: Held<'_>, loaded: &LoadedModule, _: Threads) {
        regions::connect(&loaded.module);
    }

    fn patch_last(&self, held: Held<'_>, modules: &[LoadedModule], threads: Threads) {
        select::patch(held, modules, threads);
    }

    /// A call may still come through a pointer to an import's stub.
    fn reset(&self, held: Held<'_>) {
        traced::TRACED.borrow(held).values().for_each(|traced| traced.is_chosen.store(false, Relaxed));
    }

    fn after_fork(&self, held: Held<'_>) {
        cost::tell(held);
    }

    fn unload(&self, held: Held<'_>, addresses: &Range<usize>) {
        traced::TRACED.borrow_mut(held).extract_if(addresses.clone(), |_, _| true).for_each(drop);
        install::GUARDED.borrow_mut(held).extract_if(addresses.clone(), |_| true).for_each(drop);
    }
}
