//! `inject-report`: reads a trace, and writes one of the formats; or follows it, in a terminal or as a server.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::builder::PossibleValue;
use clap::{CommandFactory, Parser};
use indicatif::{ProgressBar, ProgressStyle};
use inject_run::cli::{BudgetFlags, Manuals, OVER_BUDGET, OneOf, time};
use inject_run::huge_pages::HugePages;
use protocol::settings::Glob;
use report::formats::{FORMATS, Options, Out};
use report::serve::{Address, Server};
use report::words::printable;
use report::{Debuginfod, Direction, Filter, Frames, Limits, Measure, SPACES, Search, ThreadFilter, View};
use trace::record::Events;

#[global_allocator]
static ALLOCATOR: HugePages = HugePages;

fn number<T: std::str::FromStr>(text: &str) -> Result<T, T::Err> {
    text.trim().parse()
}

fn glob(text: &str) -> Result<Glob, &'static str> {
    Glob::parse(text).ok_or("it is not a glob")
}

fn threads(text: &str) -> Result<ThreadFilter, &'static str> {
    ThreadFilter::parse(text).ok_or("it takes a thread's ID, or a glob for names")
}

fn events(text: &str) -> Result<Events, &'static str> {
    protocol::settings::parse_events(text.as_bytes())
        .ok_or("it takes a list of heap, map, module and gpu; or all or none")
}

/// The options that neither `--live` nor `--serve` has a use for.
const NOT_WHILE_FOLLOWING: [&str; 20] = [
    "pack",
    "not_function",
    "call_depth",
    "min_duration",
    "events",
    "format",
    "output",
    "by",
    "tree",
    "stacks",
    "diff",
    "thread",
    "from",
    "to",
    "function",
    "max_peak",
    "max_leaked",
    "max_lost",
    "max_rss",
    "max_growth",
];

/// Tells where the memory went in a trace that inject-run or libagent.so recorded.
#[derive(Parser)]
#[command(name = "inject-report", version, args_override_self = true)]
struct Arguments {
    /// The trace's folder
    #[arg(required_unless_present_any = ["man", "completions"], value_hint = clap::ValueHint::DirPath)]
    trace: Option<PathBuf>,
    /// What to write
    #[arg(long, default_value = "text", value_parser = OneOf(FORMATS.iter().map(|row| PossibleValue::new(row.name).help(row.help)).collect()))]
    format: usize,
    /// Write to this file, not to stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Follow the trace in the terminal, as it is written
    #[arg(long, conflicts_with_all = NOT_WHILE_FOLLOWING, conflicts_with = "serve")]
    live: bool,
    /// Serve the page, pprof's profiles and Prometheus's metrics over HTTP, on loopback unless HOST is given
    #[arg(long, value_name = "[HOST:]PORT", conflicts_with_all = NOT_WHILE_FOLLOWING)]
    serve: Option<Address>,
    /// Call stacks to list for each measure
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = number::<usize>)]
    top: usize,
    /// Show call stacks by this measure alone, or calls by their time
    #[arg(long, value_name = "MEASURE", value_parser = OneOf(Measure::ALL.iter().map(|&(name, _)| name).chain(["time"]).map(Into::into).collect()))]
    by: Option<usize>,
    /// Show call stacks as a tree
    #[arg(long, value_name = "DIRECTION", value_parser = OneOf(Direction::ALL.map(|(name, _)| name.into()).into()))]
    tree: Option<usize>,
    /// Which frames a call stack shows
    #[arg(long, default_value = "mixed", value_parser = OneOf(Frames::ALL.map(|(name, _)| name.into()).into()))]
    frames: usize,
    /// Show call stacks of these kinds of memory alone
    #[arg(long, value_delimiter = ',', value_parser = OneOf(SPACES.map(Into::into).into()))]
    space: Vec<usize>,
    /// Give each event in jsonl its call stack
    #[arg(long)]
    stacks: bool,
    /// Show every frame of a call stack in text
    #[arg(long)]
    full_stacks: bool,
    /// Add functions and lines to the trace, so that it needs no other file; with -o, to a copy in that folder
    #[arg(long, conflicts_with_all = ["format", "diff", "pid", "rank", "thread", "from", "to", "function", "not_function", "call_depth", "min_duration", "events", "max_peak", "max_leaked", "max_lost", "max_rss", "max_growth", "process"])]
    pack: bool,
    /// Show what has grown since this trace, and how the time of calls has changed, as text, json or html
    #[arg(long, value_name = "OLD")]
    diff: Option<PathBuf>,
    /// Only these processes
    #[arg(long, value_name = "PID", value_delimiter = ',', value_parser = number::<u32>)]
    pid: Vec<u32>,
    /// Only these ranks
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = number::<u32>)]
    rank: Vec<u32>,
    /// Only what this thread allocates and calls, or the threads whose name matches
    #[arg(long, value_name = "TID|GLOB", value_parser = threads)]
    thread: Option<ThreadFilter>,
    /// Only what is allocated and called from this time on
    #[arg(long, value_name = "TIME", value_parser = time)]
    from: Option<u64>,
    /// Take the trace to end at this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    to: Option<u64>,
    /// Only what is allocated and called within these functions; repeatable
    #[arg(short = 'F', long, value_name = "GLOB", value_parser = glob)]
    function: Vec<Glob>,
    /// Leave out the calls of these functions; repeatable
    #[arg(short = 'N', long, value_name = "GLOB", value_parser = glob)]
    not_function: Vec<Glob>,
    /// Leave out calls that are nested deeper than this many calls that are shown
    #[arg(long, value_name = "N", value_parser = number::<usize>)]
    call_depth: Option<usize>,
    /// Leave out calls that are shorter, unless an event within them is shown
    #[arg(long, value_name = "TIME", value_parser = time)]
    min_duration: Option<u64>,
    /// Only these events besides calls: a list of heap, map, module and gpu; or none
    #[arg(long, value_name = "LIST", value_parser = events)]
    events: Option<Events>,
    #[command(flatten)]
    budgets: BudgetFlags,
    /// Look for programs and libraries under this copy of another machine's root; repeatable
    #[arg(long, value_name = "DIR")]
    sysroot: Vec<PathBuf>,
    /// Look for them, or their debug files, in this folder, which is laid out like /usr/lib/debug; repeatable
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    #[command(flatten)]
    manuals: Manuals,
}

