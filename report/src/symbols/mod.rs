//! Names the functions at an address.
//!
//! `files` finds the files that have the names, `kept` saves a few names in the trace, and `runtime` tells the user's
//! code from the language's. `shown` chooses among a stack's frames, and `source` reads their lines.

mod files;
pub mod kept;
mod runtime;
mod shown;
mod source;

use std::borrow::Cow;
use std::rc::Rc;

use addr2line::Loader;
use foldhash::HashMap;
use serde::Serialize;
use trace::message::Module;

pub use self::files::Search;
pub use self::runtime::is_kept_by_runtime;
pub use self::shown::{Frames, Outline, Purpose};
pub use self::source::SourceFiles;
use crate::python::{Code, Origin};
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

fn demangle(symbol: &str) -> String {
    // glibc's debug information calls a function by the alias that libc itself uses.
    addr2line::demangle_auto(symbol.trim_start_matches("__GI_").into(), None).into_owned()
}

/// A cache of frames. It reads a module's file when an address in it is first looked up.
#[derive(Default)]
pub struct Symbols {
    search: Search,
    shown: Frames,
    /// The names that the trace keeps, for modules whose files are gone.
    pub kept: kept::Names,
    loaders: HashMap<Module, Option<Loader>>,
    frames: HashMap<CallSite, Vec<Rc<Frame>>>,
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
    pub fn frames(&mut self, stacks: &Stacks, site: CallSite) -> &[Rc<Frame>] {
        if !self.frames.contains_key(&site) {
            let Address { module, offset, .. } = stacks.address(site);
            let frames = match stacks.code(site) {
                Some(code) => vec![Frame::of_python(code, offset)],
                None => self.look_up(module.map(|index| stacks.module(index)), offset),
            };
            self.frames.insert(site, frames.into_iter().map(Rc::new).collect());
        }
        &self.frames[&site]
    }

    /// All the frames at these sites, in order.
    pub fn of_sites(&mut self, stacks: &Stacks, sites: &[CallSite]) -> Vec<Rc<Frame>> {
        let mut frames = Vec::new();
        sites.iter().for_each(|&site| frames.extend_from_slice(self.frames(stacks, site)));
        frames
    }

    /// Whether the user's own code is at a call site. This does not read the runtime's libraries.
    pub fn is_own(&mut self, stacks: &Stacks, site: CallSite) -> bool {
        let in_runtime = stacks.address(site).module.is_some_and(|index| runtime::has_module(stacks.module(index)));
        !in_runtime && self.frames(stacks, site).iter().any(|frame| !frame.is_runtime)
    }

    /// The frames at an address in a module's file, or at a bare one.
    pub fn look_up(&mut self, module: Option<&Module>, offset: u64) -> Vec<Frame> {
        let Some(module) = module else { return vec![Frame { function: format!("{offset:#x}"), ..Frame::default() }] };
        let module_name = module.path().file_name().unwrap_or_default().to_string_lossy();
        let frame = |symbol: Option<Cow<'_, str>>, location: Option<addr2line::Location<'_>>| {
            let function = symbol.as_deref().map(demangle);
            let function = function.unwrap_or_else(|| format!("{module_name}+{offset:#x}"));
            let (file, line) = location.map_or((None, None), |location| (location.file, location.line));
            let is_runtime =
                runtime::has_module(module) || runtime::has_function(&symbol.unwrap_or_default(), &function, file);
            let module_path = Some(module.path().display().to_string());
            Frame {
                function,
                file: file.map(Into::into),
                line,
                language: None,
                module: Some(module_name.to_string()),
                module_path,
                is_runtime,
            }
        };
        let loader = self.loaders.entry(module.clone()).or_insert_with(|| {
            let warn = |why: &String| {
                self.warnings.extend(
                    (!self.kept.has(module)).then(|| format!("no names for {}: {why}", module.path().display())),
                )
            };
            module.path().is_absolute().then(|| self.search.load(module).inspect_err(warn).ok())?
        });
        let Some(loader) = loader else { return vec![frame(self.kept.get(module, offset).map(Into::into), None)] };
        let mut found = Vec::new();
        if let Ok(mut frames) = loader.find_frames(offset) {
            while let Ok(Some(next)) = frames.next() {
                let name = next.function.and_then(|function| Some(function.raw_name().ok()?.into_owned()));
                found.push((name, next.location));
            }
        }
        // The symbol table has the qualified name of a C++ function that is local to its file.
        let (name, location) = found.pop().unwrap_or_default();
        let symbol = loader.find_symbol(offset).filter(|symbol| name.is_none() || symbol.starts_with("_Z"));
        let name = name.clone().filter(|name| name.starts_with("_Z")).or(symbol.map(Into::into)).or(name);
        found.push((name, location));
        found.into_iter().map(|(name, location)| frame(name.map(Cow::Owned), location)).collect()
    }
}
