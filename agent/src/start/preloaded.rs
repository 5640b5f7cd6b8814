//! Starts a preloaded agent: finds out whether to record, with which settings and where, and hooks the process.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hook::Threads;
use hook::symbols::Exports;
use protocol::attach::{Lease, PATH_MARK};
use protocol::claim::{ClaimError, claim, default_name, place_rings};
use protocol::handoff::Sender;
use protocol::job::{Job, Rank};
use protocol::settings::{self, Level, Rate, Settings};
use trace::clock::{self, Clock};
use trace::folder::{Folder, Place};
use trace::message::Info;

use super::{attached, sources};
use crate::diagnostics;
use crate::loader::{self, DynamicLoader, Source};
use crate::record::ProcessRecorder;
use crate::sources::heap::{self, Heap};
use crate::sources::{functions, process};
use crate::sys;
use crate::sys::environment::{Environment, program_name};
use crate::sys::lock::Held;
use crate::sys::log::{self, print_raw};

/// Whether an earlier module is the agent too, as when the launcher runs under a bare preload.
fn is_second_copy() -> bool {
    // SAFETY: no constructor has run, so no thread is loading anything.
    let mut agents =
        unsafe { hook::modules(|_| true) }.filter(|module| Exports::of(module).soname() == Some(b"libagent.so"));
    agents.next().is_some_and(|first| !loader::holds_agent(&first))
}

/// Whether an attacher has opened this library, and will say what to do.
fn is_opened_by_attacher() -> bool {
    // SAFETY: this is a constructor, so no other thread is loading anything.
    let own = unsafe { hook::modules(|_| true) }.find(loader::holds_agent);
    own.is_some_and(|own| own.name().to_string_lossy().contains(PATH_MARK)) && Environment::of_libc().is_some()
}

/// A program that only links `libagent.so`, to subscribe, gets no trace.
fn is_asked_to_record(environment: &Environment) -> bool {
    // SAFETY: no constructor has run, so no thread is loading anything.
    let own = unsafe { hook::modules(|_| true) }.find(loader::holds_agent);
    let name = |path: &[u8]| Path::new(OsStr::from_bytes(path)).file_name().map(OsStr::to_owned);
    let mut preloaded = environment.variable("LD_PRELOAD").unwrap_or_default().split(|byte| b" :".contains(byte));
    preloaded.any(|path| own.is_some_and(|own| name(own.name().to_bytes()) == name(path)))
        || environment.variable("INJECT_OUTPUT").is_some()
}

fn settings_from(environment: &Environment, job: Job) -> Settings {
    let mut settings = Settings::default();
    let errors = settings.fill_from(|name| environment.variable(name));
    let mut warnings = Vec::from_iter(errors.iter().map(|error| format!("{error}; using the default")));
    warnings.extend(settings::strangers(
        environment.entries().filter_map(|entry| entry.split(|&byte| byte == b'=').next()),
    ));
    warnings.extend(settings.remarks());
    if settings.duration_ns > 0 {
        warnings.push("DURATION needs inject-run; the whole run is recorded".into());
    }
    if settings.aggregate {
        warnings.push("AGGREGATE needs inject-run; every event is kept".into());
        let _ = settings.set("AGGREGATE", b"no");
    }
    if settings.leaks {
        warnings.push("LEAKS needs inject-run; no scan is made".into());
        let _ = settings.set("LEAKS", b"no");
    }
    if settings.max_trace_bytes > 0 {
        warnings
            .push("MAX_TRACE needs inject-run to keep totals; a process that reaches it loses its later events".into());
    }
    warnings.retain(|_| settings.log_level >= Level::Warn);
    warnings.iter().chain(&settings.listing(job.rank)).for_each(|line| print_raw(format_args!("{line}")));
    // The run's later programs may start elsewhere.
    for (name, paths) in [("SUBSCRIBER", settings.subscribers.clone()), ("DEBUG_DIR", settings.debug_folders.clone())] {
        let absolute = paths.iter().filter_map(|path| Some(Folder::new(path).ok()?.path().to_owned()));
        let _ = settings.set(name, &settings::join_paths(&Vec::from_iter(absolute)));
    }
    if let Some(Ok(library)) =
        settings.vt_hooks.as_deref().filter(|path| rustix::fs::stat(*path).is_ok()).map(Folder::new)
    {
        let _ = settings.set("VT_HOOKS", library.path().as_os_str().as_bytes());
    }
    settings
}

