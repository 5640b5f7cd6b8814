//! The programs and libraries in another process, read from its memory. Their files may have been replaced since, or be out
//! of reach.

use std::io;
use std::ops::Range;

use gimli::{BaseAddresses, EhFrameHdr};
use object::elf::{self, Dyn64, DynamicTag, FileHeader64, ProgramHeader64, Sym64};
use object::read::StringTable;
use object::read::elf::{Dyn, FileHeader, GnuHashTable, HashTable, ProgramHeader, Sym};
use object::{NativeEndian, pod};

use super::process::{Mapping, Process};

type Elf = FileHeader64<NativeEndian>;
const MACHINE: elf::Machine = if cfg!(target_arch = "x86_64") { elf::EM_X86_64 } else { elf::EM_AARCH64 };
/// No hash table of symbols is longer.
const MAX_HASH_BYTES: u64 = 16 << 20;

/// What a module's code may be in the middle of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Program,
    Libc,
    Loader,
    Agent,
    /// It defines `malloc`. If that is the main program, any of its code may be the allocator's.
    Allocator,
}

/// A copy of some memory.
#[derive(Default)]
pub struct Section {
    pub address: u64,
    pub bytes: Vec<u8>,
}

pub struct Module {
    bias: u64,
    headers: Vec<ProgramHeader64<NativeEndian>>,
    symbols: Vec<Sym64<NativeEndian>>,
    strings: Vec<u8>,
    pub role: Role,
    pub eh_frame_hdr: Section,
    pub eh_frame: Section,
}

impl Module {
    /// Reads the program headers of a module whose file starts at `mapping`.
    fn at(process: &Process, mapping: &Mapping) -> Option<Self> {
        let start = process.read(mapping.range.start, 4096).ok()?;
        let header = Elf::parse(&*start).ok().filter(|header| header.e_machine(NativeEndian) == MACHINE)?;
        let headers = header.program_headers(NativeEndian, &*start).ok()?.to_vec();
        let first = headers.iter().find(|header| header.p_type(NativeEndian) == elf::PT_LOAD)?;
        let file_start = first.p_vaddr(NativeEndian).wrapping_sub(first.p_offset(NativeEndian));
        Some(Self {
            bias: mapping.range.start.wrapping_sub(file_start),
            headers,
            symbols: Vec::new(),
            strings: Vec::new(),
            role: Role::Program,
            eh_frame_hdr: Section::default(),
            eh_frame: Section::default(),
        })
    }

    fn addresses(&self, header: &ProgramHeader64<NativeEndian>) -> Range<u64> {
        let start = self.bias.wrapping_add(header.p_vaddr(NativeEndian));
        start..start.saturating_add(header.p_memsz(NativeEndian))
    }

    fn segments(&self, kind: elf::ProgramType) -> impl Iterator<Item = Range<u64>> {
        self.headers
            .iter()
            .filter(move |header| header.p_type(NativeEndian) == kind)
            .map(|header| self.addresses(header))
    }

    /// Its executable segments.
    pub fn code(&self) -> impl Iterator<Item = Range<u64>> {
        let is_code = |header: &&ProgramHeader64<NativeEndian>| {
            header.p_type(NativeEndian) == elf::PT_LOAD && header.p_flags(NativeEndian).0 & elf::PF_X.0 != 0
        };
        self.headers.iter().filter(is_code).map(|header| self.addresses(header))
    }

    fn has_code_at(&self, address: u64) -> bool {
        self.code().any(|code| code.contains(&address))
    }

    /// The memory from `address` to the end of its segment, or `most` bytes of that.
    fn read_rest(&self, process: &Process, address: u64, most: u64) -> Option<Section> {
        let segment = self.segments(elf::PT_LOAD).find(|segment| segment.contains(&address))?;
        Some(Section { address, bytes: process.read(address, most.min(segment.end - address)).ok()? })
    }

    fn read_symbols(&mut self, process: &Process) -> Option<()> {
        let dynamic = self.segments(elf::PT_DYNAMIC).next()?;
        let dynamic = process.read(dynamic.start, dynamic.end - dynamic.start).ok()?;
        let entries = pod::slice_from_all_bytes::<Dyn64<NativeEndian>>(&dynamic).ok()?;
        let value = |tag: DynamicTag| {
            let mut in_use = entries.iter().take_while(|entry| entry.tag(NativeEndian) != elf::DT_NULL);
            Some(in_use.find(|entry| entry.tag(NativeEndian) == tag)?.val(NativeEndian))
        };
        // The loader relocates these addresses, except where the section is read-only.
        let address =
            |tag| value(tag).map(|value| if value < self.bias { value.wrapping_add(self.bias) } else { value });
        let hash_table = |tag| Some(self.read_rest(process, address(tag)?, MAX_HASH_BYTES)?.bytes);
        let count = match hash_table(elf::DT_GNU_HASH) {
            Some(table) => GnuHashTable::<Elf>::parse(NativeEndian, &table).ok()?.symbol_table_length(NativeEndian)?,
            None => HashTable::<Elf>::parse(NativeEndian, &hash_table(elf::DT_HASH)?).ok()?.symbol_table_length(),
        };
        let symbols =
            process.read(address(elf::DT_SYMTAB)?, u64::from(count) * size_of::<Sym64<NativeEndian>>() as u64).ok()?;
        self.strings = process.read(address(elf::DT_STRTAB)?, value(elf::DT_STRSZ)?).ok()?;
        self.symbols = pod::slice_from_all_bytes(&symbols).ok()?.to_vec();
        Some(())
    }

