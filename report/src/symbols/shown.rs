//! Chooses which of a stack's frames a report shows, and which one it blames.

use std::borrow::Cow;
use std::rc::Rc;

use super::{Frame, Symbols, runtime};
use crate::python::{self, Origin};
use crate::stacks::{CallSite, Stack, Stacks};

/// Which frames a stack shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Frames {
    /// Python's among the native ones, without those of the interpreter's evaluation loop.
    #[default]
    Mixed,
    /// Python's alone.
    Python,
    /// The native ones alone.
    Native,
}

impl Frames {
    /// Each, with its name for `--frames`.
    pub const ALL: [(&str, Self); 3] = [("mixed", Self::Mixed), ("python", Self::Python), ("native", Self::Native)];
}

/// A stack without the native frames that only carry out its Python frames.
pub struct Outline<'a> {
    pub sites: Cow<'a, [CallSite]>,
    /// The index of the site to blame: the user's innermost Python line, or without Python their innermost function.
    pub lead: usize,
    pub has_python: bool,
    /// Whether it lacks outer frames.
    pub is_truncated: bool,
}

/// What a stack of a Python program is busy with.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// The program's work. So is every stack of a program that has no Python.
    Work,
    /// A line of the user's own module, which runs because that is being imported.
    OwnImport,
    /// Loading a module, or running a library's.
    Import,
    /// The interpreter runs no Python code: it is starting, or shutting down.
    Interpreter,
}

impl Purpose {
    pub fn is_import(self) -> bool {
        matches!(self, Self::OwnImport | Self::Import)
    }

    /// What to call all such stacks together, if they are of no use one by one.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Work | Self::OwnImport => None,
            Self::Import => Some("importing modules"),
            Self::Interpreter => Some("the interpreter itself"),
        }
    }
}

fn is_evaluation_loop(frame: &Frame) -> bool {
    !frame.is_python()
        && ["_PyEval_EvalFrame", "_PyEval_Vector", "_TAIL_CALL_"].iter().any(|start| frame.function.starts_with(start))
}

impl Symbols {
    fn shows_python(&self, stacks: &Stacks, stack: Stack) -> bool {
        self.shown != Frames::Native && stacks.has_python(stack)
    }

