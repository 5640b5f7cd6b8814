//! Reads any bytes as a trace, finished or growing, and writes a report of it.
//!
//! The first three bytes are the [`Choices`]. `layout` makes the trace's files of the rest, and `seeds` gives the fuzzer
//! inputs to start from that have every kind of record, message and chunk.

#![no_main]

mod layout;
mod seeds;

use std::io::{BufWriter, sink};
use std::path::Path;

use protocol::settings::Glob;
use report::formats::{FORMATS, Options};
use report::live::{Aggregator, epilogue};
use report::{Budget, Direction, Filter, Limits, Measure, ThreadFilter, View};
use tempfile::TempDir;
use trace::drain::{self, Scratch};
use trace::folder::Folder;
use trace::read::Tail;

/// What is done with the trace.
#[derive(Clone, Copy)]
struct Choices {
    /// An index into `FORMATS`. The two values after the last are a diff and the launcher's summary.
    format: u8,
    /// The bits below.
    flags: u8,
    /// The filter in the low four bits, and the measure in the high four.
    view: u8,
}

/// The rings are drained into chunks, and sealed.
const SEAL: u8 = 1;
/// The trace is followed and added up first, as by `--aggregate`.
const FOLLOW: u8 = 2;
const BUDGET: u8 = 4;
const STACKS: u8 = 8;
const TREE: u8 = 16;
const SUPPRESSIONS: u8 = 32;

impl Choices {
    fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    fn filter(self) -> Filter {
        let all = Filter::default();
        match self.view & 15 {
            1 => Filter { pids: vec![1], ..all },
            2 => Filter { ranks: vec![0], ..all },
            3 => Filter { thread: ThreadFilter::parse("1"), ..all },
            4 => Filter { from_ns: Some(100), ..all },
            5 => Filter { to_ns: Some(300), ..all },
            6 => Filter { functions: Glob::parse("*a*").into_iter().collect(), ..all },
            7 => Filter { thread: ThreadFilter::parse("worker*"), ..all },
            8 => Filter { limits: Limits { call_depth: 2, min_duration_ns: 20, ..Limits::default() }, ..all },
            _ => all,
        }
    }

    fn options(self) -> Options {
        let limit = self.has(BUDGET).then_some(0);
        let mut options = Options {
            budget: Budget {
                peak: limit,
                leaked: limit,
                lost: limit,
                resident: limit,
                growth: limit,
                warm_up_ns: None,
            },
            stacks: self.has(STACKS),
            tree: self.has(TREE).then_some(Direction::TopDown),
            by: usize::from(self.view >> 4).checked_sub(1).and_then(|index| Some(Measure::ALL.get(index)?.1)),
            ..Options::default()
        };
        if self.has(SUPPRESSIONS) {
            options.suppressions.add("leak:app\nleak:calloc").unwrap();
        }
        options
    }
}

fn seal_all(folder: &Folder) {
    let mut scratch = Scratch::boxed();
    for name in folder.live_images().unwrap() {
        let _ = drain::seal(&folder.image(name), &mut scratch);
    }
}

/// Follows the trace in two steps, with `between` in between, and stores the totals in it.
fn follow(folder: &Folder, between: impl FnOnce()) {
    let mut tail = Tail::new(folder.clone(), true);
    let mut aggregator = Aggregator::new(folder.for_totals().1);
    tail.poll(false, |images, event| aggregator.add(images, event));
    between();
    tail.poll(true, |images, event| {
        aggregator.add(images, event);
        report::formats::live::write(&images[event.image], event.tid, &event.what, &mut sink()).unwrap();
    });
    aggregator.store(&tail, true).unwrap();
}

fn report(path: &Path, choices: Choices) {
    let Ok(view) = View::open(path, choices.filter()) else { return };
    let options = choices.options();
    let mut out = BufWriter::new(Box::new(sink()) as _);
    match usize::from(choices.format) % (FORMATS.len() + 2) {
        index if index < FORMATS.len() => FORMATS[index].write(&view, None, &options, &mut out).written.unwrap(),
        index if index == FORMATS.len() => {
            let old = View::open(path, Filter { to_ns: Some(200), ..Filter::default() }).unwrap();
            for format in FORMATS.iter().filter(|format| format.can_compare()) {
                format.write(&view, Some(&old), &options, &mut out).written.unwrap();
            }
        }
        _ => _ = epilogue(&view, &options, choices.has(STACKS), None),
    }
}

libfuzzer_sys::fuzz_target!(init: seeds::write(), |input: &[u8]| {
    let [format, flags, view, ref files @ ..] = *input else { return };
    let choices = Choices { format, flags, view };
    let scratch = TempDir::new().unwrap();
    let folder = layout::write(scratch.path(), files).unwrap();
    let seal = || {
        if choices.has(SEAL) {
            seal_all(&folder);
        }
    };
    if choices.has(FOLLOW) { follow(&folder, seal) } else { seal() }
    report(folder.path(), choices);
});
