//! The names of the user's own functions, kept in the trace so that it can be compared after they are rebuilt.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use foldhash::HashMap;
use object::Object as _;
use rustix::fs::{Mode, OFlags};
use trace::message::Module;

use super::files;
use crate::stacks::Stacks;

const FILE: &str = "names";
/// What is in these is not the user's to rebuild.
const SYSTEM_FOLDERS: [&str; 5] = ["/usr/lib", "/usr/lib64", "/usr/bin", "/lib", "/lib64"];

/// For each module, the symbol at each address that is on a stack.
#[derive(Default)]
pub struct Names(HashMap<Module, BTreeMap<u64, String>>);

impl Names {
    /// Those that a trace has.
    pub fn read(folder: &Path) -> Self {
        Self(
            files::map(&folder.join(FILE))
                .ok()
                .and_then(|bytes| ciborium::from_reader(&*bytes).ok())
                .unwrap_or_default(),
        )
    }

    pub(super) fn has(&self, module: &Module) -> bool {
        self.0.contains_key(module)
    }

    pub(super) fn get(&self, module: &Module, offset: u64) -> Option<&str> {
        self.0.get(module)?.get(&offset).map(String::as_str)
    }
}

fn symbols_at(module: &Module, offsets: &[u64]) -> Option<BTreeMap<u64, String>> {
    (!SYSTEM_FOLDERS.iter().any(|folder| module.path().starts_with(folder))
        && files::original(module, module.path()).is_ok())
    .then_some(())?;
    let bytes = files::map(module.path()).ok()?;
    let symbols = object::File::parse(&*bytes).ok()?.symbol_map();
    Some(offsets.iter().filter_map(|&offset| Some((offset, symbols.containing(offset)?.name().into()))).collect())
}

/// Writes the file. Only symbol tables are read, which is quick.
pub fn keep(stacks: &Stacks, folder: &Path) {
    let mut offsets = BTreeMap::<u32, Vec<u64>>::new();
    stacks
        .addresses()
        .for_each(|address| _ = address.module.map(|module| offsets.entry(module).or_default().push(address.offset)));
    let named = offsets
        .iter()
        .filter_map(|(&index, offsets)| Some((stacks.module(index), symbols_at(stacks.module(index), offsets)?)));
    let (names, mut bytes) = (HashMap::from_iter(named), Vec::new());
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
