//! The calls by which a program tells LeakSanitizer that it leaks on purpose.
//!
//! Most programs import them weakly, and call them only if something defines them. The agent exports none, since that
//! would change every run and hide a real sanitizer. It fills in the imports that the loader has left empty.

use hook::symbols::{self, Exports, Function};
use hook::{Call, Hook, Preserve, Threads};

use crate::loader;
use crate::record::modules::{LoadedModule, modules};
use crate::record::scan;
use crate::sys::foreign;
use crate::sys::lock::Held;

type StandIn = extern "C" fn(usize);

const FUNCTIONS: [(&str, StandIn); 3] =
    [("__lsan_ignore_object", ignore_object), ("__lsan_disable", disable), ("__lsan_enable", enable)];

extern "C" fn ignore_object(address: usize) {
    scan::ignore(address);
}

extern "C" fn disable(_: usize) {
    if foreign::is_native() {
        scan::ignore_new_blocks(true);
    }
}

extern "C" fn enable(_: usize) {
    if foreign::is_native() {
        scan::ignore_new_blocks(false);
    }
}

/// The handler for a definition of the program's own. Its context is a row of [`FUNCTIONS`].
unsafe extern "C-unwind" fn on_call(call: &Call) -> usize {
    let (_, stand_in) = FUNCTIONS[call.context()];
    stand_in(call.arguments[0]);
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}

fn row_of(name: &[u8]) -> Option<usize> {
    FUNCTIONS.iter().position(|(known, _)| known.as_bytes() == name)
}

/// The functions that a module defines, each with its row.
fn defined_in(loaded: &LoadedModule) -> Vec<(usize, Function)> {
    let exports = Exports::of(&loaded.module);
    let exported = |(row, (name, _)): (usize, &(&str, _))| Some((row, exports.function(name)?));
    let mut found = Vec::from_iter(FUNCTIONS.iter().enumerate().filter_map(exported));
    if found.is_empty() && loaded.module.is_program() {
        symbols::each_in_file(&loaded.module, |symbol| {
            found.extend(row_of(symbol.name).map(|row| (row, symbol.function)));
        });
    }
    found
}

pub fn patch(held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
    let module = &loaded.module;
    let hook = |row| Hook { preserve: Preserve::Everything, ..Hook::new(on_call, row) };
    let hooks = Vec::from_iter(defined_in(loaded).into_iter().map(|(row, function)| (function, hook(row))));
    // SAFETY: the functions are the module's, and take at most a pointer.
    unsafe { loader::attach_where_possible(held, module, &hooks, threads) };
    // A running thread could find one of them filled in, and call another that is not yet.
    if threads == Threads::Stopped {
        return;
    }
    for import in module.imports() {
        let Some((name, stand_in)) = row_of(import.name).map(|row| FUNCTIONS[row]) else { continue };
        if modules(held).iter().all(|other| Exports::of(&other.module).function(name).is_none()) {
            // SAFETY: the module is relocated, and the stand-in takes what the function does.
            let _ = unsafe { import.bind(stand_in as usize) };
        }
    }
}
