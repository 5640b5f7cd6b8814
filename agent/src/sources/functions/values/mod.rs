//! Arguments and results, for the functions that `ARGS` chooses.
//!
//! Each such function gets a `plan` as it is hooked: from the `known` prototypes of libc, from its `debug_info`, or else one
//! for the bare registers. `placement` applies the calling convention. At each call, `capture` follows the plan, and copies any
//! `strings`.

mod capture;
mod debug_info;
mod known;
mod placement;
mod plan;
mod strings;

use std::collections::BTreeMap;

use trace::message::Message;
use trace::record::Owner;

pub use self::capture::{FIXED_WORDS, with_record};
pub use self::plan::Plan;
use super::install;
use crate::record;
use crate::record::modules::LoadedModule;
use crate::sys::lock::Held;

/// Plans, by the address of their function.
pub type Plans = BTreeMap<usize, &'static Plan>;

fn is_c_library(loaded: &LoadedModule) -> bool {
    loaded.owner == Owner::Libc || loaded.file_name().starts_with("libm.so")
}

fn or_registers(plan: Option<Plan>) -> &'static Plan {
    strings::prepare();
    Box::leak(Box::new(plan.unwrap_or_else(Plan::of_registers)))
}

/// The plan for each of a module's own functions, which are given with their symbols by address.
pub fn plan_functions(held: Held<'_>, loaded: &LoadedModule, functions: &BTreeMap<usize, &[u8]>) -> Plans {
    let mut plans = BTreeMap::new();
    let mut unknown = functions.clone();
    if is_c_library(loaded) {
        plans.extend(functions.iter().filter_map(|(&address, name)| Some((address, known::plan(name)?))));
        unknown.retain(|address, _| !plans.contains_key(address));
    }
    plans.append(&mut debug_info::plans(loaded, &unknown));
    if plans.is_empty() && !functions.is_empty() {
        let remark = format!(
            "{} has no debug information for what --args chooses, so the values are bare registers; build it with -g",
            loaded.file_name()
        );
        record::message(held, Message::Remark(remark));
    }
    functions.keys().map(|&address| (address, or_registers(plans.remove(&address)))).collect()
}

/// The plan for each of the functions that the program imports under these names.
pub fn plan_imports<'a>(held: Held<'_>, names: &[&'a [u8]]) -> BTreeMap<&'a [u8], &'static Plan> {
    let mut plans = BTreeMap::from_iter(names.iter().filter_map(|&name| Some((name, known::plan(name)?))));
    // By the first address of the library that defines them, so that its debug information is read once.
    let mut libraries = BTreeMap::new();
    for &name in names.iter().filter(|&name| !plans.contains_key(name)) {
        if let Some((library, function)) = install::exported(held, name).into_iter().next() {
            let (_, functions) = libraries.entry(library.range().start).or_insert((library, BTreeMap::new()));
            functions.insert(function.address, name);
        }
    }
    for (library, functions) in libraries.values() {
        plans.extend(debug_info::plans(library, functions).into_iter().map(|(at, plan)| (functions[&at], plan)));
    }
    names.iter().map(|&name| (name, or_registers(plans.remove(name)))).collect()
}
