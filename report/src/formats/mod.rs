//! The output formats. Adding one is a file, and a row of [`FORMATS`].

pub(crate) mod brief;
mod diff;
mod folded;
mod heaptrack;
mod html;
mod json;
mod jsonl;
pub mod live;
mod massif;
mod named;
mod parquet;
mod perfetto;
mod pprof;
mod replay;
pub(crate) mod text;

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::Formatter;

use crate::sums::Sums;
use crate::words::is_active;
use crate::{Budget, Direction, Measure, Search, Suppressions, Verdict, View};

/// What the caller has asked for. A format takes what applies to it.
pub struct Options {
    /// How many call stacks to list for each measure. There are four times as many functions.
    pub top: usize,
    /// Whether events carry their stacks.
    pub stacks: bool,
    /// The one measure to show.
    pub by: Option<Measure>,
    /// Whether to show stacks as a tree.
    pub tree: Option<Direction>,
    /// The limits to judge by.
    pub budget: Budget,
    /// The leaks to ignore.
    pub suppressions: Suppressions,
    /// Where to find names.
    pub search: Search,
}

impl Default for Options {
    fn default() -> Self {
        let (stacks, by, tree, budget, suppressions, search) = Default::default();
        Self { top: 5, stacks, by, tree, budget, suppressions, search }
    }
}

/// Where a report goes.
pub type Out<'a> = io::BufWriter<Box<dyn Write + Send + 'a>>;

enum Writer {
    Sums(fn(&Sums<'_>, &mut Out<'_>) -> io::Result<()>),
    /// It returns the warnings.
    Events(fn(&View, &Options, &mut Out<'_>) -> io::Result<Vec<String>>),
}

/// An output format.
pub struct Format {
    /// As `--format` takes it.
    pub name: &'static str,
    /// What it is.
    pub help: &'static str,
    /// Whether it would garble a terminal.
    pub is_binary: bool,
    writer: Writer,
}

const fn format(name: &'static str, writer: Writer, help: &'static str) -> Format {
    Format { name, help, is_binary: false, writer }
}

const fn binary(name: &'static str, writer: Writer, help: &'static str) -> Format {
    Format { is_binary: true, ..format(name, writer, help) }
}

/// Every format.
pub const FORMATS: &[Format] = &[
    format("text", Writer::Sums(text::write), "Totals, RSS, processes and the top call stacks, for people"),
    format("html", Writer::Sums(html::write), "One offline page, with memory over time and flame graphs"),
    format("json", Writer::Sums(json::write), "The summary as one object"),
    format("jsonl", Writer::Events(jsonl::write), "Every event, one object a line, in time order"),
    format(
        "replay",
        Writer::Events(replay::write),
        "Calls, indented, with their durations and the memory events between them",
    ),
    format("folded", Writer::Sums(folded::write), "A line for each stack, for flame graph tools"),
    format("heaptrack", Writer::Events(heaptrack::write), "For heaptrack_gui and heaptrack_print"),
    format("massif", Writer::Sums(massif::write), "For massif-visualizer and ms_print"),
    binary("pprof", Writer::Sums(pprof::write), "For go tool pprof"),
    binary("perfetto", Writer::Events(perfetto::write), "Calls as slices and memory as counters, for Perfetto"),
    binary("parquet", Writer::Events(parquet::write), "Events with their stacks, for DuckDB or Spark"),
];

/// What there is to say besides a report.
#[allow(missing_docs)]
pub struct Outcome {
    pub warnings: Vec<String>,
    pub verdict: Verdict,
    /// Even if this has failed, the verdict holds.
    pub written: io::Result<()>,
}

impl Format {
    /// Whether it needs more than totals.
    pub fn needs_events(&self) -> bool {
        matches!(self.writer, Writer::Events(_))
    }

    /// Whether it can compare two traces.
    pub fn can_compare(&self) -> bool {
        ["text", "json"].contains(&self.name)
    }

    /// Writes the report of a trace, or of what has grown in it since an `old` one.
    pub fn write(&self, view: &View, old: Option<&View>, options: &Options, out: &mut Out<'_>) -> Outcome {
        let summary =
            if self.needs_events() && !options.budget.is_set() { Default::default() } else { view.summary(options) };
        let sums = Sums::new(&summary, options);
        let written = match (&self.writer, old) {
            (_, Some(old)) => diff::write((view, &sums), old, self.name == "json", out),
            (Writer::Sums(write), None) => write(&sums, out).map(|()| sums.warnings()),
            (Writer::Events(write), None) => write(view, options, out),
        };
        let (warnings, verdict) =
            (written.as_ref().map_or_else(|_| sums.warnings(), Clone::clone), options.budget.judge(&sums));
        Outcome { warnings, verdict, written: written.map(drop) }
    }
}

/// Also escapes what JSON allows and a terminal would act on.
struct Inert;

impl Formatter for Inert {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        fragment.split_inclusive(is_active).try_for_each(|part| match part.char_indices().next_back() {
            Some((at, last)) if is_active(last) => write!(out, "{}\\u{:04x}", &part[..at], u32::from(last)),
            _ => out.write_all(part.as_bytes()),
        })
    }
}

fn write_json(out: &mut impl Write, value: &(impl Serialize + ?Sized)) -> io::Result<()> {
    Ok(value.serialize(&mut serde_json::Serializer::with_formatter(out, Inert))?)
}
