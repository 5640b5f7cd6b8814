//! The output formats. Adding one is a file, and a row of [`FORMATS`].
//!
//! No format imports another. What they share is in `crate::model`.

pub(crate) mod brief;
mod diff;
mod folded;
mod heaptrack;
pub(crate) mod html;
mod json;
mod jsonl;
pub mod live;
mod massif;
mod parquet;
mod perfetto;
pub(crate) mod pprof;
mod replay;
mod text;
mod torch_snapshot;

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::Formatter;

use crate::model::comparison::{self, Old};
pub use crate::options::Options;
use crate::summary::Summary;
use crate::sums::Sums;
use crate::words::is_active;
use crate::{Verdict, View, caveats};

/// Where a report goes.
pub type Out<'a> = io::BufWriter<Box<dyn Write + Send + 'a>>;

enum Writer {
    /// Needs only the totals.
    Sums(fn(&Sums<'_>, &mut Out<'_>) -> io::Result<()>),
    /// Needs totals with a history.
    Page,
    /// Needs every event, and returns the warnings.
    Events(fn(&View, &Options, &mut Out<'_>) -> io::Result<Vec<String>>),
}

/// An output format.
pub struct Format {
    /// Its name for `--format`.
    pub name: &'static str,
    /// A line for `--help`.
    pub help: &'static str,
    /// Whether it would garble a terminal.
    pub is_binary: bool,
    /// Whether a heap that was not recorded would look like an empty one in it.
    shows_heap_as_zero: bool,
    writer: Writer,
}

const fn format(name: &'static str, writer: Writer, help: &'static str) -> Format {
    Format { name, help, is_binary: false, shows_heap_as_zero: true, writer }
}

const fn binary(name: &'static str, writer: Writer, help: &'static str) -> Format {
    Format { is_binary: true, ..format(name, writer, help) }
}

impl Format {
    /// For a format that leaves out a heap that was not recorded, or says so itself.
    const fn without_false_zeros(self) -> Self {
        Self { shows_heap_as_zero: false, ..self }
    }
}

/// Every format.
pub const FORMATS: &[Format] = &[
    format("text", Writer::Sums(text::write), "Totals, RSS, processes and the top call stacks, for people")
        .without_false_zeros(),
    format("html", Writer::Page, "One offline page to explore: findings, a timeline, flame graphs and tables")
        .without_false_zeros(),
    format("json", Writer::Sums(json::write), "The summary as one object"),
    format("jsonl", Writer::Events(jsonl::write), "Every event, one object a line, in time order")
        .without_false_zeros(),
    format(
        "replay",
        Writer::Events(replay::write),
        "Calls, indented, with their values and times, and the memory events between them",
    )
    .without_false_zeros(),
    format("folded", Writer::Sums(folded::write), "A line for each stack, for flame graph tools"),
    format("heaptrack", Writer::Events(heaptrack::write), "For heaptrack_gui and heaptrack_print"),
    format("massif", Writer::Sums(massif::write), "For massif-visualizer and ms_print"),
    binary("pprof", Writer::Sums(pprof::write), "For go tool pprof"),
    binary("perfetto", Writer::Events(perfetto::write), "Calls as slices and memory as counters, for Perfetto")
        .without_false_zeros(),
    binary("parquet", Writer::Events(parquet::write), "Events with their stacks, for DuckDB or Spark")
        .without_false_zeros(),
    binary("torch-snapshot", Writer::Events(torch_snapshot::write), "Tensors, for PyTorch's memory viewer")
        .without_false_zeros(),
];

/// The result of writing a report.
#[allow(missing_docs)]
pub struct Outcome {
    pub warnings: Vec<String>,
    pub verdict: Verdict,
    /// The verdict is valid even if the writing has failed.
    pub written: io::Result<()>,
}

impl Format {
    /// Whether it needs more than totals.
    pub fn needs_events(&self) -> bool {
        matches!(self.writer, Writer::Events(_))
    }

    /// Whether it can compare two traces.
    pub fn can_compare(&self) -> bool {
        ["text", "json", "html"].contains(&self.name)
    }

    /// Writes the report of a trace, or of what has grown in it since an `old` one.
    pub fn write(&self, view: &View, old: Option<&View>, options: &Options, out: &mut Out<'_>) -> Outcome {
        let needs_summary = !self.needs_events() || options.budget.is_set();
        let summary = match self.writer {
            Writer::Page => view.summary_with_history(options),
            _ if needs_summary => view.summary(options),
            _ => Summary::default(),
        };
        let mut sums = Sums::new(&summary, options);
        sums.replayable = view.trace.totals().is_empty().then_some(&view.path);
        let has_only_time = ["folded", "pprof"].contains(&self.name) && sums.shows_time();
        if self.shows_heap_as_zero && !has_only_time {
            let images = view.images().iter().chain(summary.processes.iter().map(|process| &process.image));
            sums.caveats.extend(caveats::unrecorded_heap(images));
        }
        if ["folded", "pprof"].contains(&self.name) && options.spaces.is_empty() && !has_only_time {
            sums.caveats.extend(caveats::inner_spaces_left_out(&summary));
        }
        if self.needs_events() {
            sums.caveats.extend(caveats::sampled_events(view.images()));
        }
        let old_summary = old.map(|old| old.summary(options));
        let old_sums = old_summary.as_ref().map(|summary| Sums::new(summary, options));
        let old = old_sums.as_ref().zip(old).map(|(sums, old)| Old { sums, path: &old.path });
        let written = match (&self.writer, old.as_ref()) {
            (Writer::Page, old) => {
                let origin =
                    html::Origin { trace: &view.path, filter: &view.filter, view: sums.replayable.map(|_| view), old };
                let compared = || old.map(|old| comparison::warnings(&sums, old, &view.filter)).unwrap_or_default();
                html::write(&sums, &origin, out).map(|()| [sums.warnings(), compared()].concat())
            }
            (_, Some(old)) => diff::write(&sums, old, &view.filter, self.name == "json", out),
            (Writer::Sums(write), None) => write(&sums, out).map(|()| sums.warnings()),
            (Writer::Events(write), None) => write(view, options, out).map(|own| [own, sums.caveats.clone()].concat()),
        };
        let warnings = match &written {
            Ok(warnings) => warnings.clone(),
            Err(_) if needs_summary => sums.warnings(),
            // The replay was cut short, and with it the search for missing events.
            Err(_) => [view.trace.check(|_| ()), sums.warnings()].concat(),
        };
        Outcome { warnings, verdict: options.budget.judge(&sums), written: written.map(drop) }
    }
}

/// A JSON formatter that also escapes the characters that JSON allows but a terminal would act on.
struct TerminalSafe;

impl Formatter for TerminalSafe {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        fragment.split_inclusive(is_active).try_for_each(|part| match part.char_indices().next_back() {
            Some((at, last)) if is_active(last) => write!(out, "{}\\u{:04x}", &part[..at], u32::from(last)),
            _ => out.write_all(part.as_bytes()),
        })
    }
}

fn write_json(out: &mut impl Write, value: &(impl Serialize + ?Sized)) -> io::Result<()> {
    Ok(value.serialize(&mut serde_json::Serializer::with_formatter(out, TerminalSafe))?)
}
