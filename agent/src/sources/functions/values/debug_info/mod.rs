//! Makes plans from DWARF.
//!
//! `types` gives each parameter its shape, and `locations` reads
//! where the compiler says that it is. `function` weighs that against the calling convention.

mod function;
mod locations;
mod types;

use std::collections::BTreeMap;

use protocol::symbols::dwarf;

use super::plan::Plan;
use crate::record::debug_files;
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
    let mut add = |units: &dwarf::Units<'_>| {
        units.each_function(&in_file, |address, entry| {
            let plan = || function::plan(entry, in_file[&address], address, bias as u64);
            plans.entry((address as usize).wrapping_add(bias)).or_insert_with(plan);
        });
    };
    debug_files::with_dwarf(loaded, |elf, shared| {
        dwarf::with_units(elf, shared, &mut add);
        Some(())
    });
    plans
}
