//! One attachment: claims the trace's folder, has a running process record into it, and lets go again.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use inject_run::attach::{HasLeft, HiddenModules, Holder, Order, Target};
use inject_run::launch::drainer::{Activity, Drainer, PARENTS_GRACE};
use inject_run::launch::library;
use inject_run::launch::watch::Watch;
use protocol::claim::claim_and_lock;
use protocol::job::Job;
use protocol::processes::ProcessTable;
use protocol::settings::Settings;
use report::Filter;
use trace::folder::Folder;
use trace::message::Ending;

use crate::child::Exit;
use crate::descriptors;
use crate::messages::{say, warn};
use crate::options::Options;
use crate::recording::{Recording, begin_watch, cannot_use};
use crate::signals::{self, InheritedSignals, SignalSet};

/// A new thread of another user's process waits for the launcher to give it a ring, so the launcher sleeps no longer.
const LONGEST_SLEEP: Duration = Duration::from_millis(5);
/// How often to look whether the process has ended.
const LOOK_INTERVAL: Duration = Duration::from_millis(20);
/// When letting go, a child that is in an exec gets this long to begin its next image.
const EXECS_PATIENCE: Duration = Duration::from_millis(200);
/// Children that come faster than they can be let go are then only told to stop.
const LETTING_GO_PATIENCE: Duration = Duration::from_secs(30);

/// Refuses the settings that would change the process for good.
fn check_settings(settings: &Settings) -> anyhow::Result<()> {
    let usual = Settings::default();
    let lasting = [
        ("BACKTRACE", settings.backtrace),
        ("BACKTRACE_SIGNAL", settings.backtrace_signal.is_some()),
        ("FREEZE_ON_ERROR", settings.freeze_on_error),
        ("FREEZE_SIGNAL", settings.freeze_signal.is_some()),
        ("TOGGLE_SIGNAL", settings.toggle_signal.is_some()),
        ("VT_HOOKS", settings.vt_hooks.is_some()),
        ("ALLOC_ALIGN", settings.alloc_align != usual.alloc_align),
        ("DYNAMIC_MMAP_THRESH", settings.dynamic_mmap_threshold != usual.dynamic_mmap_threshold),
    ];
    match lasting.into_iter().find(|&(_, is_set)| is_set) {
        Some((name, _)) => bail!("{name} must be set when a program starts, and does not go with --pid"),
        None if settings.is_off => bail!("EVENTS is no, so there is nothing for --pid to do"),
        None => Ok(()),
    }
}

fn cannot_attach(pid: u32) -> String {
    format!("cannot attach to process {pid}")
}

/// Changes nothing in the process.
pub fn open(pid: u32, options: &Options, settings: &Settings) -> anyhow::Result<Target> {
    check_settings(settings)?;
    if options.live {
        report::terminal::check()?;
    }
    Target::open(pid).with_context(|| cannot_attach(pid))
}

/// The signals that ask to let go. The launcher's disposition of SIGHUP must be the one that it was started with.
fn interrupts() -> SignalSet {
    let hangup = Some(libc::SIGHUP).filter(|&signal| !signals::is_ignored(signal));
    SignalSet::of([libc::SIGINT, libc::SIGTERM, libc::SIGQUIT].into_iter().chain(hangup))
}

/// Drains the rings until it is time to let go, and returns whether that is because the process has ended.
fn follow(watch: &mut Watch<'_>, pid: u32, settings: &Settings, is_wanted: impl Fn() -> bool) -> bool {
    let processes = ProcessTable::default();
    let interrupts = interrupts();
    let start = Instant::now();
    let duration = if settings.duration_ns == 0 { Duration::MAX } else { Duration::from_nanos(settings.duration_ns) };
    let mut last_look = start;
    while start.elapsed() < duration && is_wanted() && interrupts.take(watch.step().min(LONGEST_SLEEP)).is_none() {
        if last_look.elapsed() >= LOOK_INTERVAL {
            if processes.ending(pid).is_some() {
                return true;
            }
            last_look = Instant::now();
        }
    }
    false
}

/// [`follow`], while another thread shows the trace in the terminal. Each ends the other.
fn follow_with_view(
    watch: &mut Watch<'_>,
    pid: u32,
    settings: &Settings,
    trace: &Path,
    filter: Filter,
    report_options: &report::formats::Options,
) -> bool {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let show = || report::terminal::show(trace, filter, report_options, &|| is_over.load(Relaxed));
        let view = scope.spawn(show);
        let has_ended = follow(watch, pid, settings, || !view.is_finished());
        is_over.store(true, Relaxed);
        if let Ok(Err(error)) = view.join() {
            warn(settings, &[format!("the live view has failed: {error}")]);
        }
        has_ended
    })
}

