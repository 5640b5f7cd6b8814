//! Finds CPython in the process. Call stacks then have its frames, and `objects` leads its allocator to the `handlers`.
//!
//! `build` tells which version a module is, and `holders` serves a scan for leaks.

mod build;
mod handlers;
mod holders;
mod objects;

use std::ops::Range;

use hook::Threads;
use protocol::settings::MmapHookMode;
use trace::message::Message;

use self::build::Build;
pub use self::holders::PythonHolders;
pub use self::objects::PythonObjects;
use crate::loader::Source;
use crate::record;
use crate::record::modules::LoadedModule;
use crate::record::python::{self, Interpreter, Layout, Subinterpreters};
use crate::sys::lock::Held;
use crate::sys::settings::settings;

pub struct PythonFrames;

impl Source for PythonFrames {
    fn name(&self) -> &'static str {
        "python frames"
    }

    fn is_wanted(&self) -> bool {
        settings().is_some_and(|settings| settings.python_frames && settings.stack_depth > 0)
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, _: Threads) {
        let Some(build) = self.is_wanted().then(|| Build::of(&loaded.module)).flatten() else { return };
        let obstacle = match describe(&build, loaded) {
            None => "only those of CPython 3.9 to 3.14 can be read",
            Some(_) if python::loaded_module().is_some() => "the process has another interpreter already",
            Some(interpreter) => return python::follow(held, interpreter),
        };
        let remark = format!("call stacks have no frames of {build} in {}: {obstacle}", loaded.path());
        record::message(held, Message::Remark(remark));
    }

    fn unload(&self, _: Held<'_>, addresses: &Range<usize>) {
        if python::loaded_module().is_some_and(|module| addresses.contains(&module.start)) {
            python::unload();
        }
    }
}

/// All that is needed to read a build's frames, if it is a known one.
fn describe(build: &Build<'_>, loaded: &LoadedModule) -> Option<Interpreter> {
    let layout = Layout::of(build.known_minor()?, build.is_free_threaded())?;
    let subinterpreters = || {
        Some(Subinterpreters {
            newest: build.getter("PyInterpreterState_Head")?,
            main: build.getter("PyInterpreterState_Main")?,
            holder: build.getter("_PyThreadState_UncheckedGet")?,
        })
    };
    Some(Interpreter {
        layout,
        module: loaded.range(),
        evaluation_loop: if layout.has_a_call_for_each_frame() { build.evaluation_loop() } else { Vec::new() },
        own_state: build.getter("PyGILState_GetThisThreadState")?,
        is_finalizing: build.is_finalizing()?,
        subinterpreters: layout.thread_id.and_then(|_| subinterpreters()),
        hears_of_unmaps: settings()?.mmap_hook_mode == MmapHookMode::Patch,
    })
}