/// With a bare preload: reads the settings from the environment, and claims a folder.
fn first_of_run(environment: &Environment) -> Option<(Settings, Folder)> {
    let job = Job::of(|name| environment.variable(name));
    let settings = Some(settings_from(environment, job)).filter(|settings| !settings.is_off)?;
    let program = OsStr::from_bytes(environment.arguments().next().unwrap_or_default());
    let path = settings.output.clone().unwrap_or_else(|| default_name(program, job));
    let claimed = |folder: Folder| claim(&folder, job, settings.overwrite);
    match Folder::new(&path).map_err(ClaimError::from).and_then(claimed) {
        Ok(folder) => {
            if let Some(warning) = place_rings(&folder, &settings).filter(|_| settings.log_level >= Level::Warn) {
                print_raw(format_args!("{warning}"));
            }
            if settings.output.is_none() && settings.log_level >= Level::Warn && job.rank.unwrap_or(0) == 0 {
                print_raw(format_args!("recording into {path:?}"));
            }
            Some((settings, folder))
        }
        Err(error) => {
            let way_out = if error == ClaimError::Taken { "; set INJECT_OVERWRITE=yes to replace it" } else { "" };
            print_raw(format_args!("not recording: cannot use {path:?}: {error}{way_out}"));
            None
        }
    }
}

/// Describes the image that this process is about to begin.
pub fn describe<'a>(command: impl IntoIterator<Item = &'a [u8]>, settings: &Settings, place: Place) -> Info {
    let clock = if settings.system_clock || !clock::counter_is_reliable() { Clock::System } else { Clock::Counter };
    let stated_hertz = match settings.counter_rate {
        Rate::Measured => 0,
        Rate::CpuInfo => clock::cpuinfo_hertz().unwrap_or(1),
        Rate::Hertz(hertz) => hertz,
    };
    Info {
        page_size: hook::page_size() as u64,
        calls: loader::call_names(),
        events: settings.caught_events().0,
        function_globs: settings.function_globs().map(ToString::to_string).collect(),
        sample_bytes: settings.sample_bytes,
        wants_scan: settings.leaks,
        program: program_name().into(),
        stated_hertz,
        rate_tolerance: settings.counter_tolerance,
        ..Info::of_this_process(place, clock, command)
    }
}

/// Fixes the settings and makes the trace's files. Returns `None` if this process is not to be recorded.
fn begin_trace(held: Held<'_>) -> Option<()> {
    // SAFETY: it only reads what the kernel passed to the process.
    if is_opened_by_attacher() || is_second_copy() || unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return None;
    }
    let mut environment = Environment::of_libc().unwrap_or_else(Environment::initial);
    let rank = Rank::of(|name| environment.variable(name));
    let (sender, settings, folder) = match environment.take_handoff() {
        Some((sender, settings)) => {
            let folder = Folder::new(settings.output.as_ref()?).ok()?;
            (Some(sender), settings, folder)
        }
        None if !is_asked_to_record(&environment) => return None,
        None => first_of_run(&environment).map(|(settings, folder)| (None, settings, folder))?,
    };
    let place = Place::here();
    let followed = sender.is_some_and(|sender| sender != Sender::Launcher);
    let lease = match sender {
        Some(Sender::Attacher) => Some(Lease::open(&folder).ok()?),
        _ => None,
    };
    if let Some(lease) = lease.filter(|lease| lease.holder().is_none()) {
        lease.close();
        return None;
    }
    let info = Info {
        rank: rank.map(|rank| rank.number),
        job_size: rank.and_then(|rank| rank.job_size),
        rank_nesting: rank.map_or(0, |rank| rank.nesting),
        followed,
        ..describe(environment.arguments(), &settings, place)
    };
    let begun = ProcessRecorder::begin(held, folder.clone(), place, info, lease, None).inspect_err(|error| {
        // If an earlier image ran this program, its trace shows the gap, and the program's stderr is best left alone.
        if !followed {
            print_raw(format_args!("not recording: cannot write in {:?}: {error}", folder.path()));
        }
    });
    begun.ok()?;
    let next_sender = match sender {
        None | Some(Sender::Agent) => Sender::Agent,
        Some(Sender::Launcher | Sender::LaunchedAgent) => Sender::LaunchedAgent,
        Some(Sender::Attacher) => {
            attached::take_over();
            Sender::Attacher
        }
    };
    process::set_handoff(next_sender, &settings, &folder, None);
    sys::settings::get_or_init(|| settings);
    log::at(Level::Info, format_args!("process {} is recorded into {:?}", sys::thread::pid(), folder.path()));
    Some(())
}

/// Hooks the modules that the process started with.
fn hook_all(held: Held<'_>, threads: Threads) {
    // SAFETY: the loader has relocated everything, and is running the first constructor.
    unsafe { loader::discover_modules(held, threads, |_| true) };
    DynamicLoader::follow(held, threads);
    if Heap.is_wanted() {
        heap::check_for_earlier_blocks(held);
    }
    heap::pin_mmap_threshold(held);
    diagnostics::install(held);
    loader::enable(held, threads, |source| source.is_wanted());
}

/// Starts the agent, if this process is to be recorded.
pub fn start() {
    let install = |held: Held<'_>| match loader::threads() {
        // SAFETY: there is no other thread, and hooking runs none of the program's code.
        Threads::Absent => unsafe { hook::with_code_kept_writable(|| hook_all(held, Threads::Absent)) },
        threads => hook_all(held, threads),
    };
    sources::start(|held| begin_trace(held).is_some(), install);
    functions::measure_cost();
}
