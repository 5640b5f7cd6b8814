//! A loaded module's dynamic section, and the symbol table that it points to.

use std::ops::Range;

use object::elf::{self, Dyn64, DynamicTag, FileHeader64, SectionHeader64, SectionType};
use object::read::elf::{Dyn, SectionTable, SymbolTable};
use object::read::{ReadRef, SectionIndex, StringTable};
use object::{NativeEndian, pod};

use crate::Module;

/// The kind of ELF file that this process can load.
pub type Elf = FileHeader64<NativeEndian>;
/// A module's dynamic symbols. The table's end is not recorded, so only indices from the module itself are meaningful.
pub type DynamicSymbols<'a> = SymbolTable<'a, Elf, LoadedTables<'a>>;

/// Presents a module's strings and symbols as a file, with the strings at offset 0 and the symbols at [`SYMBOLS_OFFSET`].
///
/// `object` finds a symbol table only through section headers, which the loader does not map.
#[derive(Clone, Copy)]
pub struct LoadedTables<'a> {
    strings: &'a [u8],
    symbols: &'a [u8],
}

/// Past every string, since a symbol has 32 bits for the offset of its name.
const SYMBOLS_OFFSET: u64 = 1 << 32;
const STRINGS_INDEX: u32 = 1;
static SECTIONS: [SectionHeader64<NativeEndian>; 2] =
    [section(elf::SHT_NULL, 0, 0), section(elf::SHT_STRTAB, 0, SYMBOLS_OFFSET)];

const fn section(kind: SectionType, offset: u64, size: u64) -> SectionHeader64<NativeEndian> {
    // SAFETY: both types are the ELF structure, in which any bytes are valid. Only libc's can be built in a constant.
    unsafe {
        let rest = std::mem::zeroed();
        let header =
            libc::Elf64_Shdr { sh_type: kind.0, sh_offset: offset, sh_size: size, sh_link: STRINGS_INDEX, ..rest };
        std::mem::transmute(header)
    }
}

impl<'a> ReadRef<'a> for LoadedTables<'a> {
    fn len(self) -> Result<u64, ()> {
        Ok(SYMBOLS_OFFSET + self.symbols.len() as u64)
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        match offset.checked_sub(SYMBOLS_OFFSET) {
            Some(offset) => self.symbols.read_bytes_at(offset, size),
            None => self.strings.read_bytes_at(offset, size),
        }
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.strings.read_bytes_at_until(range.start..range.end.min(self.strings.len() as u64), delimiter)
    }
}

impl Module {
    /// The value of an entry of the dynamic section.
    pub(crate) fn dynamic_value(&self, tag: DynamicTag) -> Option<usize> {
        let section = self.segment(libc::PT_DYNAMIC)?;
        let count = section.len() / size_of::<Dyn64<NativeEndian>>();
        let (entries, _) = pod::slice_from_bytes::<Dyn64<_>>(self.bytes_from(section.start), count).ok()?;
        let mut in_use = entries.iter().take_while(|entry| entry.tag(NativeEndian) != elf::DT_NULL);
        in_use.find(|entry| entry.tag(NativeEndian) == tag).map(|entry| entry.val(NativeEndian) as usize)
    }

    /// The address in an entry of the dynamic section, which the loader may or may not have relocated.
    pub(crate) fn dynamic_address(&self, tag: DynamicTag) -> Option<usize> {
        let value = self.dynamic_value(tag)?;
        Some(if self.range().contains(&value) { value } else { self.bias().wrapping_add(value) })
    }

    /// The table that an entry of the dynamic section points to, and the rest of its segment.
    pub(crate) fn dynamic_table(&self, tag: DynamicTag) -> Option<&[u8]> {
        self.dynamic_address(tag).map(|address| self.bytes_from(address))
    }

    pub(crate) fn dynamic_symbols(&self) -> Option<DynamicSymbols<'_>> {
        let strings = self.dynamic_table(elf::DT_STRTAB)?;
        let symbols = self.dynamic_table(elf::DT_SYMTAB)?;
        let whole_entries = symbols.len() - symbols.len() % size_of::<elf::Sym64<NativeEndian>>();
        let header = section(elf::SHT_DYNSYM, SYMBOLS_OFFSET, whole_entries as u64);
        let sections = SectionTable::new(&SECTIONS, StringTable::default());
        SymbolTable::parse(NativeEndian, LoadedTables { strings, symbols }, &sections, SectionIndex(0), &header).ok()
    }

    /// Whether the module asks the loader to run its constructors before all others. The last one to ask wins.
    pub fn asks_to_start_first(&self) -> bool {
        self.dynamic_value(elf::DT_FLAGS_1).is_some_and(|flags| flags as u64 & elf::DF_1_INITFIRST.0 != 0)
    }
}