/// Takes the hooks out of one process, and seals its image. Returns a warning if the hooks have had to stay.
fn let_go_of(pid: u32, opened: Option<Target>, order: Order<'_>, watch: &mut Watch<'_>) -> Option<String> {
    let mut idle = || {
        watch.step();
        true
    };
    let target = opened.filter(|target| !target.has_left()).map_or_else(|| Target::open(pid), Ok);
    let outcome = target.and_then(|mut target| target.let_go(order, &mut idle));
    let cause = match outcome {
        // A process that has ended is sealed as such, and the next program of one in an exec gets its own turn.
        Err(error) if error.is::<HasLeft>() => return None,
        Err(error) => Some(format!("{error:#}")),
        Ok(has_hooks_left) => has_hooks_left.then(|| "a subscriber has needed them".into()),
    };
    watch.drainer().let_go_of(pid);
    cause.map(|cause| {
        format!("process {pid} is no longer recorded, but some hooks stay in it and slow it a little: {cause}")
    })
}

/// Lets go of the process, and then of its descendants. Each may have more of them until its own turn.
fn let_go(target: Target, order: Order<'_>, watch: &mut Watch<'_>) -> Vec<String> {
    let start = Instant::now();
    watch.drainer().survey(PARENTS_GRACE);
    let mut warnings = BTreeSet::from_iter(let_go_of(target.pid(), Some(target), order, watch));
    let mut last_progress = Instant::now();
    while start.elapsed() < LETTING_GO_PATIENCE {
        match watch.drainer().activity() {
            Activity::Recording => {
                for pid in watch.drainer().recorded_pids() {
                    warnings.extend(let_go_of(pid, None, order, watch));
                }
                last_progress = Instant::now();
            }
            Activity::Starting if last_progress.elapsed() < EXECS_PATIENCE => {}
            Activity::Starting | Activity::Over => break,
        }
        std::thread::sleep(watch.step().min(LONGEST_SLEEP));
    }
    warnings.into_iter().collect()
}

/// Records the process until it is time to let go. `path` is the `folder` as the user has named it.
pub fn record(
    options: &Options,
    settings: &Settings,
    report_options: &report::formats::Options,
    mut target: Target,
    path: &Path,
    folder: &Folder,
) -> anyhow::Result<Recording> {
    let pid = target.pid();
    let agent = library::unpack(settings)?;
    let claim = claim_and_lock(folder, Job::alone(), settings.overwrite).map_err(|error| cannot_use(path, error))?;
    let locks = claim.locks.into_iter().map(descriptors::copy_above_stderr).collect::<Result<Vec<OwnedFd>, _>>()?;
    let adapt = |drainer: Drainer| drainer.for_running(pid);
    let (mut watch, destination) = begin_watch(options, settings, folder, folder, settings.aggregate, adapt)?;
    let lease = Holder::create(&destination).with_context(|| format!("cannot write in {path:?}"))?;
    let order = Order { settings, folder: &destination };
    let signals = InheritedSignals::save_and_block();

    let name = target.name();
    let interrupts = interrupts();
    let mut idle = || {
        watch.step();
        !interrupts.is_pending()
    };
    let mut hidden = HiddenModules::default();
    hidden.look_at(&target);
    let attached = target.attach(order, &agent, &mut idle);
    if attached.is_ok() {
        let until = if options.quiet || options.live || settings.duration_ns > 0 { "" } else { "; Ctrl-C lets go" };
        say(&format!("attached to process {pid} ({name}){until}"));
        let has_ended = if options.live {
            follow_with_view(&mut watch, pid, settings, folder.path(), options.filter(), report_options)
        } else {
            follow(&mut watch, pid, settings, || true)
        };
        if has_ended && !options.quiet {
            say(&format!("process {pid} has ended"));
        }
        watch.scan_all();
    }
    hidden.look_at(&target);
    let mut warnings = let_go(target, order, &mut watch);
    drop(lease);
    watch.drainer().let_go();
    let finished = watch.finish();
    signals.accept_interrupts();
    if let Err(error) = attached {
        let _ = folder.remove_records();
        folder.abandon();
        return Err(error.context(cannot_attach(pid)));
    }
    finished.context("cannot write the totals")?;
    let saved = hidden.save(settings, folder.path());
    warnings.extend(saved.err().map(|error| format!("cannot keep the process's symbols in the trace: {error}")));
    warn(settings, &warnings);
    let exit = Exit { ending: Ending::Exit(0), is_by_ctrl_c: false };
    Ok(Recording { exit, is_traced: true, writer_pid: None, folder: folder.clone(), tally: None, _locks: locks })
}
