//! Replays a trace's events with their call stacks, for the formats that write each event.

use std::io;
use std::rc::Rc;

use trace::read::{Event, Image};

use crate::View;
use crate::coverage::Coverage;
use crate::options::Options;
use crate::stacks::{Stack, Stacks};
use crate::symbols::{Frame, Symbols};
use crate::view::Warnings;

/// The stacks so far, and their symbols.
pub struct Names {
    pub stacks: Stacks,
    pub symbols: Symbols,
}

impl Names {
    /// A stack's frames, innermost first.
    pub fn frames(&mut self, stack: Stack) -> Vec<Rc<Frame>> {
        self.symbols.of_stack(&self.stacks, stack)
    }
}

/// Shows `visit` each event, and returns the warnings.
pub fn each_event(
    view: &View,
    options: &Options,
    mut visit: impl FnMut(&Image, &Event<'_>, &mut Names) -> io::Result<()>,
) -> io::Result<Vec<String>> {
    let mut names = Names { stacks: Stacks::default(), symbols: Symbols::new(&options.search, options.frames) };
    let mut coverage = Coverage::default();
    let Warnings { gaps, remarks } = view.replay(&options.search, &mut |event| {
        let image = &view.images()[event.image];
        names.stacks.observe(event);
        coverage.observe(image, &event.what);
        visit(image, event, &mut names)
    })?;
    Ok([gaps, remarks, coverage.warnings(view.images()), names.symbols.warnings].concat())
}
