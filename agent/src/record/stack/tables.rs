//! Finds the unwind rules for an address, in whichever section its module has them.

use std::collections::BTreeMap;

use gimli::RegisterRule;
use hook::frames::{Entry, Row, Table};
use protocol::symbols::elf::Elf;
use trace::record::Owner;

use crate::record::debug_files;
use crate::record::modules::LoadedModule;
use crate::sys::arch::Step;
use crate::sys::lock::{Guarded, Held};
use crate::sys::sandbox;

/// The further tables of each module whose index has lacked an address, by the module's first address.
static FURTHER_TABLES: Guarded<BTreeMap<usize, Vec<Table>>> = Guarded::new(BTreeMap::new());

/// Drops what was read for the module that starts at an address.
pub fn forget(held: Held<'_>, start: usize) {
    FURTHER_TABLES.borrow_mut(held).remove(&start);
}

fn further_tables(loaded: &LoadedModule) -> Vec<Table> {
    let in_file = || Elf::parse(&sandbox::unless_confined(|| Ok(loaded.module.file())).ok()??)?.address_of(".eh_frame");
    let debug_frame = debug_files::section(loaded, ".debug_frame").map(Table::of_debug_frame);
    Table::of_eh_frame(&loaded.module, in_file).into_iter().chain(debug_frame).collect()
}

/// Shows `visit` the rules at an address of a module, if it has any.
pub fn with_row<T>(
    held: Held<'_>,
    loaded: &LoadedModule,
    address: usize,
    visit: impl FnOnce(&Row<'_>) -> T,
) -> Option<T> {
    if let Some(entry) = Entry::at(&loaded.module, address) {
        return Some(visit(&entry.row(address)?));
    }
    if matches!(loaded.owner, Owner::Libc | Owner::Loader) || loaded.module.is_vdso() {
        return None;
    }
    let mut all = FURTHER_TABLES.borrow_mut(held);
    let tables = all.entry(loaded.range().start).or_insert_with(|| further_tables(loaded));
    Some(visit(&tables.iter().find_map(|table| table.row(&loaded.module, address))?))
}

fn step_of(row: &Row<'_>) -> Step {
    if row.rules.register(row.return_address) == Some(RegisterRule::Undefined) {
        return Step::OUTERMOST;
    }
    Step::of(row).unwrap_or(Step::BY_TABLE)
}

/// The step at an address, in the module that has it if there is one. `None` if no code can be there.
pub fn step_at(held: Held<'_>, loaded: Option<&LoadedModule>, address: usize) -> Option<Step> {
    if let Some(step) = Step::of_kernel(address).or_else(|| with_row(held, loaded?, address, step_of)) {
        return Some(step);
    }
    let Some(loaded) = loaded else { return hook::is_readable(address).then(|| Step::without_table(address)) };
    loaded.module.code().any(|code| code.as_ptr_range().contains(&(address as *const u8))).then(|| match loaded.owner {
        // The process starts in the only part of the loader that has no entry.
        Owner::Loader => Step::OUTERMOST,
        // A coroutine starts in such a part of libc, with the frame pointer of whoever made it.
        Owner::Libc => Step::END,
        _ => Step::without_table(address),
    })
}
