//! `inject-report`: reads a trace, and writes one of the formats.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::{Parser, ValueEnum};
use report::formats::{Options, json, jsonl, replay, text};
use report::words::printable;
use trace::read::Trace;

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Totals, processes and the top call stacks, for people
    Text,
    /// The same as one object
    Json,
    /// Every event, one object a line, in time order
    Jsonl,
    /// Calls, indented, with their durations and the memory events between them
    Replay,
}

/// Tells where the memory went in a trace that inject-run or libagent.so recorded.
#[derive(Parser)]
#[command(name = "inject-report", version)]
struct Arguments {
    /// The trace's folder
    trace: PathBuf,
    /// What to write
    #[arg(long, default_value = "text", value_parser = Trimmed, ignore_case = true)]
    format: Format,
    /// Write to this file, not to stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Call stacks to list for each measure, in text and json
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = |text: &str| text.trim().parse::<usize>())]
    top: usize,
    /// Give each event in jsonl its call stack
    #[arg(long)]
    stacks: bool,
    /// Replay only this thread
    #[arg(long, value_name = "TID", value_parser = |text: &str| text.trim().parse::<u32>())]
    thread: Option<u32>,
}

/// Reads a format's name with spaces around it.
#[derive(Clone)]
struct Trimmed;

impl clap::builder::TypedValueParser for Trimmed {
    type Value = Format;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<Format, clap::Error> {
        clap::builder::EnumValueParser::new().parse_ref(command, argument, value.to_string_lossy().trim().as_ref())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = clap::builder::PossibleValue>>> {
        Some(Box::new(Format::value_variants().iter().filter_map(Format::to_possible_value)))
    }
}

fn say(text: &str) {
    let _ = writeln!(io::stderr(), "inject-report: {}", printable(text));
}

fn create(path: &Path, trace: &Path) -> anyhow::Result<File> {
    let is_record = |real: PathBuf| {
        let has_our_name =
            real.ends_with("manifest") || real.extension().is_some_and(|end| end == "events" || end == "rings");
        has_our_name && fs::canonicalize(trace).is_ok_and(|trace| real.starts_with(trace))
    };
    if fs::canonicalize(path).is_ok_and(is_record) {
        bail!("it is a part of the trace");
    }
    Ok(File::create(path)?)
}

fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let trace = Trace::open(&arguments.trace).with_context(|| format!("cannot read {:?}", arguments.trace))?;
    let cannot_write =
        || arguments.output.as_ref().map_or("cannot write the report".into(), |path| format!("cannot write {path:?}"));
    let out: Box<dyn Write> = match &arguments.output {
        Some(path) => Box::new(create(path, &arguments.trace).with_context(cannot_write)?),
        None => Box::new(io::stdout().lock()),
    };
    let write = match arguments.format {
        Format::Text => text::write,
        Format::Json => json::write,
        Format::Jsonl => jsonl::write,
        Format::Replay => replay::write,
    };
    let (options, mut out) = (
        Options { top: arguments.top, stacks: arguments.stacks, thread: arguments.thread },
        BufWriter::with_capacity(1 << 16, out),
    );
    match write(&trace, &options, &mut out).and_then(|warnings| out.flush().map(|()| warnings)) {
        Ok(warnings) => warnings.iter().for_each(|warning| say(&format!("warning: {warning}"))),
        // The reader has all that it wants.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        Err(error) => return Err(error).with_context(cannot_write),
    }
    Ok(())
}

fn main() -> ExitCode {
    run(&Arguments::parse())
        .map_err(|error| say(&format!("{error:#}")))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