fn say(text: &str) {
    let _ = writeln!(io::stderr(), "inject-report: {}", printable(text));
}

fn wrong_call(text: impl std::fmt::Display) -> ! {
    Arguments::command().error(clap::error::ErrorKind::ArgumentConflict, printable(text.to_string())).exit()
}

/// Creates the output file, unless that would overwrite a file of one of the traces.
fn create(path: &Path, traces: [Option<&PathBuf>; 2]) -> anyhow::Result<File> {
    let is_record = |real: PathBuf| {
        let has_our_name = real.ends_with("manifest")
            || real.file_name().is_some_and(|name| trace::folder::has_names(&name.to_string_lossy()))
            || real.extension().is_some_and(|end| end == "events" || end == "rings" || end == "totals");
        has_our_name
            && traces
                .into_iter()
                .flatten()
                .any(|trace| fs::canonicalize(trace).is_ok_and(|trace| real.starts_with(trace)))
    };
    if fs::canonicalize(path).is_ok_and(is_record) {
        bail!("it is a part of the trace");
    }
    Ok(File::create(path)?)
}

/// Notes when the reader of a pipe has gone. A format's own library may wrap that error beyond recognition.
struct PipeWatcher<'a> {
    inner: Box<dyn Write + Send>,
    is_closed: &'a AtomicBool,
}

impl PipeWatcher<'_> {
    fn note(&self, error: &io::Error) {
        self.is_closed.fetch_or(error.kind() == ErrorKind::BrokenPipe, Ordering::Relaxed);
    }
}

impl Write for PipeWatcher<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect_err(|error| self.note(error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush().inspect_err(|error| self.note(error))
    }
}

/// Runs `work`, and after a second shows on a terminal how far it has read.
fn with_progress<T>(view: &View, is_wanted: bool, work: impl FnOnce() -> T) -> T {
    let (running, ended) = mpsc::channel::<()>();
    let show = move || {
        let style = ProgressStyle::with_template("reading the trace {wide_bar} {percent}%, {eta} left")
            .expect("the template is well formed");
        let mut bar = None;
        let mut pause = Duration::from_secs(1);
        while is_wanted && ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let (read, all) = view.progress();
            bar.get_or_insert_with(|| ProgressBar::new(all).with_style(style.clone())).set_position(read);
            pause = Duration::from_millis(100);
        }
        if let Some(bar) = bar {
            bar.finish_and_clear();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(show);
        let result = work();
        drop(running);
        result
    })
}

fn show_live(trace: &Path, filter: Filter, options: &Options) -> anyhow::Result<u8> {
    if let Some(error) = report::terminal::check().err().filter(|_| trace.is_dir()) {
        wrong_call(error);
    }
    // A signal ends the view, so that the terminal is put back.
    let caught = Arc::new(AtomicUsize::new(0));
    for &signal in signal_hook::consts::TERM_SIGNALS {
        signal_hook::flag::register_usize(signal, Arc::clone(&caught), signal as usize)?;
    }
    report::terminal::show(trace, filter, options, &|| caught.load(Ordering::Relaxed) != 0)?;
    Ok(match caught.load(Ordering::Relaxed) {
        0 => 0,
        signal => 128 + signal as u8,
    })
}

fn serve(trace: &Path, filter: Filter, options: &Options, address: &Address) -> anyhow::Result<u8> {
    let server = Server::start(trace, filter, address)?;
    say(&format!("serving {trace:?} at http://{}/", server.address()));
    if !server.address().ip().is_loopback() {
        say("warning: anyone who can reach this address can read the trace's command lines and names");
    }
    server.run(options)
}

