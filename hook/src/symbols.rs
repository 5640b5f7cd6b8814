//! Finds a module's functions by name: among its exports, or in its file's symbol table.

use std::ffi::CStr;
use std::{ptr, slice};

use libc::Elf64_Sym;
use object::NativeEndian;
use object::elf::{FileHeader64, PT_DYNAMIC, SHT_SYMTAB, STT_FUNC, STT_GNU_IFUNC, SymbolType};
use object::read::elf::{FileHeader, ProgramHeader};
use rustix::fd::IntoRawFd;
use rustix::fs::{self, Mode, OFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Module;

const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_SONAME: usize = 14;
const DT_GNU_HASH: usize = 0x6fff_fef5;

/// A function in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function {
    /// Its first instruction.
    pub address: usize,
    /// Its length in bytes; 0 if its symbol gives none.
    pub size: usize,
}

/// A function's entry in a symbol table.
#[derive(Clone, Copy, Debug)]
pub struct Symbol<'a> {
    /// As the linker has it.
    pub name: &'a [u8],
    /// What it names.
    pub function: Function,
    /// Whether it is private to a source file, and so may bear any name.
    pub is_local: bool,
    /// Whether that is only the code that picks the function when the module is loaded.
    pub is_indirect: bool,
}

impl<'a> Symbol<'a> {
    fn of(module: &Module, name: &'a [u8], entry: &Elf64_Sym) -> Option<Self> {
        let (kind, address) = (SymbolType(entry.st_info & 15), module.bias().wrapping_add(entry.st_value as usize));
        let function = Function { address, size: entry.st_size as usize };
        (entry.st_shndx != 0 && [STT_FUNC, STT_GNU_IFUNC].contains(&kind)).then_some(Self {
            name,
            function,
            is_local: entry.st_info >> 4 == 0,
            is_indirect: kind == STT_GNU_IFUNC,
        })
    }
}

/// A module's dynamic symbols.
pub struct Exports<'a> {
    module: &'a Module,
    symbols: *const Elf64_Sym,
    strings: &'a [u8],
    gnu_hash: &'a [u8],
    old_hash: &'a [u8],
}

fn word(table: &[u8], index: usize) -> Option<usize> {
    table.as_chunks().0.get(index).map(|&bytes| u32::from_ne_bytes(bytes) as usize)
}

impl<'a> Exports<'a> {
    /// Those of `module`.
    pub fn of(module: &'a Module) -> Self {
        let table = |tag: usize| module.dynamic_address(tag).map_or(&[][..], |address| module.bytes_from(address));
        let (symbols, strings) = (table(DT_SYMTAB).as_ptr().cast(), table(DT_STRTAB));
        Self { module, symbols, strings, gnu_hash: table(DT_GNU_HASH), old_hash: table(DT_HASH) }
    }

