//! Finds a module's functions by name: among its exports, or in its file's symbol table.

use object::NativeEndian;
use object::elf::{self, SHT_SYMTAB, STT_FUNC, STT_GNU_IFUNC, Sym64};
use object::read::elf::{FileHeader, GnuHashTable, HashTable, Sym, VersionTable};

use crate::Module;
use crate::dynamic::{DynamicSymbols, Elf};
use crate::frames::Entry;

/// A function in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function {
    /// The address of the first instruction.
    pub address: usize,
    /// The length in bytes, or 0 if the symbol gives none.
    pub size: usize,
}

/// A function's entry in a symbol table.
#[derive(Clone, Copy, Debug)]
pub struct Symbol<'a> {
    /// The name as the linker has it, which may be mangled.
    pub name: &'a [u8],
    /// The function that the symbol names.
    pub function: Function,
    /// Whether the symbol is private to a source file, so that others may have the same name.
    pub is_local: bool,
    /// Whether the symbol is an IFUNC: `function` is then only the resolver, which picks the real one at load time.
    pub is_indirect: bool,
}

impl<'a> Symbol<'a> {
    /// `None` unless `entry` defines a function.
    fn of(module: &Module, name: &'a [u8], entry: &Sym64<NativeEndian>) -> Option<Self> {
        let is_function = [STT_FUNC, STT_GNU_IFUNC].contains(&entry.st_type());
        (is_function && !entry.is_undefined(NativeEndian)).then(|| Self {
            name,
            function: Function { address: address_of(module, entry), size: entry.st_size(NativeEndian) as usize },
            is_local: entry.is_local(),
            is_indirect: entry.st_type() == STT_GNU_IFUNC,
        })
    }
}

fn address_of(module: &Module, entry: &Sym64<NativeEndian>) -> usize {
    module.bias().wrapping_add(entry.st_value(NativeEndian) as usize)
}

/// A module's dynamic symbols.
pub struct Exports<'a> {
    module: &'a Module,
    symbols: DynamicSymbols<'a>,
    gnu_hash: Option<GnuHashTable<'a, Elf>>,
}

impl<'a> Exports<'a> {
    /// The exports of `module`.
    pub fn of(module: &'a Module) -> Self {
        let symbols = module.dynamic_symbols().unwrap_or_default();
        let gnu_hash = module.dynamic_table(elf::DT_GNU_HASH);
        Self { module, symbols, gnu_hash: gnu_hash.and_then(|table| GnuHashTable::parse(NativeEndian, table).ok()) }
    }

    /// The name that the module was linked under.
    pub fn soname(&self) -> Option<&'a [u8]> {
        self.symbols.strings().get(self.module.dynamic_value(elf::DT_SONAME)? as u32).ok()
    }

    /// The symbol table's entries. Only a hash table tells how many there are.
    fn entries(&self) -> &'a [Sym64<NativeEndian>] {
        let by_old_hash = || HashTable::<Elf>::parse(NativeEndian, self.module.dynamic_table(elf::DT_HASH)?).ok();
        let count = match &self.gnu_hash {
            Some(table) => table.symbol_table_length(NativeEndian),
            None => by_old_hash().map(|table| table.symbol_table_length()),
        };
        count.and_then(|count| self.symbols.symbols().get(..count as usize)).unwrap_or_default()
    }

    /// Every function that the module exports.
    pub fn functions(&self) -> impl Iterator<Item = Symbol<'a>> {
        let named = |entry| Symbol::of(self.module, self.symbols.symbol_name(NativeEndian, entry).ok()?, entry);
        self.entries().iter().filter_map(named)
    }

    fn entry(&self, name: &[u8]) -> Option<&'a Sym64<NativeEndian>> {
        let entry = match &self.gnu_hash {
            Some(table) => {
                let any_version = &VersionTable::default();
                table.find(NativeEndian, name, elf::gnu_hash(name), None, &self.symbols, any_version)?.1
            }
            None => self.entries().iter().find(|entry| self.symbols.symbol_name(NativeEndian, entry) == Ok(name))?,
        };
        (!entry.is_undefined(NativeEndian)).then_some(entry)
    }

    /// The function that the module defines under this name, unless that is an IFUNC.
    pub fn function(&self, name: impl AsRef<[u8]>) -> Option<Function> {
        let name = name.as_ref();
        Symbol::of(self.module, name, self.entry(name)?)
            .filter(|symbol| !symbol.is_indirect)
            .map(|symbol| symbol.function)
    }

    /// The address of the function or variable that the module defines under this name.
    pub fn address(&self, name: &str) -> Option<usize> {
        self.entry(name.as_bytes()).map(|entry| address_of(self.module, entry))
    }
}

impl Module {
    /// Whether a symbol or an unwind entry says that a function starts at `address`.
    ///
    /// That includes the PLT entry that a non-PIE program uses as the address of another module's function.
    pub fn is_function_start(&self, address: usize) -> bool {
        // Such a PLT entry is the value of an undefined symbol. Other undefined symbols have the value 0.
        let is_here = |entry: &Sym64<_>| {
            entry.st_type() == STT_FUNC && entry.st_value(NativeEndian) != 0 && address_of(self, entry) == address
        };
        let is_in_file = || {
            let mut found = false;
            each_in_file(self, |symbol| found |= symbol.function.address == address);
            found
        };
        self.code().any(|code| code.as_ptr_range().contains(&(address as *const u8)))
            && (Entry::at(self, address).is_some_and(|entry| entry.function().start == address)
                || Exports::of(self).entries().iter().any(is_here)
                || is_in_file())
    }
}

/// Calls `visit` for each function in the full symbol table of a module's file. Returns `None` if the file cannot be
/// read, or is no longer the one that was loaded.
pub fn each_in_file(module: &Module, visit: impl FnMut(Symbol<'_>)) -> Option<()> {
    each_in_bytes(module, &module.file()?, visit)
}

/// The address of the function or variable that has this name in the full symbol table of a module's file.
pub fn address_in_file(module: &Module, wanted: &str) -> Option<usize> {
    let mut found = None;
    each_entry(&module.file()?, |name, entry| {
        if name == wanted.as_bytes() && !entry.is_undefined(NativeEndian) {
            found = Some(address_of(module, entry));
        }
    });
    found
}

/// Calls `visit` for each function in the full symbol table of an ELF file that describes a module, such as its debug file.
pub fn each_in_bytes(module: &Module, file: &[u8], mut visit: impl FnMut(Symbol<'_>)) -> Option<()> {
    each_entry(file, |name, entry| Symbol::of(module, name, entry).into_iter().for_each(&mut visit))
}

fn each_entry(file: &[u8], mut visit: impl FnMut(&[u8], &Sym64<NativeEndian>)) -> Option<()> {
    let sections = Elf::parse(file).ok()?.sections(NativeEndian, file).ok()?;
    let table = sections.symbols(NativeEndian, file, SHT_SYMTAB).ok()?;
    for entry in table.iter() {
        visit(table.symbol_name(NativeEndian, entry).ok()?, entry);
    }
    Some(())
}