    /// The call sites of a stack that are shown, innermost first.
    pub fn shown_sites<'a>(&self, stacks: &'a Stacks, stack: Stack) -> Cow<'a, [CallSite]> {
        let sites = stacks.sites(stack);
        if self.shown != Frames::Python && !stacks.has_python(stack) {
            return sites.into();
        }
        let mut was_python = false;
        let is_shown = |&site: &CallSite| {
            let is_python = stacks.code(site).is_some();
            // The frame that follows Python's is that of the loop which runs them, whether or not it has a name.
            let is_loop = std::mem::replace(&mut was_python, is_python) && !is_python;
            match self.shown {
                Frames::Mixed => !is_loop,
                Frames::Python => is_python,
                Frames::Native => !is_python,
            }
        };
        sites.iter().copied().filter(is_shown).collect()
    }

    /// The frames of a stack that are shown, innermost first.
    pub fn of_stack(&mut self, stacks: &Stacks, stack: Stack) -> Vec<Rc<Frame>> {
        let mut frames = self.of_sites(stacks, &self.shown_sites(stacks, stack));
        if self.shows_python(stacks, stack) {
            frames.retain(|frame| !is_evaluation_loop(frame));
        }
        frames
    }

    /// The site that stands for the outer frames which a stack lacks, of the kinds that are shown.
    pub fn cut(&self, stacks: &Stacks, stack: Stack) -> Option<CallSite> {
        stacks.cut(stack, self.shown != Frames::Python, self.shown != Frames::Native)
    }

    /// [`Self::of_stack`], and then `[truncated]` if the stack lacks outer frames.
    pub fn of_stack_to_root(&mut self, stacks: &Stacks, stack: Stack) -> Vec<Rc<Frame>> {
        let mut frames = self.of_stack(stacks, stack);
        frames.extend(self.of_sites(stacks, self.cut(stacks, stack).as_slice()));
        frames
    }

    /// Whether a native site of a stack with Python frames is in the user's own program or extension. This does not read
    /// the files of the interpreter and its packages.
    fn is_own_extension(&mut self, stacks: &Stacks, site: CallSite) -> bool {
        if let Some(&known) = self.own_extensions.get(&site) {
            return known;
        }
        let module = stacks.address(site).module.map(|index| stacks.module(index));
        let is_own =
            module.filter(|module| !runtime::has_module(module) && !python::has_module(module)).is_some_and(|module| {
                let is_installed = module.path().iter().any(|folder| folder == "lib" || folder == "lib64");
                self.frames(stacks, site)
                    .iter()
                    .any(|frame| !frame.is_runtime && (frame.file.is_some() || !is_installed))
            });
        self.own_extensions.insert(site, is_own);
        is_own
    }

    /// What a report for people shows of a stack.
    pub fn outline<'a>(&mut self, stacks: &'a Stacks, stack: Stack) -> Outline<'a> {
        let sites = self.shown_sites(stacks, stack);
        if !self.shows_python(stacks, stack) {
            let lead = sites.iter().position(|&site| self.is_own(stacks, site)).unwrap_or(0);
            return Outline { sites, lead, has_python: false, is_truncated: self.cut(stacks, stack).is_some() };
        }
        let is_kept = |&site: &CallSite| stacks.code(site).is_some() || self.is_own_extension(stacks, site);
        let sites = Vec::from_iter(sites.iter().copied().filter(is_kept));
        let origins = sites.iter().enumerate().filter_map(|(index, &site)| Some((index, stacks.code(site)?.origin)));
        let (indices, origins): (Vec<_>, Vec<_>) = origins.unzip();
        Outline {
            sites: sites.into(),
            lead: python::lead(&origins).map_or(0, |lead| indices[lead]),
            has_python: true,
            is_truncated: stacks.cut(stack, false, true).is_some(),
        }
    }

    /// What a stack is busy with, as far as the frames that are shown tell.
    pub fn purpose(&self, stacks: &Stacks, stack: Stack) -> Purpose {
        if self.shown == Frames::Native || !stacks.has_any_python() {
            return Purpose::Work;
        }
        let sites = stacks.sites(stack);
        if !stacks.has_python(stack) {
            let mut modules = sites.iter().filter_map(|&site| Some(stacks.module(stacks.address(site).module?)));
            let is_interpreters =
                modules.find(|module| !runtime::has_module(module)).is_some_and(python::is_interpreter);
            return if is_interpreters { Purpose::Interpreter } else { Purpose::Work };
        }
        let mut origins = sites.iter().filter_map(|&site| Some(stacks.code(site)?.origin));
        match origins.find(|origin| matches!(origin, Origin::Own | Origin::Importer)) {
            Some(Origin::Importer) => Purpose::Import,
            _ if origins.any(|origin| origin == Origin::Importer) => Purpose::OwnImport,
            _ => Purpose::Work,
        }
    }

    /// The frame that a report names for a stack, if it has any.
    pub fn blamed_frame(&mut self, stacks: &Stacks, stack: Stack) -> Option<Rc<Frame>> {
        let Outline { sites, lead, .. } = self.outline(stacks, stack);
        let frames = self.frames(stacks, *sites.get(lead)?);
        frames.iter().find(|frame| !frame.is_runtime).or(frames.first()).cloned()
    }

    /// The frames for a tree or a flame graph, innermost first. They end at the user's outermost, or at the stack's purpose
    /// if that has a name, or at `[truncated]`.
    pub fn path(&mut self, stacks: &Stacks, stack: Stack) -> Vec<Rc<Frame>> {
        let purpose = self.purpose(stacks, stack);
        let outline = (purpose != Purpose::Interpreter).then(|| self.outline(stacks, stack));
        let is_truncated = outline.as_ref().is_some_and(|outline| outline.is_truncated);
        let mut sites = outline.map(|outline| outline.sites.into_owned()).unwrap_or_default();
        sites.retain(|&site| stacks.code(site).is_none_or(|code| code.origin != Origin::Importer));
        let mut frames = self.of_sites(stacks, &sites);
        if let Some(outermost) = frames.iter().rposition(|frame| !frame.is_runtime) {
            frames.truncate(outermost + 1);
        }
        let root = match purpose.name() {
            Some(name) => self.roots.entry(name).or_insert_with(|| {
                Frame { function: format!("({name})"), is_runtime: true, ..Frame::default() }.into()
            }),
            None if is_truncated => self.roots.entry("truncated").or_insert_with(|| Frame::truncated().into()),
            None => return frames,
        };
        frames.push(Rc::clone(root));
        frames
    }
}
