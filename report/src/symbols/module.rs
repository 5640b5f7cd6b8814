//! Reads the functions and lines at one module's addresses.

use addr2line::Loader;
use protocol::symbols::perf_map;
use serde::{Deserialize, Serialize};
use trace::message::Module;

use super::files::{self, Search};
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
    pub table: SymbolTable,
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
            return Self { table: table.unwrap_or_default(), why_missing, ..Self::default() };
        }
        let mut files = search.files(module);
        let mut warnings = std::mem::take(&mut files.warnings);
        if files.all.is_empty() {
            let table = saved_lines(search, module).unwrap_or_default();
            return Self { table, dwarf: None, why_missing: files.why_missing, warnings };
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
        Self { table: SymbolTable::of_files(files.all), dwarf, why_missing: None, warnings }
    }

    /// The functions at an address, innermost first. There is at least one.
    pub fn frames(&self, offset: u64) -> Vec<RawFrame> {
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
            let in_table =
                self.table.name_at(offset).filter(|name| outermost.symbol.is_none() || name.starts_with("_Z"));
            outermost.symbol = in_table.or(outermost.symbol);
        }
        found.push(outermost);
        found
    }
}