    fn read_unwind_tables(&mut self, process: &Process) -> Option<()> {
        let index = self.segments(elf::PT_GNU_EH_FRAME).next()?;
        self.eh_frame_hdr = self.read_rest(process, index.start, index.end - index.start)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index.start);
        let parsed = EhFrameHdr::new(&self.eh_frame_hdr.bytes, gimli::NativeEndian).parse(&bases, 8).ok()?;
        self.eh_frame = self.read_rest(process, parsed.eh_frame_ptr().direct().ok()?, u64::MAX)?;
        Some(())
    }

    /// The address of a function that it exports.
    pub fn function(&self, name: &str) -> Option<u64> {
        let strings = StringTable::new(&self.strings[..], 0, self.strings.len() as u64);
        let mut defined = self
            .symbols
            .iter()
            .filter(|symbol| !symbol.is_undefined(NativeEndian) && symbol.st_type() == elf::STT_FUNC);
        let symbol = defined.find(|symbol| symbol.name(NativeEndian, strings) == Ok(name.as_bytes()))?;
        Some(self.bias.wrapping_add(symbol.st_value(NativeEndian)))
    }
}

/// Whether a file has the name of glibc's library with this stem, which had its version in the name before 2.34.
pub fn is_glibcs(mapping: &Mapping, stem: &str) -> bool {
    mapping.file_name().strip_prefix(stem).is_some_and(|rest| rest.starts_with(".so") || rest.starts_with("-2."))
}

/// What is known of the code at an address.
pub enum Lookup<'a> {
    In(&'a Module),
    /// It is in no module, as generated code is.
    Nowhere,
    /// Finding out takes [`Modules::learn`], which is too slow to keep a thread stopped for.
    Unknown,
}

#[derive(Default)]
pub struct Modules {
    mappings: Vec<Mapping>,
    known: Vec<Module>,
    /// The mappings that have been found to be no module's code.
    others: Vec<Range<u64>>,
}

impl Modules {
    /// Reads the process's mappings again.
    pub fn refresh(&mut self, process: &Process) -> io::Result<()> {
        self.mappings = process.mappings()?;
        Ok(())
    }

    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    pub fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        let index = self.mappings.partition_point(|mapping| mapping.range.end <= address);
        self.mappings.get(index).filter(|mapping| mapping.range.contains(&address))
    }

    pub fn at(&self, address: u64) -> Lookup<'_> {
        match self.known.iter().find(|module| module.has_code_at(address)) {
            Some(module) => Lookup::In(module),
            None if self.others.iter().any(|other| other.contains(&address)) => Lookup::Nowhere,
            None => Lookup::Unknown,
        }
    }

    /// Reads the module that has code at `address`, as of the last [refresh](Self::refresh).
    pub fn learn(&mut self, process: &Process, address: u64) -> Option<&Module> {
        if matches!(self.at(address), Lookup::Unknown) {
            match self.read_module(process, address) {
                Some(module) => self.known.push(module),
                None => {
                    let range = self.mapping_at(address).map(|mapping| mapping.range.clone());
                    self.others.push(range.unwrap_or(address..address.saturating_add(1)));
                }
            }
        }
        self.known.iter().find(|module| module.has_code_at(address))
    }

    fn read_module(&self, process: &Process, address: u64) -> Option<Module> {
        let code = self.mapping_at(address).filter(|code| code.inode != 0 || code.name == "[vdso]")?;
        let is_start = |other: &&Mapping| {
            other.offset == 0 && other.range.start <= address && (other.inode, &other.name) == (code.inode, &code.name)
        };
        let starts = self.mappings.iter().rev().filter(is_start);
        let mut module =
            starts.filter_map(|start| Module::at(process, start)).find(|module| module.has_code_at(address))?;
        // Without either, the module's frames only end a walk.
        module.read_symbols(process);
        module.read_unwind_tables(process);
        module.role = match () {
            () if is_glibcs(code, "libc") || is_glibcs(code, "libpthread") => Role::Libc,
            () if is_glibcs(code, "ld") || code.file_name().starts_with("ld-linux") => Role::Loader,
            () if code.name.ends_with("libagent.so") => Role::Agent,
            () if module.function("malloc").is_some() => Role::Allocator,
            () => Role::Program,
        };
        Some(module)
    }
}
