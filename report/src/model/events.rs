//! Replays a trace's events with their call stacks, for the formats that write each event.

use std::io;
use std::rc::Rc;

use foldhash::HashMap;
use trace::read::{Event, Image, What};

use crate::View;
use crate::coverage::Coverage;
use crate::options::Options;
use crate::stacks::{Stack, Stacks};
use crate::symbols::{Frame, Symbols};
use crate::view::Warnings;

/// The stacks so far with their symbols, and what threads are called.
pub struct Names {
    pub stacks: Stacks,
    pub symbols: Symbols,
    /// By image and thread ID.
    threads: HashMap<(usize, u32), String>,
}

impl Names {
    /// The name that an event's thread has been given by then.
    pub fn thread(&self, event: &Event<'_>) -> Option<&str> {
        self.threads.get(&(event.image, event.tid)).map(String::as_str)
    }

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
    let symbols = Symbols::new(&options.search, options.frames);
    let mut names = Names { stacks: Stacks::default(), symbols, threads: HashMap::default() };
    let mut coverage = Coverage::default();
    let Warnings { gaps, remarks } = view.replay(&options.search, &mut |event| {
        let image = &view.images()[event.image];
        names.stacks.observe(event);
        if let What::ThreadName(named) = event.what {
            names.threads.insert((event.image, named.tid), named.name.clone());
        }
        coverage.observe(image, &event.what);
        visit(image, event, &mut names)
    })?;
    Ok([gaps, remarks, coverage.warnings(view.images()), names.symbols.warnings].concat())
}
