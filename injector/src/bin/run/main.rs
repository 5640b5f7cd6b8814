//! `inject-run`: runs a program with the agent preloaded, and sums up what it did.
//!
//! It reads its `options`, checks the program, unpacks the agent, and starts the `child`. Until that
//! ends it passes `signals` on and drains the rings.

// Rust's own start-up ignores SIGPIPE and reopens closed descriptors, and the program would inherit both.
#![no_main]

mod child;
mod options;
mod signals;
mod witness;

use std::ffi::{OsString, c_int};
use std::io::{self, LineWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, anyhow};
use inject_run::launch::exec::Exec;
use inject_run::launch::library;
use inject_run::launch::program::{CannotRun, Program};
use inject_run::launch::watch::Watch;
use report::words::printable;
use trace::clock::Clock;
use trace::drain::{self, Scratch};
use trace::folder::{self, ClaimError, Folder, Place, RunId};
use trace::message::{Ending, Info};
use trace::program::Obstacle;
use trace::read::Trace;

use self::child::Child;
use self::options::{Environment, Options};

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

/// Gives the warnings and, unless `quiet`, the summary.
fn sum_up(folder: &Folder, quiet: bool) {
    let (lines, warnings) = match Trace::open(folder.path()) {
        Ok(trace) if quiet => (Vec::new(), report::formats::brief::warnings(&trace)),
        Ok(trace) => report::formats::brief::lines(&trace),
        Err(error) => (Vec::new(), vec![format!("cannot read {:?}: {error}", folder.path())]),
    };
    lines.iter().for_each(|line| say(line));
    warnings.iter().take(MAX_WARNINGS).for_each(|warning| say(&format!("warning: {warning}")));
    if warnings.len() > MAX_WARNINGS {
        say(&format!("warning: the report has {} more warnings", warnings.len() - MAX_WARNINGS));
    }
}

fn suggest_report(path: &Path) {
    let path = if path.as_os_str().as_bytes().starts_with(b"-") { &Path::new(".").join(path) } else { path };
    say(&format!(
        "for the whole report, run: inject-report {}",
        String::from_utf8_lossy(&shell_quote::Bash::quote_vec(path))
    ));
}

fn run(options: &Options) -> anyhow::Result<u8> {
    if options.agent_path {
        io::stdout().write_all(&[library::unpack()?.as_os_str().as_bytes(), b"\n"].concat())?;
        return Ok(0);
    }
    let environment = Environment::current();
    let settings = options.settings(&environment)?;
    let program = Program::find(&options.command[0], std::env::var_os("PATH").as_deref())?;
    let agent = library::unpack()?;

    let path = settings.output.clone().unwrap_or_else(|| Folder::default_name(&options.command[0]));
    let folder = Folder::new(&path).context("cannot find the working directory")?;
    let (run, rank) = (RunId::of_job(|name| environment.get(name)), folder::rank(|name| environment.get(name)));
    // Only trying shows whether the kernel runs a foreign program, so an old trace stays until then.
    let may_not_run = program.obstacle == Some(Obstacle::Foreign);
    match folder.claim(run, settings.overwrite && !may_not_run) {
        Err(ClaimError::Taken) if settings.overwrite => {}
        claimed => claimed.map_err(|error| cannot_use(&path, error))?,
    }

    let words = options.command.iter().map(|word| word.as_bytes());
    let info = Info::of_this_process(Place::here(), Clock::System, words);
    let exec = Exec::new(&program, &options.command, child::variables(), (&agent, &settings, &folder));
    let cannot_run = |cause| CannotRun { name: options.command[0].clone().into(), cause };
    let child = exec.and_then(Child::spawn).map_err(cannot_run).inspect_err(|_| folder.abandon())?;
    let info = Info { pid: child.pid(), parent_pid: info.pid, rank, ..info };

    let mut watch = Watch::new(&folder);
    if options.print {
        let mut out = LineWriter::new(io::stderr());
        watch.show(move |image, tid, _, what| _ = report::formats::live::write(image, tid, what, &mut out));
    }
    let ending = child.attend(&mut watch)?;
    let entered = watch.finish(info.pid);
    if !entered {
        let reason = program.obstacle.map_or("it ended before the agent could start".into(), |why| why.to_string());
        let info = Info { untraced: Some(reason.clone()), ..info };
        let claimed = folder.claim(run, settings.overwrite);
        if claimed.is_err() || record_untraced(&folder, &info, ending).is_err() || rank.is_some() {
            say(&format!("warning: {:?} ran untraced: {reason}", program.path));
        }
    }
    // The other ranks of a job are still writing.
    if rank.is_none() {
        sum_up(&folder, options.quiet || !entered);
    }
    if !options.quiet && entered && rank.unwrap_or(0) == 0 {
        suggest_report(&path);
    }
    Ok(match ending {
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
