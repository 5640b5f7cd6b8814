//! The names of the user's own functions, kept in the trace so that it can be compared after they are rebuilt.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use foldhash::HashMap;
use object::Object as _;
use rustix::fs::{Mode, OFlags};
use trace::message::Module;

use super::files;
use crate::stacks::{Address, Stacks};

const FILE: &str = "names";
/// The user does not rebuild the modules in these folders, so their names are not saved.
const SYSTEM_FOLDERS: [&str; 5] = ["/usr/lib", "/usr/lib64", "/usr/bin", "/lib", "/lib64"];

/// For each module, the symbol at each address that is on a stack.
#[derive(Default)]
pub struct Names {
    by_module: HashMap<Module, BTreeMap<u64, String>>,
}

impl Names {
    /// Reads the names that a trace has saved, if any.
    pub fn read(folder: &Path) -> Self {
        let saved = files::map(&folder.join(FILE)).ok().and_then(|bytes| ciborium::from_reader(&*bytes).ok());
        Self { by_module: saved.unwrap_or_default() }
    }

    pub(super) fn has(&self, module: &Module) -> bool {
        self.by_module.contains_key(module)
    }

    pub(super) fn get(&self, module: &Module, offset: u64) -> Option<&str> {
        self.by_module.get(module)?.get(&offset).map(String::as_str)
    }
}

fn symbols_at(module: &Module, offsets: &[u64]) -> Option<BTreeMap<u64, String>> {
    let is_system = SYSTEM_FOLDERS.iter().any(|folder| module.path().starts_with(folder));
    if is_system || files::original(module, module.path()).is_err() {
        return None;
    }
    let bytes = files::map(module.path()).ok()?;
    let symbols = object::File::parse(&*bytes).ok()?.symbol_map();
    Some(offsets.iter().filter_map(|&offset| Some((offset, symbols.containing(offset)?.name().into()))).collect())
}

/// Saves the names in the trace. Only symbol tables are read, which is quick.
pub fn keep(stacks: &Stacks, folder: &Path) {
    let mut offsets = BTreeMap::<u32, Vec<u64>>::new();
    for Address { module, offset, .. } in stacks.addresses() {
        if let Some(module) = module {
            offsets.entry(module).or_default().push(offset);
        }
    }
    let named = offsets
        .iter()
        .filter_map(|(&index, offsets)| Some((stacks.module(index), symbols_at(stacks.module(index), offsets)?)));
    let names = HashMap::from_iter(named);
    let mut bytes = Vec::new();
    if !names.is_empty()
        && ciborium::into_writer(&names, &mut bytes).is_ok()
        && let Ok(file) = rustix::fs::open(
            folder.join(FILE),
            OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC,
            Mode::RUSR | Mode::WUSR,
        )
    {
        let _ = std::fs::File::from(file).write_all(&bytes);
    }
}
