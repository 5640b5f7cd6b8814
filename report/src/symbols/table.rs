//! Finds the symbol that an address is in: in ELF files' symbol tables, or in a perf map.

use std::ffi::CStr;
use std::ops::Deref;

use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, elf};
use protocol::symbols::elf::Elf;
use protocol::symbols::perf_map;
use rangemap::RangeMap;

use super::files::ElfFile;

#[derive(Clone, Copy)]
struct Symbol {
    start: u64,
    /// For a label, where its section ends.
    end: u64,
    /// The highest end of this symbol and of those before it.
    reach: u64,
    is_local: bool,
    /// The index of the file that has its name, and the place there. Reading all names would take most of the time.
    file: u32,
    name: usize,
}

/// The symbols of a module's code.
#[derive(Default)]
pub struct SymbolTable {
    files: Vec<Box<dyn Deref<Target = [u8]>>>,
    /// By address.
    sized: Vec<Symbol>,
    /// The symbols of size 0, in the same order.
    labels: Vec<Symbol>,
    lines: RangeMap<u64, String>,
    /// Whether it has more than the exports.
    pub is_full: bool,
}

/// Picks out the symbols that matter to some addresses.
struct Sieve<'a> {
    sorted: &'a [u64],
    /// For each address, the symbol that ends last of those between it and the one before. It may hide a label.
    nearest: Vec<Option<Symbol>>,
}

impl Sieve<'_> {
    fn covers_any(&mut self, symbol: Symbol) -> bool {
        let next = self.sorted.partition_point(|&address| address < symbol.start);
        let Some(&address) = self.sorted.get(next) else { return false };
        if symbol.end <= address && self.nearest[next].is_none_or(|other| other.end < symbol.end) {
            self.nearest[next] = Some(symbol);
        }
        address < symbol.end
    }
}

impl SymbolTable {
    /// The symbols of these files and of their MiniDebugInfo. If only some addresses are `wanted`, in rising order, it
    /// is quicker to make and right only for those.
    pub fn of_files(files: Vec<ElfFile>, wanted: Option<&[u64]>) -> Self {
        let mut table = Self::default();
        let mut sieve = wanted.map(|sorted| Sieve { sorted, nearest: vec![None; sorted.len()] });
        for ElfFile { bytes, .. } in files {
            let mini = Elf::parse(&bytes).filter(|elf| !elf.has(".symtab")).and_then(|elf| elf.mini_debug_info());
            table.add(Box::new(bytes), &mut sieve);
            mini.into_iter().for_each(|mini| table.add(Box::new(mini), &mut sieve));
        }
        table.sized.extend(sieve.into_iter().flat_map(|sieve| sieve.nearest).flatten());
        for list in [&mut table.sized, &mut table.labels] {
            list.sort_unstable_by_key(|symbol| symbol.start);
        }
        table.sized.iter_mut().fold(0, |reach, symbol| {
            symbol.reach = symbol.end.max(reach);
            symbol.reach
        });
        table
    }

    /// The names in a perf map. Where code has replaced other code, the later line counts.
    pub fn of_perf_map(text: &[u8]) -> Self {
        let lines =
            text.split(|&byte| byte == b'\n').filter_map(perf_map::parse).filter(|(range, _)| !range.is_empty());
        Self {
            lines: lines.map(|(range, name)| (range, String::from_utf8_lossy(name).into())).collect(),
            ..Self::default()
        }
    }

    fn add(&mut self, file: Box<dyn Deref<Target = [u8]>>, sieve: &mut Option<Sieve<'_>>) {
        for kind in [elf::SHT_SYMTAB, elf::SHT_DYNSYM] {
            self.add_table(&file, kind, sieve);
        }
        self.files.push(file);
    }

    fn add_table(&mut self, file: &[u8], kind: elf::SectionType, sieve: &mut Option<Sieve<'_>>) -> Option<()> {
        let sections = elf::FileHeader64::<LE>::parse(file).ok()?.sections(LE, file).ok()?;
        let table = sections.symbols(LE, file, kind).ok().filter(|table| !table.is_empty())?;
        let strings = sections.section(table.string_section()).ok()?.data(LE, file).ok()?;
        let strings_offset = (strings.as_ptr() as usize).checked_sub(file.as_ptr() as usize)?;
        let is_full = kind == elf::SHT_SYMTAB;
        self.is_full |= is_full;
        for (index, entry) in table.enumerate() {
            let section =
                table.symbol_section(LE, entry, index).ok().flatten().and_then(|index| sections.section(index).ok());
            let Some(section) = section.filter(|section| section.sh_flags(LE).contains(elf::SHF_EXECINSTR)) else {
                continue;
            };
            let name = entry.st_name(LE) as usize;
            if !(1..strings.len()).contains(&name) {
                continue;
            }
            let (start, size) = (entry.st_value(LE), entry.st_size(LE));
            let symbol = |end: u64| Symbol {
                start,
                end,
                reach: end,
                is_local: entry.is_local(),
                file: self.files.len() as u32,
                name: strings_offset + name,
            };
            if size > 0 {
                let symbol = symbol(start.saturating_add(size));
                self.sized.extend(sieve.as_mut().is_none_or(|sieve| sieve.covers_any(symbol)).then_some(symbol));
            // Among the exports alone, a label would take in the stripped functions after it. On aarch64, `$x` and `$d`
            // only tell code from data.
            } else if is_full && !b"$\0".contains(&strings[name]) {
                self.labels.push(symbol(section.sh_addr(LE).saturating_add(section.sh_size(LE))));
            }
        }
        Some(())
    }

    /// The name that people call a function by, of the `symbols` that start where the first does. It is exported, and
    /// has the fewest underscores.
    fn best_name<'a>(&self, symbols: impl Iterator<Item = &'a Symbol>) -> Option<&[u8]> {
        let mut symbols = symbols.peekable();
        let start = symbols.peek()?.start;
        let ranked = symbols.take_while(|symbol| symbol.start == start).filter_map(|symbol| {
            let name = CStr::from_bytes_until_nul(&self.files[symbol.file as usize][symbol.name..]).ok()?.to_bytes();
            Some((symbol.is_local, name.iter().take_while(|&&byte| byte == b'_').count(), name.len(), name))
        });
        ranked.filter(|(.., name)| !name.is_empty()).min().map(|(.., name)| name)
    }

    /// The symbol whose size covers an address, or else the label that it follows.
    pub fn name_at(&self, address: u64) -> Option<String> {
        let sized = &self.sized[..self.sized.partition_point(|symbol| symbol.start <= address)];
        let covering =
            sized.iter().rev().take_while(|symbol| address < symbol.reach).filter(|symbol| address < symbol.end);
        let label = || {
            let labels = &self.labels[..self.labels.partition_point(|label| label.start <= address)];
            let label = labels.last()?;
            let applies = address < label.end && sized.last().is_none_or(|before| before.reach <= label.start);
            applies.then(|| self.best_name(labels.iter().rev()))?
        };
        let Some(name) = self.best_name(covering).or_else(label) else { return self.lines.get(&address).cloned() };
        Some(String::from_utf8_lossy(name.split(|&byte| byte == b'@').next()?).into())
    }
}
