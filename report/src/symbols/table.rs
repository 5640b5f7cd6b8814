//! Finds the symbol that an address is in: in ELF files' symbol tables, or in a perf map.

use std::cmp::Reverse;
use std::ops::{Deref, Range};

use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, elf};
use protocol::symbols::elf::Elf;
use protocol::symbols::perf_map;
use rangemap::RangeMap;

use super::files::ElfFile;

struct Symbol {
    start: u64,
    /// For a label, where its section ends.
    end: u64,
    /// The highest end of this symbol and of those before it.
    reach: u64,
    is_local: bool,
    /// The index of the file that has its name, and the place there.
    file: usize,
    name: Range<usize>,
}

/// The symbols of a module's code.
#[derive(Default)]
pub struct SymbolTable {
    files: Vec<Box<dyn Deref<Target = [u8]>>>,
    /// By address. Of several names for one address, the best comes last.
    sized: Vec<Symbol>,
    /// The symbols of size 0, in the same order.
    labels: Vec<Symbol>,
    lines: RangeMap<u64, String>,
    /// Whether it has more than the exports.
    pub is_full: bool,
}

impl SymbolTable {
    /// The symbols of these files and of their MiniDebugInfo.
    pub fn of_files(files: Vec<ElfFile>) -> Self {
        let mut table = Self::default();
        for ElfFile { bytes, .. } in files {
            let mini = Elf::parse(&bytes).filter(|elf| !elf.has(".symtab")).and_then(|elf| elf.mini_debug_info());
            table.add(Box::new(bytes));
            mini.into_iter().for_each(|mini| table.add(Box::new(mini)));
        }
        let Self { files, sized, labels, .. } = &mut table;
        // Of several names, the one that people call it by is exported, and has the fewest underscores.
        let rank = |symbol: &Symbol| {
            let name = &files[symbol.file][symbol.name.clone()];
            Reverse((symbol.is_local, name.iter().take_while(|&&byte| byte == b'_').count(), name.len(), name))
        };
        for list in [&mut *sized, labels] {
            list.sort_unstable_by(|one, other| one.start.cmp(&other.start).then_with(|| rank(one).cmp(&rank(other))));
        }
        sized.iter_mut().fold(0, |reach, symbol| {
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

    fn add(&mut self, file: Box<dyn Deref<Target = [u8]>>) {
        for kind in [elf::SHT_SYMTAB, elf::SHT_DYNSYM] {
            self.add_table(&file, kind);
        }
        self.files.push(file);
    }

    fn add_table(&mut self, file: &[u8], kind: elf::SectionType) -> Option<()> {
        let sections = elf::FileHeader64::<LE>::parse(file).ok()?.sections(LE, file).ok()?;
        let table = sections.symbols(LE, file, kind).ok().filter(|table| !table.is_empty())?;
        let is_full = kind == elf::SHT_SYMTAB;
        self.is_full |= is_full;
        for (index, entry) in table.enumerate() {
            let section =
                table.symbol_section(LE, entry, index).ok().flatten().and_then(|index| sections.section(index).ok());
            let Some(section) = section.filter(|section| section.sh_flags(LE).contains(elf::SHF_EXECINSTR)) else {
                continue;
            };
            // On aarch64, `$x` and `$d` only tell code from data.
            let Ok(name @ [first, ..]) = table.symbol_name(LE, entry) else { continue };
            let (start, size) = (entry.st_value(LE), entry.st_size(LE));
            let offset = name.as_ptr() as usize - file.as_ptr() as usize;
            let symbol = |end: u64| Symbol {
                start,
                end,
                reach: end,
                is_local: entry.is_local(),
                file: self.files.len(),
                name: offset..offset + name.len(),
            };
            if size > 0 {
                self.sized.push(symbol(start.saturating_add(size)));
            // Among the exports alone, a label would take in the stripped functions after it.
            } else if is_full && *first != b'$' {
                self.labels.push(symbol(section.sh_addr(LE).saturating_add(section.sh_size(LE))));
            }
        }
        Some(())
    }

    /// The symbol whose size covers an address, or else the label that it follows.
    pub fn name_at(&self, address: u64) -> Option<String> {
        let sized = &self.sized[..self.sized.partition_point(|symbol| symbol.start <= address)];
        let covering =
            sized.iter().rev().take_while(|symbol| address < symbol.reach).find(|symbol| address < symbol.end);
        let label = || {
            let label = self.labels[..self.labels.partition_point(|label| label.start <= address)].last()?;
            (address < label.end && sized.last().is_none_or(|before| before.reach <= label.start)).then_some(label)
        };
        let Some(Symbol { file, name, .. }) = covering.or_else(label) else { return self.lines.get(&address).cloned() };
        let unversioned = self.files[*file][name.clone()].split(|&byte| byte == b'@').next()?;
        Some(String::from_utf8_lossy(unversioned).into())
    }
}
