//! The one table of sources, and the start that hands it to the layers above.

use std::sync::atomic::Ordering::Release;

use rustix::io::Errno;

use super::plugins::Plugins;
use crate::compat::ucx::Ucx;
use crate::compat::vampir::Vampir;
use crate::diagnostics::Diagnostics;
use crate::loader::{self, DynamicLoader, Source};
use crate::record;
use crate::sources::functions::Functions;
use crate::sources::gpu::Gpu;
use crate::sources::heap::Heap;
use crate::sources::leaks::Leaks;
use crate::sources::mapping::Mappings;
use crate::sources::process::Process;
use crate::sources::python::{PythonFrames, PythonHolders, PythonObjects};
use crate::sources::tensors::Tensors;
use crate::subscribe::abi::Table;
use crate::sys::lock::{self, Callbacks, Held};

/// Each module is patched in this order, and calls are numbered in it. The loader comes first, because it decodes whole
/// functions to find their system calls, which a patch at a function's start would upset. `Leaks` comes before `Process`,
/// so that its hook of `_exit` is the first, and sees the program's own registers.
static SOURCES: &[&dyn Source] = &[
    &DynamicLoader,
    &Mappings,
    &Leaks,
    &Process,
    &Heap,
    &Gpu,
    &PythonFrames,
    &PythonObjects,
    &PythonHolders,
    &Tensors,
    &Functions,
    &Ucx,
    &Vampir,
    &Diagnostics,
    &Plugins,
];

/// Starts this copy of the agent, unless it is running. `prepare` may decline by returning false; otherwise `install`
/// runs next.
pub fn start(prepare: impl FnOnce(Held<'_>) -> bool, install: impl FnOnce(Held<'_>)) {
    loader::set_sources(SOURCES);
    let callbacks =
        Callbacks { after_fork: loader::after_fork, on_failure: || record::count_lost(Errno::NOTRECOVERABLE) };
    lock::start(callbacks, prepare, |held| {
        Table::own().running.store(1, Release);
        install(held);
    });
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_source_and_each_call_can_be_told_from_the_others() {
        assert_eq!(BTreeSet::from_iter(SOURCES.iter().map(|source| source.name())).len(), SOURCES.len());
        loader::set_sources(SOURCES);
        let names = loader::call_names();
        let firsts =
            SOURCES.iter().filter_map(|source| source.call_names()).map(|calls| &names[usize::from(calls.id(0).0)]);
        assert_eq!(Vec::from_iter(firsts), ["mmap", "malloc", "cuMemAlloc_v2", "PyMem_Malloc", "c10::alloc_cpu"]);
    }
}
