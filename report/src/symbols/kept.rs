//! The names that a trace keeps for the addresses on its stacks, so that it can be read when its modules are gone.
//!
//! A launcher keeps the symbols, which is quick. Packing keeps whole frames, with inlined functions and lines.

use std::collections::BTreeMap;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use trace::folder::{FRAMES, Folder, NAMES};
use trace::message::Module;

use super::files::{self, Search};
use super::module::{ModuleNames, RawFrame};
use super::{Frames, Symbols};
use crate::stacks::{Address, Stacks};

/// Packed frames that would take more than this are taken to be damaged.
const MAX_FRAMES_BYTES: u64 = 4 << 30;

/// Something for each address of each module.
type ByAddress<T> = HashMap<Module, BTreeMap<u64, T>>;

#[derive(Default)]
pub struct Kept {
    symbols: ByAddress<String>,
    frames: ByAddress<Vec<RawFrame>>,
}

fn merge<T>(into: &mut ByAddress<T>, more: Option<ByAddress<T>>) {
    more.into_iter().flatten().for_each(|(module, values)| into.entry(module).or_default().extend(values));
}

impl Kept {
    /// Reads what these traces keep.
    pub fn read(traces: &[PathBuf]) -> Self {
        let mut kept = Self::default();
        for trace in traces {
            for part in Folder::new(trace).iter().flat_map(Folder::parts) {
                let file = files::map(&part.path().join(NAMES)).ok();
                merge(&mut kept.symbols, file.and_then(|bytes| ciborium::from_reader(&*bytes).ok()));
            }
            let unpack =
                |bytes: &[u8]| ciborium::from_reader(BufReader::new(GzDecoder::new(bytes).take(MAX_FRAMES_BYTES)));
            merge(&mut kept.frames, files::map(&trace.join(FRAMES)).ok().and_then(|bytes| unpack(&bytes).ok()));
        }
        kept
    }

    /// Whether the module's file was there when the names were kept.
    pub fn has(&self, module: &Module) -> bool {
        self.symbols.contains_key(module) || self.frames.contains_key(module)
    }

    /// The frames at an address, if they have a name.
    pub fn get(&self, module: &Module, offset: u64) -> Option<Vec<RawFrame>> {
        let packed = || self.frames.get(module)?.get(&offset).filter(|frames| !frames.is_empty()).cloned();
        let symbol = || Some(self.symbols.get(module)?.get(&offset)?.clone());
        packed().or_else(|| Some(vec![RawFrame { symbol: Some(symbol()?), ..RawFrame::default() }]))
    }
}

fn offsets_by_module(stacks: &Stacks) -> impl Iterator<Item = (&Module, Vec<u64>)> {
    let mut offsets = BTreeMap::<u32, Vec<u64>>::new();
    for Address { module, offset, .. } in stacks.addresses() {
        if let Some(module) = module {
            offsets.entry(module).or_default().push(offset);
        }
    }
    offsets.into_iter().map(|(index, offsets)| (stacks.module(index), offsets))
}

/// Replaces a file of the trace at once, so that a reader gets the old one or the new one.
fn replace(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    trace::file::check_size_limit(|| Ok(bytes.len() as u64))?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    Ok(file.persist(folder.join(name)).map(drop)?)
}

/// Saves the symbols in the trace. Only symbol tables are read, two at a time.
pub fn keep(stacks: &Stacks, search: &Search, folder: &Path) {
    let symbols_at = |(module, mut offsets): (&Module, Vec<u64>)| {
        let names = Some(ModuleNames::load(search, module, false)).filter(|names| names.why_missing.is_none())?;
        offsets.sort_unstable();
        Some((module.clone(), names.into_symbols(&offsets).collect()))
    };
    let modules = Mutex::new(Vec::from_iter(offsets_by_module(stacks)).into_iter());
    let work = || Vec::from_iter(std::iter::from_fn(|| modules.lock().ok()?.next()).filter_map(symbols_at));
    let symbols: ByAddress<String> = std::thread::scope(|scope| {
        let helper = scope.spawn(work);
        work().into_iter().chain(helper.join().expect("reading symbols does not panic")).collect()
    });
    let mut bytes = Vec::new();
    if !symbols.is_empty() && ciborium::into_writer(&symbols, &mut bytes).is_ok() {
        let _ = replace(folder, NAMES, &bytes);
    }
}

/// Saves the frames in the trace, and returns the warnings about those that have no names.
pub fn pack(stacks: &Stacks, search: &Search, folder: &Path) -> io::Result<Vec<String>> {
    let mut symbols = Symbols::new(search, Frames::Mixed);
    let mut packed = ByAddress::default();
    for (module, offsets) in offsets_by_module(stacks) {
        for offset in offsets {
            let frames = symbols.raw_frames(module, offset);
            if super::has_name(&frames) {
                packed.entry(module.clone()).or_default().insert(offset, frames);
            } else {
                symbols.explain_missing_name(stacks, module);
            }
        }
    }
    let mut out = BufWriter::new(GzEncoder::new(Vec::new(), flate2::Compression::default()));
    ciborium::into_writer(&packed, &mut out).map_err(io::Error::other)?;
    replace(folder, FRAMES, &out.into_inner()?.finish()?)?;
    Ok(symbols.warnings)
}
