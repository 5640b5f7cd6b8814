//! Lets a scan name Python's holders: describes the interpreter, and has them found before it clears its modules.

use hook::symbols::Exports;
use hook::{Call, Hook, Threads};
use trace::scan::{Clue, Interpreter};

use super::build::Build;
use crate::loader::{self, Source};
use crate::record::modules::LoadedModule;
use crate::record::python::Layout;
use crate::record::scan;
use crate::sys::foreign;
use crate::sys::lock::Held;

pub struct PythonHolders;

impl Source for PythonHolders {
    fn name(&self) -> &'static str {
        "python holders"
    }

    fn is_wanted(&self) -> bool {
        scan::is_wanted()
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
        let module = &loaded.module;
        let Some(interpreter) = self.is_wanted().then(|| describe(&Build::of(module)?)).flatten() else { return };
        scan::hint(held, Clue::Interpreter(interpreter));
        // The shutdown collects garbage first. Where that call has been inlined, its next allocation is noticed instead.
        if let Some(function) = Exports::of(module).function("PyGC_Collect") {
            // SAFETY: the function is the module's, and takes no argument.
            let _ = unsafe { loader::attach(held, module, function, Hook::new(on_collect, 0), threads) };
        }
    }
}

fn describe(build: &Build<'_>) -> Option<Interpreter> {
    let minor = build.known_minor()?;
    let layout = Layout::of(minor, build.is_free_threaded())?;
    Some(Interpreter {
        minor: minor.into(),
        is_free_threaded: build.is_free_threaded(),
        type_type: build.address("PyType_Type")? as u64,
        object_bytes: layout.object_bytes as u64,
        ascii_bytes: layout.ascii_bytes as u64,
        compact_bytes: layout.compact_bytes as u64,
        kind_bit: layout.kind_bit,
    })
}

unsafe extern "C-unwind" fn on_collect(call: &Call) -> usize {
    if foreign::is_native() {
        scan::ask_if_python_ends();
    }
    // SAFETY: the interpreter made this call.
    unsafe { call.forward() }
}
