//! Names the functions at an address.
//!
//! `files` finds the files that have the names, with the help of `debuginfod`. `module` reads their DWARF, and `table` their
//! symbols. `kept` saves names in the trace, and `advice` says how to obtain missing ones. `runtime` tells the user's
//! code from the language's. `shown` chooses among a stack's frames, and `source` reads their lines.
//! `variables` names the variable at an address, and `declarations` its line and its fields.

mod advice;
mod debuginfod;
mod declarations;
mod files;
pub mod kept;
mod module;
mod runtime;
mod shown;
mod source;
mod table;
mod variables;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use protocol::symbols::{demangle, perf_map};
use serde::Serialize;
use trace::message::Module;

pub use self::debuginfod::Debuginfod;
pub use self::declarations::{Declaration, declarations};
pub use self::files::Search;
use self::kept::Kept;
use self::module::{ModuleNames, RawFrame};
pub use self::runtime::is_kept_by_runtime;
pub use self::shown::{Frames, Outline, Purpose};
pub use self::source::SourceFiles;
pub use self::variables::Variables;
use crate::python::{self, Code, Origin};
use crate::stacks::{Address, CallSite, Stacks};

/// One function on a stack, inlined or not.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Frame {
    /// The demangled name. Without a symbol it is `MODULE+0xOFFSET`, or the address.
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// `python`, or nothing for a native frame.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub language: Option<&'static str>,
    /// The file name of its program or library.
    #[serde(skip)]
    pub module: Option<String>,
    #[serde(skip)]
    pub module_path: Option<String>,
    /// Whether it belongs to the C, C++ or Rust runtime, or to a Python library.
    #[serde(skip)]
    pub is_runtime: bool,
}

impl Frame {
    /// Stands for the outer frames that a stack lacks.
    pub fn truncated() -> Self {
        Self { function: "[truncated]".into(), is_runtime: true, ..Self::default() }
    }

    fn of_native(RawFrame { symbol, file, line }: RawFrame, module: Option<&Module>, offset: u64) -> Self {
        let is_generated = module.is_none_or(perf_map::is_map);
        let Some(module) = module.filter(|_| symbol.is_some() || !is_generated) else {
            return Self { function: format!("{offset:#x}"), is_runtime: true, ..Self::default() };
        };
        let module_name = module.path().file_name().unwrap_or_default().to_string_lossy();
        // glibc's debug information calls a function by the alias that libc itself uses.
        let symbol = symbol.as_deref().map(|symbol| symbol.trim_start_matches("__GI_"));
        let function = match symbol {
            Some(symbol) => demangle::readable(symbol),
            None => format!("{module_name}+{offset:#x}"),
        };
        let is_runtime = runtime::has_module(module)
            || runtime::has_function(symbol.unwrap_or_default(), &function, file.as_deref())
            || is_generated && runtime::has_generated(&function);
        let module_path = Some(module.path().display().to_string());
        Self { function, file, line, language: None, module: Some(module_name.into()), module_path, is_runtime }
    }

    fn of_python(code: &Code, line: u64) -> Self {
        Self {
            function: code.function.clone(),
            file: Some(code.file.clone()),
            line: u32::try_from(line).ok().filter(|&line| line != 0),
            language: Some("python"),
            is_runtime: code.origin != Origin::Own,
            ..Self::default()
        }
    }

    /// Whether it is Python's, and not native.
    pub fn is_python(&self) -> bool {
        self.language.is_some()
    }

    /// Its name in a tree or a flame graph. That of a Python frame has its line, since one name may be in many files.
    pub fn label(&self) -> Cow<'_, str> {
        let Some(file) = self.file.as_ref().filter(|_| self.is_python()) else { return (&self.function).into() };
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        // A package's own file is told from the others by its folder.
        let start = file.rmatch_indices('/').nth(file.ends_with("/__init__.py").into()).map_or(0, |(at, _)| at + 1);
        format!("{} ({}{line})", self.function, &file[start..]).into()
    }
}

/// Something that is worked out once for each frame of one [`Symbols`].
pub struct ByFrame<T>(HashMap<*const Frame, (Rc<Frame>, T)>);

impl<T> Default for ByFrame<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> ByFrame<T> {
    #[inline]
    pub fn get(&mut self, frame: &Rc<Frame>, make: impl FnOnce(&Frame) -> T) -> &T {
        // Holding the frame keeps another from getting its address.
        &self.0.entry(Rc::as_ptr(frame)).or_insert_with(|| (Rc::clone(frame), make(frame))).1
    }
}

/// Whether the function that the others at an address are inlined into has a name.
fn has_name(frames: &[RawFrame]) -> bool {
    frames.last().is_some_and(|outermost| outermost.symbol.is_some())
}