fn pack(trace: &Path, copy_to: Option<&Path>, options: &Options) -> anyhow::Result<u8> {
    let into = copy_to.map(|folder| format!(" into {folder:?}")).unwrap_or_default();
    let warnings = report::pack(trace, copy_to, options).with_context(|| format!("cannot pack {trace:?}{into}"))?;
    warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
    Ok(0)
}

impl Arguments {
    fn options(&self) -> Options {
        if let Some(missing) = self.sysroot.iter().chain(&self.debug_dir).find(|folder| !folder.is_dir()) {
            wrong_call(format_args!("{missing:?} is not a folder"));
        }
        Options {
            top: self.top,
            stacks: self.stacks,
            full_stacks: self.full_stacks,
            frames: Frames::ALL[self.frames].1,
            spaces: self.space.iter().map(|&index| SPACES[index]).collect(),
            by: self.by.and_then(|index| Measure::ALL.get(index)).map(|&(_, measure)| measure),
            by_time: self.by == Some(Measure::ALL.len()),
            tree: self.tree.map(|index| Direction::ALL[index].1),
            search: Search {
                sysroots: self.sysroot.clone(),
                debug_folders: self.debug_dir.clone(),
                traces: self.trace.iter().chain(&self.diff).cloned().collect(),
                servers: Debuginfod::from_environment(),
            },
            ..self.budgets.options().unwrap_or_else(|error| wrong_call(format_args!("{error:#}")))
        }
    }

    fn filter(&self) -> Filter {
        let pids = self.pid.clone();
        let ranks = self.rank.clone();
        let functions = self.function.clone();
        let limits = Limits {
            not_functions: self.not_function.clone(),
            call_depth: self.call_depth.unwrap_or(0),
            min_duration_ns: self.min_duration.unwrap_or(0),
            events: self.events,
        };
        Filter {
            pids,
            ranks,
            programs: self.budgets.process.clone(),
            thread: self.thread.clone(),
            from_ns: self.from,
            to_ns: self.to,
            functions,
            limits,
        }
    }

    fn open(&self, path: &PathBuf, options: &Options) -> anyhow::Result<View> {
        let view = View::open(path, self.filter()).with_context(|| format!("cannot read {path:?}"))?;
        if let Some(obstacle) = view.obstacle(FORMATS[self.format].needs_events(), options) {
            wrong_call(format_args!("cannot show {path:?} so: {obstacle}"));
        }
        Ok(view)
    }

    fn run(&self) -> anyhow::Result<u8> {
        if let Some(printed) = self.manuals.print::<Self>() {
            return match printed {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
                _ => Ok(0),
            };
        }
        let format = &FORMATS[self.format];
        let options = self.options();
        let trace = self.trace.as_ref().context("no trace")?;
        if self.live {
            return show_live(trace, self.filter(), &options);
        }
        if let Some(address) = &self.serve {
            return serve(trace, self.filter(), &options, address);
        }
        if self.pack {
            return pack(trace, self.output.as_deref(), &options);
        }
        let to_terminal = self.output.is_none() && io::stdout().is_terminal();
        if self.diff.is_some() && !format.can_compare() {
            wrong_call("--diff writes text, json or html");
        }
        if format.is_binary && to_terminal {
            wrong_call(format_args!("{} is not for a terminal; -o names a file", format.name));
        }
        if self.to.is_some() && self.from > self.to {
            wrong_call("--from is after --to");
        }
        let view = self.open(trace, &options)?;
        let old = self.diff.as_ref().map(|old| self.open(old, &options)).transpose()?;
        let cannot_write =
            || self.output.as_ref().map_or("cannot write the report".into(), |path| format!("cannot write {path:?}"));
        let inner: Box<dyn Write + Send> = match &self.output {
            Some(path) => Box::new(create(path, [self.trace.as_ref(), self.diff.as_ref()]).with_context(cannot_write)?),
            None => Box::new(io::stdout()),
        };
        let is_closed = AtomicBool::new(false);
        // The buffer is large enough to hold back most reports until the progress bar has gone.
        let mut out: Out<'_> =
            BufWriter::with_capacity(1 << 16, Box::new(PipeWatcher { inner, is_closed: &is_closed }));
        let shows_progress = io::stderr().is_terminal() && !(to_terminal && format.needs_events());
        let outcome = with_progress(&view, shows_progress, || format.write(&view, old.as_ref(), &options, &mut out));
        outcome.warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
        outcome.verdict.lines.iter().for_each(|line| say(line));
        match outcome.written.and_then(|()| out.flush()) {
            // A reader that closes the pipe, as `head` does, has all that it wants.
            Err(error) if !is_closed.load(Ordering::Relaxed) => Err(error).with_context(cannot_write),
            _ => Ok(if outcome.verdict.fails { OVER_BUDGET } else { 0 }),
        }
    }
}

fn main() -> ExitCode {
    Arguments::parse().run().map_err(|error| say(&format!("{error:#}"))).map_or(ExitCode::FAILURE, ExitCode::from)
}
