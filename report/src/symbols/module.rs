//! Reads the functions and lines at one module's addresses.

use std::cell::{Cell, OnceCell};

use addr2line::Loader;
use protocol::symbols::perf_map;
use serde::{Deserialize, Serialize};
use trace::message::Module;

use super::files::{self, ElfFile, Search};
use super::table::SymbolTable;

/// One function at an address, as a file has it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RawFrame {
    /// Its name, still mangled.
    pub symbol: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// What the files of a module say.
#[derive(Default)]
pub struct ModuleNames {
    /// It is made from `unread` when it is first needed, since the trace often has the symbols.
    table: OnceCell<SymbolTable>,
    unread: Cell<Vec<ElfFile>>,
    dwarf: Option<Loader>,
    /// Why there is no file with its names.
    pub why_missing: Option<String>,
    pub warnings: Vec<String>,
}

/// The names that the agent has saved in the form of a perf map. A file that it has not finished starts with a zero.
fn saved_lines(search: &Search, module: &Module) -> Option<SymbolTable> {
    let mut saved = search.saved(module).filter_map(|path| files::map(&path).ok());
    saved.find(|text| text.first().is_some_and(u8::is_ascii_hexdigit)).map(|text| SymbolTable::of_perf_map(&text))
}

/// The map that a runtime has written, unless the file at its path is another process's.
fn runtimes_map(search: &Search, module: &Module) -> Option<SymbolTable> {
    let is_current = |file: rustix::fs::Stat| !cfg!(fuzzing) && perf_map::is_current(&file, module.modified_ns);
    let path = search.rooted(module.path()).find(|path| rustix::fs::stat(path).is_ok_and(is_current))?;
    // The runtime may be writing it, so it is not mapped.
    path.is_file().then(|| Some(SymbolTable::of_perf_map(&std::fs::read(path).ok()?)))?
}

impl ModuleNames {
    /// Reads a module's files, with their DWARF if `wants_lines`.
    pub fn load(search: &Search, module: &Module, wants_lines: bool) -> Self {
        if perf_map::is_map(module) {
            let table = saved_lines(search, module).or_else(|| runtimes_map(search, module));
            let why_missing = table.is_none().then(|| "there is no perf map".into());
            return Self { table: table.unwrap_or_default().into(), why_missing, ..Self::default() };
        }
        let mut files = search.files(module);
        let mut warnings = std::mem::take(&mut files.warnings);
        if files.all.is_empty() {
            let table = saved_lines(search, module).unwrap_or_default();
            return Self { table: table.into(), why_missing: files.why_missing, warnings, ..Self::default() };
        }
        let dwarf = files.dwarf().filter(|_| wants_lines).and_then(|dwarf| {
            let path = dwarf.path.display();
            if let Some((link, _)) = dwarf.elf().shared_link().filter(|_| files.shared.is_none()) {
                let link = link.display();
                warnings
                    .push(format!("some names in {path} are in {link}, which is missing; --debug-dir can point to it"));
            }
            let loader = Loader::new_with_sup(&dwarf.path, files.shared.as_ref().map(|shared| &shared.path));
            loader.map_err(|error| warnings.push(format!("cannot read the debug information in {path}: {error}"))).ok()
        });
        Self { table: OnceCell::new(), unread: files.all.into(), dwarf, why_missing: None, warnings }
    }

    pub fn table(&self) -> &SymbolTable {
        self.table.get_or_init(|| SymbolTable::of_files(self.unread.take(), None))
    }

    /// The symbols at some addresses, which are in rising order.
    pub fn into_symbols(self, offsets: &[u64]) -> impl Iterator<Item = (u64, String)> {
        let table = self.table.into_inner().unwrap_or_else(|| SymbolTable::of_files(self.unread.take(), Some(offsets)));
        offsets.iter().filter_map(move |&offset| Some((offset, table.name_at(offset)?)))
    }

    /// The functions at an address, innermost first. There is at least one. `kept` is the symbol there, if that is known.
    pub fn frames(&self, offset: u64, kept: Option<String>) -> Vec<RawFrame> {
        let mut found = Vec::new();
        if let Some(Ok(mut frames)) = self.dwarf.as_ref().map(|dwarf| dwarf.find_frames(offset)) {
            while let Ok(Some(addr2line::Frame { function, location, .. })) = frames.next() {
                let symbol = function.and_then(|function| Some(function.raw_name().ok()?.into_owned()));
                let (file, line) = location.map_or((None, None), |location| (location.file, location.line));
                found.push(RawFrame { symbol, file: file.map(Into::into), line });
            }
        }
        let mut outermost = found.pop().unwrap_or_default();
        // The symbol table has the qualified name of a C++ function that is local to its file.
        if !outermost.symbol.as_ref().is_some_and(|name| name.starts_with("_Z")) {
            let in_table = kept
                .or_else(|| self.table().name_at(offset))
                .filter(|name| outermost.symbol.is_none() || name.starts_with("_Z"));
            outermost.symbol = in_table.or(outermost.symbol);
        }
        found.push(outermost);
        found
    }
}
