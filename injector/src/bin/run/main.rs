//! `inject-run`: runs a program with the agent preloaded, and sums up what it did.
//!
//! It reads its `options`, checks the program, unpacks the agent, and starts the `child` with its `resources`.
//! Until that
//! ends it passes `signals` on and drains the rings.

// Rust's own start-up ignores SIGPIPE and reopens closed descriptors, and the program would inherit both.
#![no_main]

mod child;
mod options;
mod resources;
mod signals;
mod witness;

use std::ffi::{OsString, c_int};
use std::io::{self, LineWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, anyhow};
use inject_run::cli::{Environment, OVER_BUDGET};
use inject_run::launch::exec::Exec;
use inject_run::launch::library;
use inject_run::launch::program::{CannotRun, Program};
use inject_run::launch::watch::Watch;
use protocol::claim::{ClaimError, claim, default_name};
use protocol::job::Job;
use protocol::program::Obstacle;
use protocol::settings::{Level, Settings};
use report::live::{Aggregator, Epilogue};
use report::words::printable;
use report::{Filter, Verdict, View};
use trace::clock::Clock;
use trace::drain::{self, Scratch};
use trace::folder::{Folder, Place};
use trace::message::{Ending, Info};
use trace::read::Trace;

use self::child::Child;
use self::options::Options;

/// The exit status for the launcher's own failures.
const FAILED: u8 = 125;
/// A run with many processes can have a warning for each. The report lists them all.
const MAX_WARNINGS: usize = 10;

fn say(text: &str) {
    let _ = io::stderr().write_all(format!("inject: {}\n", printable(text)).as_bytes());
}

fn cannot_use(path: &Path, error: ClaimError) -> anyhow::Error {
    let way_out = if error == ClaimError::Taken { "; --overwrite replaces it" } else { "" };
    anyhow!("cannot record into {path:?}: {error}{way_out}")
}

/// Leaves an image that says why there are no events, so that the trace never reads as a zero.
fn record_untraced(folder: &Folder, info: &Info, ending: Ending) -> rustix::io::Result<()> {
    drain::seal_empty(&drain::begin(folder, Place::here(), info, &mut Scratch::boxed())?, ending)
}

fn warn(settings: &Settings, warnings: &[String]) {
    if settings.log_level >= Level::Warn {
        warnings.iter().take(MAX_WARNINGS).for_each(|warning| say(&format!("warning: {warning}")));
        if warnings.len() > MAX_WARNINGS {
            say(&format!("warning: the report has {} more warnings", warnings.len() - MAX_WARNINGS));
        }
    }
}

/// What there is to say of a run, or of a rank's own part: the others are still writing.
fn sum_up(
    folder: &Folder,
    job: Job,
    own_totals: Option<&Path>,
    judging: &report::formats::Options,
    quiet: bool,
) -> Epilogue {
    let space = Place::here().space;
    match Trace::open_some(folder.path(), |name| job.rank.is_none() || name.space == space) {
        Ok(mut trace) => {
            trace.retain_totals(|path| Some(path) == own_totals);
            let view = View::of(
                trace,
                folder.path(),
                Filter { ranks: job.rank.into_iter().filter(|_| own_totals.is_none()).collect(), ..Filter::default() },
            );
            report::live::epilogue(
                &view,
                judging,
                quiet || job.rank.is_some(),
                job.rank.is_none().then_some(folder.path()),
            )
        }
        Err(error) => {
            let verdict = Verdict { fails: judging.budget.is_set(), lines: Vec::new() };
            Epilogue {
                warnings: vec![format!("cannot read {:?}: {error}", folder.path())],
                verdict,
                ..Epilogue::default()
            }
        }
    }
}

fn suggest_report(path: &Path) {
    let path = if path.as_os_str().as_bytes().starts_with(b"-") { &Path::new(".").join(path) } else { path };
    say(&format!(
        "for the whole report, run: inject-report {}",
        String::from_utf8_lossy(&shell_quote::Bash::quote_vec(path))
    ));
}

