//! Finds the global variable that an address is in, by a module's symbols.

use std::ops::Range;

use object::read::elf::{FileHeader, Sym};
use object::{LittleEndian as LE, elf};
use protocol::symbols::demangle;
use trace::message::Module;

use super::files::{ElfFile, Search};

struct Symbol {
    addresses: Range<u64>,
    /// The index of the file that has its name, and the place there.
    file: usize,
    name: Range<usize>,
}

/// A module's global and static variables.
pub struct Variables {
    files: Vec<ElfFile>,
    /// By address. Of several names for one address, the one with the fewest underscores comes last.
    symbols: Vec<Symbol>,
}

fn symbols_in(file: usize, bytes: &[u8], kind: elf::SectionType) -> Option<impl Iterator<Item = Symbol>> {
    let table = elf::FileHeader64::<LE>::parse(bytes).ok()?.sections(LE, bytes).ok()?.symbols(LE, bytes, kind).ok()?;
    let variables = table.iter().filter(|entry| entry.st_type() == elf::STT_OBJECT && !entry.is_undefined(LE));
    Some(variables.filter_map(move |entry| {
        let name = table.symbol_name(LE, entry).ok().filter(|name| !name.is_empty())?;
        let offset = name.as_ptr() as usize - bytes.as_ptr() as usize;
        let addresses = entry.st_value(LE)..entry.st_value(LE).checked_add(entry.st_size(LE))?;
        (!addresses.is_empty()).then_some(Symbol { addresses, file, name: offset..offset + name.len() })
    }))
}

impl Variables {
    /// Reads them from whichever files `search` finds.
    pub fn of(search: &Search, module: &Module) -> Self {
        let files = search.files(module).all;
        let tables = files.iter().enumerate().flat_map(|(index, file)| {
            [elf::SHT_SYMTAB, elf::SHT_DYNSYM].into_iter().filter_map(move |kind| symbols_in(index, &file.bytes, kind))
        });
        let mut symbols = Vec::from_iter(tables.flatten());
        symbols.sort_by_cached_key(|symbol| {
            let underscores = files[symbol.file].bytes[symbol.name.clone()].iter().take_while(|&&byte| byte == b'_');
            (symbol.addresses.start, std::cmp::Reverse(underscores.count()))
        });
        Self { files, symbols }
    }

    /// The addresses and the name of the variable around an address in the module's file.
    pub fn at(&self, address: u64) -> Option<(Range<u64>, String)> {
        let before = &self.symbols[..self.symbols.partition_point(|symbol| symbol.addresses.start <= address)];
        let symbol = before.last().filter(|symbol| symbol.addresses.contains(&address))?;
        let name = String::from_utf8_lossy(&self.files[symbol.file].bytes[symbol.name.clone()]);
        let name = name.split('@').next()?;
        // A compiler adds a number to a static variable within a function, and a note to one that it has moved.
        let name = demangle::full(name)
            .unwrap_or_else(|| name.split('.').find(|part| !part.is_empty()).unwrap_or(name).into());
        Some((symbol.addresses.clone(), name))
    }
}
