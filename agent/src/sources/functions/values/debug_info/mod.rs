//! Makes plans from DWARF.
//!
//! `file` finds a module's sections, and `entries` walks them. `types` gives each parameter its shape, and `locations` reads
//! where the compiler says that it is. `function` weighs that against the calling convention.

mod entries;
mod file;
mod function;
mod locations;
mod types;

use std::collections::BTreeMap;

use self::entries::Units;
use super::plan::Plan;
use crate::record::modules::LoadedModule;

/// The plans for those of `functions`, which are symbols by address, that the module's debug information describes.
pub fn plans(loaded: &LoadedModule, functions: &BTreeMap<usize, &[u8]>) -> BTreeMap<usize, Plan> {
    if functions.is_empty() {
        return BTreeMap::new();
    }
    let bias = loaded.module.bias();
    let in_file = functions.iter().map(|(&address, &symbol)| (address.wrapping_sub(bias) as u64, symbol));
    let in_file = BTreeMap::from_iter(in_file);
    let mut plans = BTreeMap::new();
    file::with_dwarf(loaded, |dwarf| {
        Units::new(dwarf).each_function(&in_file, |address, entry| {
            let plan = || function::plan(entry, in_file[&address], address, bias as u64);
            plans.entry((address as usize).wrapping_add(bias)).or_insert_with(plan);
        });
    });
    plans
}
