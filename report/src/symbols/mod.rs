//! Names the functions at an address.
//!
//! `files` finds the files that have the names, `kept` saves a few names in the trace, and `runtime` tells the user's
//! code from the language's.

mod files;
pub mod kept;
mod runtime;

use std::borrow::Cow;
use std::rc::Rc;

use addr2line::Loader;
use foldhash::HashMap;
use serde::Serialize;
use trace::message::Module;

pub use self::files::Search;
pub use self::runtime::is_kept_by_runtime;
use crate::stacks::{Address, CallSite, Stack, Stacks};

/// One function on a stack, inlined or not.
#[derive(Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Frame {
    /// The demangled name. Without a symbol it is `MODULE+0xOFFSET`, or the address.
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The file name of its program or library.
    #[serde(skip)]
    pub module: Option<String>,
    #[serde(skip)]
    pub module_path: Option<String>,
    /// Whether it belongs to the C, C++ or Rust runtime.
    #[serde(skip)]
    pub is_runtime: bool,
}

fn demangle(symbol: &str) -> String {
    // glibc's debug information calls a function by the alias that libc itself uses.
    addr2line::demangle_auto(symbol.trim_start_matches("__GI_").into(), None).into_owned()
}

/// A cache of frames. It reads a module's file when an address in it is first looked up.
#[derive(Default)]
pub struct Symbols {
    search: Search,
    /// The names that the trace keeps, for modules whose files are gone.
    pub kept: kept::Names,
    loaders: HashMap<Module, Option<Loader>>,
    frames: HashMap<CallSite, Vec<Rc<Frame>>>,
    /// Why some modules have no names.
    pub warnings: Vec<String>,
}

impl Symbols {
    /// Looks for modules' files as `search` says.
    pub fn new(search: &Search) -> Self {
        Self { search: search.clone(), ..Self::default() }
    }

    /// The frames at a call site, innermost first. There is at least one.
    pub fn frames(&mut self, stacks: &Stacks, site: CallSite) -> &[Rc<Frame>] {
        if !self.frames.contains_key(&site) {
            let Address { module, offset } = stacks.address(site);
            let frames = self.look_up(module.map(|index| stacks.module(index)), offset);
            self.frames.insert(site, frames.into_iter().map(Rc::new).collect());
        }
        &self.frames[&site]
    }

    /// All the frames of a stack, innermost first.
    pub fn of_stack(&mut self, stacks: &Stacks, stack: Stack) -> Vec<Rc<Frame>> {
        let mut frames = Vec::new();
        stacks.sites(stack).iter().for_each(|&site| frames.extend_from_slice(self.frames(stacks, site)));
        frames
    }

    /// Whether the user's own code is at a call site. This does not read the runtime's libraries.
    pub fn is_own(&mut self, stacks: &Stacks, site: CallSite) -> bool {
        let in_runtime = stacks.address(site).module.is_some_and(|index| runtime::has_module(stacks.module(index)));
        !in_runtime && self.frames(stacks, site).iter().any(|frame| !frame.is_runtime)
    }

    /// The frames at an address in a module's file, or at a bare one.
    pub fn look_up(&mut self, module: Option<&Module>, offset: u64) -> Vec<Frame> {
        let Some(module) = module else {
            let function = format!("{offset:#x}");
            return vec![Frame {
                function,
                file: None,
                line: None,
                module: None,
                module_path: None,
                is_runtime: false,
            }];
        };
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
