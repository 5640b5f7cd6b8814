//! Recognises CPython in a module, and its version, by its symbols. None of its code is run.

use std::ops::Range;

use hook::Module;
use hook::symbols::{self, Exports};

use crate::record::python::Getter;
use crate::sys::program_memory::read_value;

const EVALUATION_LOOP: &str = "_PyEval_EvalFrameDefault";
/// The level in `Py_Version` from which a version's structures no longer change.
const RELEASE_CANDIDATE: u64 = 0xc;

/// A module that has CPython in it.
pub struct Build<'a> {
    module: &'a Module,
    /// False for a program that has linked the interpreter in, and has its symbols only in its file.
    is_exported: bool,
}

impl<'a> Build<'a> {
    pub fn of(module: &'a Module) -> Option<Self> {
        // Reading a file's symbols takes long. CPython calls this function, and few other programs do.
        let may_be_linked_in = || module.is_program() && module.imports().any(|import| import.name == b"wcstok");
        let has_loop = |build: &Self| build.address(EVALUATION_LOOP).is_some();
        Some(Self { module, is_exported: true })
            .filter(has_loop)
            .or_else(|| may_be_linked_in().then_some(Self { module, is_exported: false }).filter(has_loop))
    }

    pub fn address(&self, name: &str) -> Option<usize> {
        if self.is_exported {
            Exports::of(self.module).address(name)
        } else {
            symbols::address_in_file(self.module, name)
        }
    }

    /// One of the functions that take no argument and only read the interpreter's memory.
    pub fn getter(&self, name: &str) -> Option<Getter> {
        // SAFETY: the callers name only such functions.
        self.address(name).map(|address| unsafe { std::mem::transmute::<usize, Getter>(address) })
    }

    pub fn is_finalizing(&self) -> Option<Getter> {
        self.getter("Py_IsFinalizing").or_else(|| self.getter("_Py_IsFinalizing"))
    }

    /// `PY_VERSION_HEX`. Versions before 3.11 do not have it in a variable, and are told by a function that was new in them.
    fn version(&self) -> Option<u64> {
        let has = |name: &str| self.address(name).is_some();
        match self.address("Py_Version") {
            Some(address) => read_value(address),
            // The linker may have dropped the variable from a program. This function is from 3.11.
            None if has("PyType_GetModuleByDef") => None,
            None if has("PyModule_AddObjectRef") => Some(0x030a_00f0),
            None => has("PyModule_AddType").then_some(0x0309_00f0),
        }
    }

    /// The minor version, unless its structures may differ from those of a release.
    pub fn known_minor(&self) -> Option<u8> {
        let version = self.version().filter(|version| version >> 24 == 3 && version >> 4 & 15 >= RELEASE_CANDIDATE)?;
        let minor = (version >> 16) as u8;
        // A build with `--with-trace-refs` has this function, and until 3.13 a longer header in each object.
        (minor >= 13 || self.address("_Py_ForgetReference").is_none()).then_some(minor)
    }

    pub fn is_free_threaded(&self) -> bool {
        self.address("_Py_DecRefShared").is_some()
    }

    /// The addresses of the evaluation loop's code.
    pub fn evaluation_loop(&self) -> Vec<Range<usize>> {
        self.address(EVALUATION_LOOP).map(|address| self.module.parts_of_function(address)).unwrap_or_default()
    }
}

impl std::fmt::Display for Build<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.version() {
            Some(version) => write!(out, "Python {}.{}", version >> 24, version >> 16 & 0xff),
            None => out.write_str("the Python"),
        }
    }
}
