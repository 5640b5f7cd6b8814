//! One recorded run: claims the trace's folder, starts the program, and finishes the trace when the program has ended.

use std::ffi::OsStr;
use std::io::{self, LineWriter};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use inject_run::launch::drainer::Drainer;
use inject_run::launch::exec::{Exec, Injection};
use inject_run::launch::library;
use inject_run::launch::program::{CannotRun, Program};
use inject_run::launch::watch::Watch;
use protocol::claim::{ClaimError, claim, claim_and_lock, place_rings};
use protocol::job::Job;
use protocol::program::Obstacle;
use protocol::settings::Settings;
use report::live::Aggregator;
use report::{Debuginfod, Search, Tally};
use trace::clock::Clock;
use trace::drain::{self, Scratch};
use trace::folder::{Folder, Place};
use trace::message::{Ending, Info};

use crate::child::{self, Child, Exit};
use crate::messages::warn;
use crate::options::Options;
use crate::signals::InheritedSignals;
use crate::{descriptors, writer};

/// A run whose program has ended.
pub struct Recording {
    pub exit: Exit,
    /// Whether the agent has started in the program.
    pub is_traced: bool,
    /// The background writer, if descendants of the program are still running.
    pub writer_pid: Option<u32>,
    /// What this launcher has recorded into: the trace's folder, or a rank's part of it.
    pub folder: Folder,
    /// What has been added up of it already.
    pub tally: Option<Tally>,
    /// Keep other runs from overwriting the trace while the launcher sums it up.
    pub _locks: Vec<OwnedFd>,
}

pub fn cannot_use(path: &Path, error: ClaimError) -> anyhow::Error {
    let way_out = if error == ClaimError::Taken { "; --overwrite replaces it" } else { "" };
    anyhow!("cannot record into {path:?}: {error}{way_out}")
}

/// Leaves an image that says why there are no events, so that the trace never reads as a zero.
fn record_untraced(folder: &Folder, info: &Info, ending: Ending) -> rustix::io::Result<()> {
    drain::seal_empty(&drain::begin(folder, Place::here(), info, &mut Scratch::boxed())?, ending)
}

/// Makes the watch for a claimed `folder` of a `trace`, and returns it with the folder that the processes are to write into. If the
/// launcher `aggregates`, that is a spool folder of its own, which it empties as it adds up.
pub fn begin_watch(
    options: &Options,
    settings: &Settings,
    trace: &Folder,
    folder: &Folder,
    aggregates: bool,
    adapt: impl FnOnce(Drainer) -> Drainer,
) -> anyhow::Result<(Watch<'static>, Folder)> {
    let (spool, totals) = folder.for_totals();
    let (destination, aggregator) = if aggregates {
        claim(&spool, Job::alone(), true).map_err(|error| cannot_use(spool.path(), error))?;
        (spool, Some(Aggregator::new(totals)))
    } else {
        (folder.clone(), None)
    };
    let mut watch = Watch::new(adapt(Drainer::new(&destination, settings)), settings, aggregator);
    watch.limit_trace(settings, trace, folder);
    if options.print {
        let mut out = LineWriter::new(io::stderr());
        watch.set_viewer(move |image, event| _ = report::formats::live::write(image, event.tid, &event.what, &mut out));
    }
    Ok((watch, destination))
}

