//! Names the call stacks of one image's events.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use agent::Frame;
use report::Symbols;
use trace::message::Module;
use trace::read::What;
use trace::record::{StackId, TRUNCATED};

/// The frames at one call site: more than one where a function was inlined.
type Frames = Arc<[Frame]>;

/// An image's modules and stacks, as of its latest event.
#[derive(Default)]
pub struct ImageStacks {
    /// By their first address.
    modules: BTreeMap<u64, Module>,
    /// The perf map, which stands for all code that is in no module.
    generated: Option<Module>,
    stacks: HashMap<StackId, Vec<Frames>>,
    /// By address, for those that have been looked up.
    frames: HashMap<u64, Frames>,
    /// A frame without a line for each piece of Python code, by its number.
    codes: HashMap<u32, Frame>,
    python_stacks: HashMap<u32, Vec<Frames>>,
}

impl ImageStacks {
    /// Takes note of an event, and returns its stack. That is empty for the kinds of event that have none.
    pub fn observe(&mut self, what: &What<'_>, symbols: &mut Symbols) -> Vec<Frame> {
        match *what {
            What::Alloc { stack, .. }
            | What::AllocFailed { stack, .. }
            | What::Map { stack, .. }
            | What::Gpu { stack, .. } => {
                return self.stacks.get(&stack).map(|sites| sites.concat()).unwrap_or_default();
            }
            What::Load(module) => {
                self.modules.insert(module.start, module.clone());
                self.frames.clear();
            }
            What::Unload(module) => {
                self.modules.remove(&module.start);
                self.frames.clear();
            }
            What::PerfMap(map) => self.generated = Some(map.clone()),
            What::Stack { id, frames: addresses } => {
                let addresses = addresses.strip_suffix(&[TRUNCATED]).unwrap_or(addresses);
                let site = |&address: &u64| {
                    self.frames
                        .entry(address)
                        .or_insert_with(|| look_up(&self.modules, self.generated.as_ref(), address, symbols))
                        .clone()
                };
                self.stacks.insert(id, addresses.iter().map(site).collect());
            }
            What::Code(code) => {
                let mut frame = Frame::default();
                frame.function = Some(code.name.as_str().into());
                frame.file = Some(Path::new(OsStr::from_bytes(&code.file)).into());
                self.codes.insert(code.number, frame);
            }
            What::PythonStack { number, frames } => {
                let site = |&word: &u64| {
                    let trace::python::Frame { code, line } = trace::python::Frame::from_word(word);
                    let mut frame = self.codes.get(&code)?.clone();
                    frame.line = Some(line).filter(|&line| line != 0);
                    Some([frame].into())
                };
                self.python_stacks.insert(number, frames.iter().filter_map(site).collect());
            }
            What::MixedStack { id, stack } => {
                let native = self.stacks.get(&stack.native).map_or(&[][..], Vec::as_slice);
                let python = self.python_stacks.get(&stack.python).map_or(&[][..], Vec::as_slice);
                self.stacks.insert(id, stack.interleave(native, python));
            }
            _ => {}
        }
        Vec::new()
    }
}

/// The frames at an address, innermost first.
fn look_up(modules: &BTreeMap<u64, Module>, generated: Option<&Module>, address: u64, symbols: &mut Symbols) -> Frames {
    let module = modules.range(..=address).next_back().map(|(_, module)| module).filter(|module| address < module.end);
    let offset = address.wrapping_sub(module.map_or(0, |module| module.bias));
    // Without its addresses, a file is the same module in every process, and is read only once.
    let file = module.map(|module| Module { bias: 0, start: 0, end: 0, ..module.clone() });
    let placeholder = format!("{offset:#x}");
    let found = symbols.look_up(file.as_ref().or(generated), offset).into_iter().map(|found| {
        let mut frame = Frame::default();
        frame.address = address as usize;
        // A report shows a function without a symbol by its offset.
        frame.function = (!found.function.ends_with(&placeholder)).then(|| found.function.into());
        frame.file = found.file.map(|file| Arc::from(Path::new(&file)));
        frame.line = found.line;
        frame
    });
    found.collect()
}
