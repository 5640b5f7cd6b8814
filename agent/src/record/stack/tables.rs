//! Finds the unwind rules for an address, in whichever section its module has them.

use std::collections::BTreeMap;
use std::ops::Range;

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

/// An entry is read from its start up to the address. With more bytes than this, that is done once for all of its addresses.
const LONG_ENTRY_BYTES: usize = 256;
/// The functions that have long entries, by their first address.
static LONG_FUNCTIONS: Guarded<BTreeMap<usize, Steps>> = Guarded::new(BTreeMap::new());

/// The steps of a function, each with the address at which it ends.
struct Steps(Vec<(usize, Step)>);

impl Steps {
    fn of(entry: &Entry<'_>) -> Self {
        let mut steps = Vec::new();
        entry.for_each_row(|row| {
            let step = step_of(row);
            steps.pop_if(|(_, last)| *last == step);
            steps.push((row.rules.end_address() as usize, step));
        });
        Self(steps)
    }

    fn at(&self, address: usize) -> Option<Step> {
        self.0.get(self.0.partition_point(|&(end, _)| end <= address)).map(|&(_, step)| step)
    }
}

/// Drops what was read for the module at these addresses.
pub fn forget(held: Held<'_>, addresses: &Range<usize>) {
    FURTHER_TABLES.borrow_mut(held).remove(&addresses.start);
    LONG_FUNCTIONS.borrow_mut(held).extract_if(addresses.clone(), |_, _| true).for_each(drop);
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
    with_further_row(held, loaded, address, visit)
}

fn with_further_row<T>(
    held: Held<'_>,
    loaded: &LoadedModule,
    address: usize,
    visit: impl FnOnce(&Row<'_>) -> T,
) -> Option<T> {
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

fn step_in_tables(held: Held<'_>, loaded: &LoadedModule, address: usize) -> Option<Step> {
    match Entry::at(&loaded.module, address) {
        Some(entry) if entry.description.entry_len() > LONG_ENTRY_BYTES => {
            let mut functions = LONG_FUNCTIONS.borrow_mut(held);
            functions.entry(entry.function().start).or_insert_with(|| Steps::of(&entry)).at(address)
        }
        Some(entry) => entry.row(address).as_ref().map(step_of),
        None => with_further_row(held, loaded, address, step_of),
    }
}

/// The step at an address, in the module that has it if there is one. `None` if no code can be there.
pub fn step_at(held: Held<'_>, loaded: Option<&LoadedModule>, address: usize) -> Option<Step> {
    if let Some(step) = Step::of_kernel(address).or_else(|| step_in_tables(held, loaded?, address)) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steps_of_a_whole_function_are_those_of_each_address() {
        let start = libc::qsort as *const () as usize;
        let mut found = None;
        hook::with_modules(|mut all| found = (&mut all).find(|module| module.range().contains(&start)));
        let module = found.unwrap();
        let mut distinct = 0;
        for address in start..start + 20_000 {
            let Some(entry) = Entry::at(&module, address) else { continue };
            let steps = Steps::of(&entry);
            assert!(steps.at(address) == entry.row(address).as_ref().map(step_of), "{address:#x}");
            assert!(steps.at(entry.function().end).is_none());
            distinct = distinct.max(steps.0.len());
        }
        assert!(distinct > 2);
    }
}