/// Runs the program to its end. Also says whether the agent has entered it.
fn record(
    options: &Options,
    settings: &Settings,
    job: Job,
    path: &Path,
    folder: &Folder,
) -> anyhow::Result<(Ending, bool)> {
    let program = Program::find(&options.command[0], std::env::var_os("PATH").as_deref())?;
    let agent = library::unpack(settings)?;
    // Only trying shows whether the kernel runs a foreign program, so an old trace stays until then.
    let may_not_run = program.obstacle == Some(Obstacle::Foreign);
    let is_claimed = match claim(&folder, job, settings.overwrite && !may_not_run) {
        Err(ClaimError::Taken) if settings.overwrite => false,
        claimed => claimed.map(|()| true).map_err(|error| cannot_use(path, error))?,
    };
    let (passage, totals) = folder.for_totals();
    let aggregates = settings.aggregate && program.obstacle.is_none() && !settings.is_off;
    aggregates.then(|| claim(&passage, job, true)).transpose().map_err(|error| cannot_use(passage.path(), error))?;
    let (events, aggregator) = if aggregates { (&passage, Some(Aggregator::new(totals))) } else { (folder, None) };

    let info = Info::of_this_process(Place::here(), Clock::System, options.command.iter().map(|word| word.as_bytes()));
    let exec = Exec::new(&program, &options.command, child::variables(), (&agent, settings, events));
    let cannot_run = |cause| CannotRun { name: options.command[0].clone().into(), cause };
    let child = exec
        .and_then(|exec| Child::spawn(exec, options.resources))
        .map_err(cannot_run)
        .inspect_err(|_| _ = [&passage, folder].map(Folder::abandon))?;
    let info = Info { pid: child.pid(), parent_pid: info.pid, rank: job.rank, ..info };
    let mut watch = Watch::new(events, settings, aggregator);
    if options.print {
        let mut out = LineWriter::new(io::stderr());
        watch.set_viewer(move |image, event| _ = report::formats::live::write(image, event.tid, &event.what, &mut out));
    }
    let ending = child.attend(&mut watch)?;
    let entered = watch.finish(info.pid).context("cannot write the totals")?;
    if !entered {
        let usual = if settings.is_off { "EVENTS is no" } else { "it ended before the agent could start" };
        let reason = program.obstacle.map_or(usual.into(), |why| why.to_string());
        let info = Info { untraced: Some(reason.clone()), ..info };
        let is_claimed = is_claimed || claim(&folder, job, settings.overwrite).is_ok();
        if !is_claimed || record_untraced(folder, &info, ending).is_err() || job.rank.is_some() {
            warn(settings, &[format!("{:?} ran untraced: {reason}", program.path)]);
        }
    }
    Ok((ending, entered))
}

fn run(options: &Options) -> anyhow::Result<u8> {
    if let Some(printed) = options.manuals.print::<Options>() {
        return Ok(printed.map(|()| 0)?);
    }
    let environment = Environment::current();
    let (settings, judging, job) =
        (options.settings(&environment)?, options.gate.options()?, Job::of(|name| environment.get(name)));
    if options.agent_path {
        io::stdout().write_all(&[library::unpack(&settings)?.as_os_str().as_bytes(), b"\n"].concat())?;
        return Ok(0);
    }
    let is_first = job.rank.unwrap_or(0) == 0;
    if is_first {
        warn(&settings, &[environment.strangers(), settings.remarks()].concat());
    }
    settings.listing(job.rank).iter().for_each(|line| say(line));
    let path = settings.output.clone().unwrap_or_else(|| default_name(&options.command[0], job));
    let folder = Folder::new(&path).context("cannot find the working directory")?;
    let (ending, entered) = record(options, &settings, job, &path, &folder)?;

    let (quiet, totals) = (options.quiet || !entered, (settings.aggregate && entered).then(|| folder.for_totals().1));
    let has_to_read = job.rank.is_none() || judging.budget.is_set();
    let epilogue =
        if has_to_read { sum_up(&folder, job, totals.as_deref(), &judging, quiet) } else { Epilogue::default() };
    epilogue.lines.iter().for_each(|line| say(line));
    warn(&settings, &epilogue.warnings);
    epilogue.verdict.lines.iter().for_each(|line| say(line));
    if !quiet && is_first {
        suggest_report(&path);
    }
    Ok(match ending {
        Ending::Exit(0) if epilogue.verdict.fails => OVER_BUDGET,
        Ending::Exit(status) => status,
        Ending::Signal(signal) => 128 + signal,
        Ending::Unknown | Ending::Exec => FAILED,
    })
}

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    if arguments == [witness::NAME] {
        witness::serve();
        return 0;
    }
    let status = match <Options as clap::Parser>::try_parse_from(arguments) {
        Ok(options) => run(&options).unwrap_or_else(|error| {
            say(&format!("{error:#}"));
            error.downcast_ref().map_or(FAILED, CannotRun::status)
        }),
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { FAILED } else { 0 }
        }
    };
    status.into()
}
