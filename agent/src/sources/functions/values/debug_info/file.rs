//! Loads a module's DWARF sections, from whichever files have them.

use std::borrow::Cow;
use std::convert::Infallible;

use gimli::{DwarfSections, NativeEndian};
use protocol::symbols::elf::Elf;

use super::entries::{Dwarf, Reader};
use crate::record::debug_files;
use crate::record::modules::LoadedModule;

fn sections<'a>(elf: &Elf<'a>) -> DwarfSections<Cow<'a, [u8]>> {
    let Ok(sections) = DwarfSections::load(|id| Ok::<_, Infallible>(elf.section(id.name()).unwrap_or_default()));
    sections
}

/// Shows `visit` the module's DWARF, if it has any.
pub fn with_dwarf(loaded: &LoadedModule, visit: impl FnOnce(&Dwarf<'_>)) -> Option<()> {
    debug_files::with_dwarf(loaded, |elf, shared| {
        let own = sections(elf);
        let shared = shared.map(sections);
        visit(&own.borrow_with_sup(shared.as_ref(), |bytes| Reader::new(bytes, NativeEndian)));
        Some(())
    })
}