/// Runs the program to its end. `path` is the `trace` as the user has named it.
pub fn record(
    options: &Options,
    settings: &Settings,
    report_options: &report::formats::Options,
    job: Job,
    path: &Path,
    trace: &Folder,
) -> anyhow::Result<Recording> {
    let program = Program::find(&options.command[0], std::env::var_os("PATH").as_deref())?;
    if !settings.functions.is_empty() && job.rank.unwrap_or(0) == 0 {
        let servers = Debuginfod::from_environment();
        let search = Search { debug_folders: settings.debug_folders.clone(), servers, ..Search::default() };
        warn(settings, &search.prepare_for(OsStr::from_bytes(program.path.to_bytes()).as_ref()));
    }
    let agent = library::unpack(settings)?;
    // Only trying shows whether the kernel runs a program of another architecture, so an old trace stays until then.
    let may_not_run = program.obstacle == Some(Obstacle::Foreign);
    let (own, locks) = match claim_and_lock(trace, job, settings.overwrite && !may_not_run) {
        Ok(claim) => (claim.folder, claim.locks),
        Err(ClaimError::Taken) if settings.overwrite => {
            (job.rank.map_or(trace.clone(), |rank| trace.part(job.id, rank, job.restarts)), Vec::new())
        }
        Err(error) => return Err(cannot_use(path, error)),
    };
    let locks = locks.into_iter().map(descriptors::copy_above_stderr).collect::<io::Result<Vec<_>>>()?;
    let folder = &own;
    if program.obstacle.is_none() {
        warn(settings, place_rings(folder, settings).as_slice());
        // Adding up reads the spool many times a second, which a thousand ranks must not do on a shared file system.
        if settings.aggregate && job.rank.is_some() && settings.ring_folder.is_none() {
            let _ = folder.link_live_to(&library::temporary_folder(settings));
        }
    }
    let aggregates = settings.aggregate && program.obstacle.is_none() && !settings.is_off;
    let adapt = |drainer: Drainer| if job.rank.is_some() { drainer.for_rank() } else { drainer };
    let (mut watch, destination) = begin_watch(options, settings, trace, folder, aggregates, adapt)?;
    let destination = &destination;
    let wants_summary = !options.quiet || report_options.budget.is_set() || settings.leaks;
    let is_of_all = job.rank.is_none() && options.filter().programs.is_empty();
    if wants_summary && is_of_all && !aggregates && settings.summary_budget_bytes > 0 {
        watch.set_tally(Tally::new(folder.clone(), report_options, settings.summary_budget_bytes));
    }
    if settings.duration_ns > 0 {
        watch.set_duration(Duration::from_nanos(settings.duration_ns));
    }

    let info = Info::of_this_process(Place::here(), Clock::System, options.command.iter().map(|word| word.as_bytes()));
    let injection = Injection { agent: &agent, settings, folder: destination };
    let signals = InheritedSignals::save_and_block();
    let child = Exec::new(&program, &options.command, child::variables(), injection)
        .and_then(|exec| Child::spawn(exec, options.resources, signals))
        .map_err(|cause| CannotRun { name: options.command[0].clone().into(), cause })
        .inspect_err(|_| _ = [destination, folder].map(Folder::abandon))?;
    // SAFETY: the locks are the only descriptors that the launcher owns at this point.
    let _ = unsafe { descriptors::release_all_but_stderr(&locks) };
    let pid = child.pid();
    let exit = child.wait(&mut watch)?;

    let is_traced = watch.has_recorded(pid);
    let tally = watch.take_tally();
    let is_outlived = watch.finish().context("cannot write the totals")?;
    let writer_pid = is_outlived.then(|| writer::leave_behind(watch, folder)).transpose().unwrap_or_else(|error| {
        warn(settings, &[format!("cannot leave a writer behind for the processes that are still running: {error}")]);
        None
    });
    if !is_outlived {
        folder.unlink_live();
    }
    if !is_traced {
        let usual = if settings.is_off { "EVENTS is no" } else { "it ended before the agent could start" };
        let reason = program.obstacle.map_or(usual.into(), |obstacle| obstacle.to_string());
        let info = Info { pid, parent_pid: info.pid, rank: job.rank, untraced: Some(reason.clone()), ..info };
        let is_claimed = !locks.is_empty() || claim(trace, job, settings.overwrite).is_ok();
        if !is_claimed || record_untraced(folder, &info, exit.ending).is_err() || job.rank.is_some() {
            warn(settings, &[format!("{:?} ran untraced: {reason}", program.path)]);
        }
    }
    signals.accept_interrupts();
    Ok(Recording { exit, is_traced, writer_pid, folder: own, tally, _locks: locks })
}