    /// The name that the module was linked under.
    pub fn soname(&self) -> Option<&'a [u8]> {
        self.string(self.module.dynamic(DT_SONAME)?)
    }

    fn string(&self, offset: usize) -> Option<&'a [u8]> {
        CStr::from_bytes_until_nul(self.strings.get(offset..)?).ok().map(CStr::to_bytes)
    }

    /// # Safety
    ///
    /// `index` must come from one of the module's own tables.
    pub(crate) unsafe fn symbol(&self, index: usize) -> (&'a [u8], &'a Elf64_Sym) {
        // SAFETY: the loader trusts the same indices.
        let symbol = unsafe { &*self.symbols.add(index) };
        (self.string(symbol.st_name as usize).unwrap_or_default(), symbol)
    }

    /// How many there are. With a GNU hash table, the last is at the end of the last chain.
    fn count(&self) -> Option<usize> {
        let entry = |index: usize| word(self.gnu_hash, index);
        let Some(buckets) = entry(0) else { return word(self.old_hash, 1) };
        let (first_hashed, first_bucket) = (entry(1)?, 4 + 2 * entry(2)?);
        let last_chain = (first_bucket..first_bucket + buckets).filter_map(entry).max()?.checked_sub(first_hashed)?;
        let links = (first_bucket + buckets + last_chain..).map_while(entry);
        Some(first_hashed + last_chain + links.take_while(|link| link & 1 == 0).count() + 1)
    }

    /// Every function that the module exports.
    pub fn functions(&self) -> impl Iterator<Item = Symbol<'a>> {
        // SAFETY: the hash table says that there are this many.
        let all = (0..self.count().unwrap_or(0)).map(|index| unsafe { self.symbol(index) });
        all.filter_map(|(name, entry)| Symbol::of(self.module, name, entry))
    }

    /// The function that the module defines under this name. An indirect function is none.
    pub fn function(&self, name: impl AsRef<[u8]>) -> Option<Function> {
        let name = name.as_ref();
        let defined = |index: usize| {
            // SAFETY: the index is from a hash table of the module.
            let (found, entry) = unsafe { self.symbol(index) };
            let symbol = Symbol::of(self.module, found, entry)?;
            (found == name && !symbol.is_indirect).then_some(symbol.function)
        };
        if self.gnu_hash.is_empty() {
            return (0..word(self.old_hash, 1)?).find_map(defined);
        }
        let entry = |index: usize| word(self.gnu_hash, index);
        let hash = object::elf::gnu_hash(name) as usize;
        let (buckets, first_hashed, first_bucket) = (entry(0)?, entry(1)?, 4 + 2 * entry(2)?);
        let mut index = entry(first_bucket + hash.checked_rem(buckets)?).filter(|&index| index != 0)?;
        loop {
            let link = entry(first_bucket + buckets + index.checked_sub(first_hashed)?)?;
            let found = if link | 1 == hash | 1 { defined(index) } else { None };
            if found.is_some() || link & 1 == 1 {
                return found;
            }
            index += 1;
        }
    }
}

/// Shows `visit` each function in the full symbol table of a module's file, if that has one and is still
/// the file that was loaded.
pub fn each_in_file(module: &Module, mut visit: impl FnMut(Symbol<'_>)) -> Option<()> {
    // The program has no name if the kernel has loaded it.
    let path = if module.name().is_empty() { c"/proc/self/exe" } else { module.name() };
    let file = fs::open(path, OFlags::NONBLOCK | OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let length = fs::fstat(&file).map_or(0, |status| status.st_size as usize);
    // SAFETY: a new private mapping of the whole file, whose descriptor is ours. A drop would enter libc.
    let memory = unsafe {
        let mapped = mm::mmap(ptr::null_mut(), length, ProtFlags::READ, MapFlags::PRIVATE, &file, 0);
        rustix::io::close(file.into_raw_fd());
        mapped.ok()?
    };
    let mut walk = |bytes: &[u8]| {
        let header = FileHeader64::<NativeEndian>::parse(bytes).ok()?;
        // It is the loader's file if that was run with the program as its argument.
        let dynamic = header
            .program_headers(NativeEndian, bytes)
            .ok()?
            .iter()
            .find(|segment| segment.p_type(NativeEndian) == PT_DYNAMIC)?;
        if module.bias().wrapping_add(dynamic.p_vaddr(NativeEndian) as usize) != module.segment(libc::PT_DYNAMIC)?.start
        {
            return None;
        }
        memchr::memmem::find(bytes, module.build_id().unwrap_or_default())?;
        let table = header.sections(NativeEndian, bytes).ok()?.symbols(NativeEndian, bytes, SHT_SYMTAB).ok()?;
        for entry in table.iter() {
            // SAFETY: both types are the ELF structure.
            let raw = unsafe { ptr::from_ref(entry).cast::<Elf64_Sym>().read_unaligned() };
            if let Some(symbol) = Symbol::of(module, table.symbol_name(NativeEndian, entry).ok()?, &raw) {
                visit(symbol);
            }
        }
        Some(())
    };
    // SAFETY: the mapping lasts until after the walk, which keeps no borrow of it.
    unsafe {
        let walked = walk(slice::from_raw_parts(memory.cast(), length));
        let _ = mm::munmap(memory, length);
        walked
    }
}