/// A cache of frames. It reads a module's file when an address in it is first looked up.
#[derive(Default)]
pub struct Symbols {
    search: Search,
    pub(crate) shown: Frames,
    kept: OnceCell<Kept>,
    modules: HashMap<Module, ModuleNames>,
    /// The modules in which an address has lacked a name.
    explained: HashSet<Module>,
    /// By call site. Those that have not been looked up have none.
    frames: Vec<Vec<Rc<Frame>>>,
    /// The frames that stand for a stack's outer part, by name.
    roots: HashMap<&'static str, Rc<Frame>>,
    own_extensions: HashMap<CallSite, bool>,
    /// Why some modules have no names.
    pub warnings: Vec<String>,
}

impl Symbols {
    /// Looks for modules' files as `search` says.
    pub fn new(search: &Search, shown: Frames) -> Self {
        Self { search: search.clone(), shown, ..Self::default() }
    }

    /// The frames at a call site, innermost first. There is at least one.
    #[inline]
    pub fn frames(&mut self, stacks: &Stacks, site: CallSite) -> &[Rc<Frame>] {
        let index = site.0 as usize;
        if self.frames.get(index).is_none_or(Vec::is_empty) {
            self.frames.resize_with(self.frames.len().max(index + 1), Vec::new);
            self.frames[index] = self.find_frames(stacks, site).into_iter().map(Rc::new).collect();
        }
        &self.frames[index]
    }

    #[cold]
    fn find_frames(&mut self, stacks: &Stacks, site: CallSite) -> Vec<Frame> {
        let Address { module, offset, .. } = stacks.address(site);
        match (stacks.code(site), module.map(|index| stacks.module(index))) {
            (Some(code), _) => vec![Frame::of_python(code, offset)],
            (None, None) if stacks.is_cut(site) => vec![Frame::truncated()],
            (None, None) => self.look_up(None, offset),
            (None, Some(module)) => {
                let raw = self.raw_frames(module, offset);
                if !has_name(&raw) {
                    self.explain_missing_name(stacks, module);
                }
                raw.into_iter().map(|raw| Frame::of_native(raw, Some(module), offset)).collect()
            }
        }
    }

    /// All the frames at these sites, in order.
    pub fn of_sites(&mut self, stacks: &Stacks, sites: &[CallSite]) -> Vec<Rc<Frame>> {
        let mut frames = Vec::with_capacity(sites.len() + 1);
        sites.iter().for_each(|&site| frames.extend_from_slice(self.frames(stacks, site)));
        frames
    }

    /// Whether the user's own code is at a call site. This does not read the runtime's libraries.
    pub fn is_own(&mut self, stacks: &Stacks, site: CallSite) -> bool {
        let in_runtime = stacks.address(site).module.is_some_and(|index| runtime::has_module(stacks.module(index)));
        !in_runtime && self.frames(stacks, site).iter().any(|frame| !frame.is_runtime)
    }

    fn names_of(&mut self, module: &Module) -> &ModuleNames {
        if !self.modules.contains_key(module) {
            let mut names = ModuleNames::load(&self.search, module, true);
            self.warnings.append(&mut names.warnings);
            self.modules.insert(module.clone(), names);
        }
        &self.modules[module]
    }

    fn kept(&self) -> &Kept {
        self.kept.get_or_init(|| Kept::read(&self.search.traces))
    }

    /// The frames at an address, from the module's files or from the trace, whichever knows more.
    fn raw_frames(&mut self, module: &Module, offset: u64) -> Vec<RawFrame> {
        let has_line = |frames: &[RawFrame]| frames.iter().any(|frame| frame.line.is_some());
        match self.kept().get(module, offset) {
            // By now, the file at a perf map's path may be another process's.
            Some(kept) if has_line(&kept) || perf_map::is_map(module) => kept,
            kept => {
                let symbol = kept.as_ref().and_then(|frames| frames.last()?.symbol.clone());
                let found = self.names_of(module).frames(offset, symbol);
                kept.filter(|_| !has_name(&found)).unwrap_or(found)
            }
        }
    }

    /// Warns, once for each module, that an address in it has no name.
    fn explain_missing_name(&mut self, stacks: &Stacks, module: &Module) {
        if !self.explained.insert(module.clone()) {
            return;
        }
        let was_there = self.kept().has(module);
        // Reports fold the frames of these away, and nearly every system has them stripped.
        let is_folded = runtime::has_module(module) || stacks.has_any_python() && python::has_module(module);
        let names = self.names_of(module);
        let warning = match &names.why_missing {
            why if perf_map::is_map(module) => {
                (why.is_some() && !was_there).then(|| advice::for_generated_code(stacks))
            }
            Some(why) if !was_there => Some(advice::for_missing_file(module, why)),
            _ if is_folded || names.table().is_full || !module.path().is_absolute() => None,
            _ => Some(advice::for_stripped_file(module)),
        };
        self.warnings.extend(warning.filter(|warning| !self.warnings.contains(warning)));
    }

    /// The frames at an address in a module's file, or at a bare one.
    pub fn look_up(&mut self, module: Option<&Module>, offset: u64) -> Vec<Frame> {
        let raw = module.map_or_else(|| vec![RawFrame::default()], |module| self.raw_frames(module, offset));
        raw.into_iter().map(|raw| Frame::of_native(raw, module, offset)).collect()
    }
}
