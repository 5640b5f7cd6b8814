//! `inject-run`: runs a program with the agent preloaded, and sums up what it did.
//!
//! - `options` reads the command line and the environment.
//! - `recording` claims the trace's folder and starts the `child`, with its `resources`.
//! - Until the child ends, the launcher drains the rings and forwards `signals`, with the help of a `witness`.
//! - If a daemon lives on, a background `writer` takes over.
//! - With `--pid`, an `attachment` takes the place of the child.

// Rust's own start-up ignores SIGPIPE and reopens closed descriptors, and the program would inherit both.
#![no_main]

mod attachment;
mod child;
mod descriptors;
mod messages;
mod options;
mod recording;
mod resources;
mod signals;
mod witness;
mod writer;

use std::ffi::{OsString, c_int};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Context;
use inject_run::cli::{Environment, OVER_BUDGET};
use inject_run::huge_pages::HugePages;
use inject_run::launch::library;
use inject_run::launch::program::CannotRun;
use protocol::claim::default_name;
use protocol::job::Job;
use protocol::settings::Settings;
use report::live::Epilogue;
use report::{Filter, Verdict, View};
use trace::folder::Folder;
use trace::message::Ending;
use trace::read::Trace;

use self::messages::{say, warn};
use self::options::Options;
use self::recording::Recording;

#[global_allocator]
static ALLOCATOR: HugePages = HugePages;

/// The exit status for the launcher's own failures.
const FAILED: u8 = 125;

/// The summary, warnings and verdict of a run. A rank reads only its own part, since the others are still writing.
fn sum_up(
    recording: &mut Recording,
    filter: Filter,
    job: Job,
    settings: &Settings,
    report_options: &report::formats::Options,
    quiet: bool,
) -> Epilogue {
    let Recording { folder, tally, .. } = recording;
    match Trace::open(folder.path()) {
        Ok(trace) => {
            let view = View::of(trace, folder.path(), filter);
            let keep_names_in = (job.rank.is_none() && settings.save_symbols).then_some(folder.path());
            report::live::epilogue(&view, report_options, quiet || job.rank.is_some(), keep_names_in, tally.take())
        }
        Err(error) => {
            let verdict = Verdict { fails: report_options.budget.is_set(), lines: Vec::new() };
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

fn run(options: &Options) -> anyhow::Result<u8> {
    if let Some(printed) = options.manuals.print::<Options>() {
        return Ok(printed.map(|()| 0)?);
    }
    let environment = Environment::current();
    let settings = options.settings(&environment)?;
    let mut report_options = options.budgets.options()?;
    let job = if options.pid.is_some() { Job::alone() } else { Job::of(|name| environment.get(name)) };
    if options.agent_path {
        io::stdout().write_all(&[library::unpack(&settings)?.as_os_str().as_bytes(), b"\n"].concat())?;
        return Ok(0);
    }
    report_options.budget.check_settings(&settings).map_err(anyhow::Error::msg)?;
    let is_first_rank = job.rank.unwrap_or(0) == 0;
    if is_first_rank {
        warn(&settings, &[environment.unknown_settings(), settings.remarks()].concat());
    }
    settings.listing(job.rank).iter().for_each(|line| say(line));
    let target = options.pid.map(|pid| attachment::open(pid, options, &settings)).transpose()?;
    let program = target.as_ref().map_or_else(|| options.command[0].clone(), |target| target.name().into());
    let path = settings.output.clone().unwrap_or_else(|| default_name(&program, job));
    let folder = Folder::new(&path).context("cannot find the working directory")?;
    report_options.search.debug_folders = settings.debug_folders.clone();
    report_options.search.traces = vec![folder.path().into()];
    let mut recording = match target {
        Some(target) => attachment::record(options, &settings, &report_options, target, &path, &folder)?,
        None => recording::record(options, &settings, &report_options, job, &path, &folder)?,
    };

    let quiet = options.quiet || !recording.is_traced;
    let has_to_read = job.rank.is_none() || report_options.budget.is_set();
    let epilogue = if has_to_read {
        sum_up(&mut recording, options.filter(), job, &settings, &report_options, quiet)
    } else {
        Epilogue::default()
    };
    std::mem::forget(epilogue.memory);
    epilogue.lines.iter().for_each(|line| say(line));
    warn(&settings, &epilogue.warnings);
    epilogue.verdict.lines.iter().for_each(|line| say(line));
    if !quiet && is_first_rank {
        if let Some(pid) = recording.writer_pid {
            let name = writer::NAME.to_string_lossy();
            say(&format!("process {pid} ({name}) goes on writing the trace until the last recorded process has ended"));
        }
        suggest_report(&path);
    }
    if recording.exit.is_by_ctrl_c {
        signals::die_of_sigint();
    }
    Ok(match recording.exit.ending {
        Ending::Exit(0) if epilogue.verdict.fails => OVER_BUDGET,
        Ending::Exit(status) => status,
        Ending::Signal(signal) => 128 + signal,
        Ending::Unknown | Ending::Exec | Ending::LetGo => FAILED,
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
