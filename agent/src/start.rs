//! Starts the agent: preloaded, to write a trace, or else when the first subscriber comes.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, OnceLock, PoisonError};

use hook::Module;
use hook::symbols::Exports;
use rustix::io::Errno;
use trace::clock::{self, Clock};
use trace::folder::{self, ClaimError, Folder, Place, RunId};
use trace::handoff::Sender;
use trace::message::Info;
use trace::settings::{Events, MmapHookMode, SettingError, Settings};

use crate::environment::Environment;
use crate::modules::Hooks;
use crate::recording::Recorder;
use crate::state::{self, State};
use crate::{calls, gpu, heap, mapping, modules, plugins, process, signals};

static SETTINGS: OnceLock<Settings> = OnceLock::new();
static CONFIGURED: Mutex<Option<Settings>> = Mutex::new(None);

/// The settings. They are there before any hook is.
#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get()
}

/// To be called before the constructors of as many modules as possible. The first call starts the agent.
pub extern "C" fn before_constructors() {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if STARTED.swap(true, Relaxed) {
        modules::before_constructors();
    } else if state::start(create, hook_all).is_err() {
        write_line(b"inject: not recording: out of memory\n");
    }
}

pub fn write_line(line: &[u8]) {
    // SAFETY: it only reads the line.
    unsafe { hook::system_call(libc::SYS_write, [2, line.as_ptr() as usize, line.len(), 0, 0, 0]) };
}

pub fn say(text: std::fmt::Arguments<'_>) {
    write_line(format!("inject: {text}\n").as_bytes());
}

/// Whether an earlier module is the agent too, as when the launcher runs under a bare preload.
fn is_second_copy() -> bool {
    // SAFETY: no constructor has run, so no thread is loading anything.
    let mut agents =
        unsafe { hook::modules(|_| true) }.filter(|module| Exports::of(module).soname() == Some(b"libagent.so"));
    agents.next().is_some_and(|first| !modules::holds_agent(&first))
}

fn create() -> Option<State> {
    // SAFETY: it only reads what the kernel passed to the process.
    if is_second_copy() || unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return None;
    }
    let mut environment = Environment::initial();
    let (sender, settings, folder) = match environment.take_handoff() {
        Some((sender, settings)) => {
            let folder = Folder::new(settings.output.as_ref()?).ok()?;
            (Some(sender), settings, folder)
        }
        None if !is_asked_to_record(&environment) => return None,
        None => first_of_run(&environment).map(|(settings, folder)| (None, settings, folder))?,
    };
    // The counter's rate is known only afterwards.
    let needs_durations = settings.min_duration_ns != 0;
    let clock = if settings.system_clock || needs_durations || !clock::counter_is_reliable() {
        Clock::System
    } else {
        Clock::Counter
    };
    let place = Place::here();
    let info = Info {
        rank: folder::rank(|name| environment.variable(name)),
        page_size: hook::page_size() as u64,
        calls: calls::names(),
        events: settings.caught_events().0,
        function_globs: settings.functions.iter().map(ToString::to_string).collect(),
        followed: sender == Some(Sender::Agent),
        ..Info::of_this_process(place, clock, environment.arguments())
    };
    let handoff = process::Handoff::new(&settings, &folder);
    let recorder = Recorder::begin(folder.clone(), place, info).inspect_err(|error| {
        // Otherwise the trace tells of it, and the program's stderr is best left alone.
        if sender != Some(Sender::Agent) {
            say(format_args!("not recording: cannot write in {:?}: {error}", folder.path()));
        }
    });
    let recorder = recorder.ok()?;
    SETTINGS.set(settings).ok()?;
    Some(State::new(recorder, Some(handoff)))
}

/// A program that only links `libagent.so`, to subscribe, gets no trace.
fn is_asked_to_record(environment: &Environment) -> bool {
    // SAFETY: as in `is_second_copy`.
    let own = unsafe { hook::modules(|_| true) }.find(modules::holds_agent);
    let name = |path: &[u8]| Path::new(OsStr::from_bytes(path)).file_name().map(OsStr::to_owned);
    let mut preloaded = environment.variable("LD_PRELOAD").unwrap_or_default().split(|byte| b" :".contains(byte));
    preloaded.any(|path| own.is_some_and(|own| name(own.name().to_bytes()) == name(path)))
        || environment.variable("INJECT_OUTPUT").is_some()
}

/// Hooks what the process started with.
fn hook_all(state: &mut State) {
    // SAFETY: the loader has relocated everything, and is running the first constructor.
    unsafe { modules::meet(state, modules::threads(), |_| true) };
    // Subscribers need the heap hooked whatever they ask for, and it is best done while there is one thread.
    let heap = settings().is_some_and(|settings| settings.events.contains(Events::HEAP)) || plugins::are_wanted();
    signals::install();
    modules::add_hooks(state, Hooks { heap, system_calls: true });
}

/// Gives a setting its value for a start without a trace, in place of the environment's.
pub fn configure(name: &str, value: &[u8]) -> Result<(), SettingError> {
    CONFIGURED.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default().set(name, value)
}

fn settings_without_trace() -> Settings {
    let mut settings = CONFIGURED.lock().unwrap_or_else(PoisonError::into_inner).clone().unwrap_or_default();
    // SAFETY: the first only reads what the kernel passed to the process. The values are copied at once.
    unsafe {
        let variable =
            |name: &str| Some(CStr::from_ptr(libc::getenv(CString::new(name).ok()?.as_ptr()).as_ref()?).to_bytes());
        if libc::getauxval(libc::AT_SECURE) == 0 {
            settings.fill_from(variable).iter().for_each(|error| say(format_args!("{error}; using the default")));
        }
    }
    (settings.events, settings.subscribers, settings.vt_hooks, settings.toggle_signal) =
        (Events(0), Vec::new(), None, None);
    settings
}

/// Meets the modules of a process that is under way, where another thread may be half way through a `dlopen`.
fn meet_running() {
    let mut present = Vec::new();
    hook::with_modules(|modules| {
        present.extend(modules.map(|module| module.range()));
        // SAFETY: the list stands still, and the loader relocated itself first of all.
        state::with(|state| unsafe { modules::meet(state, modules::threads(), Module::is_loader) });
    });
    // This waits for that `dlopen`. What is relocated from now on is met through the loader's hooks.
    // SAFETY: it only writes the description.
    unsafe { libc::dladdr(meet_running as *const _, &mut std::mem::zeroed()) };
    hook::with_modules(|_| {
        // SAFETY: the list stands still, and these modules are relocated by now.
        state::with(|state| unsafe {
            modules::meet(state, modules::threads(), |module| present.contains(&module.range()))
        });
    });
}

/// Starts the agent if need be, with the hooks for these kinds of event.
pub fn for_subscriber(kinds: u32) -> rustix::io::Result<()> {
    // Not a `Once`: a constructor that subscribes would wait for it with the loader's lock held.
    static HOOKED: AtomicBool = AtomicBool::new(false);
    SETTINGS.get_or_init(settings_without_trace);
    state::start(|| Some(State::new(Recorder::off().ok()?, None)), |_| ())?;
    let wants_mappings = kinds & mapping::KINDS != 0;
    if wants_mappings && settings().is_some_and(|settings| settings.mmap_hook_mode == MmapHookMode::None) {
        return Err(Errno::NOTSUP);
    }
    if kinds != 0 && !HOOKED.load(Acquire) {
        meet_running();
        // The heap goes first: from then on, a linked agent that holds its lock never waits for the allocator's.
        state::with(|state| {
            modules::add_hooks(state, Hooks { heap: true, system_calls: false });
            heap::arm();
        });
        state::with(|state| modules::add_hooks(state, Hooks { heap: true, system_calls: true }));
        HOOKED.store(true, Release);
    }
    state::with(|state| {
        !(wants_mappings && state.modules.misses_mappings) && (kinds & gpu::KINDS == 0 || state.gpu.are_whole())
    })
    .filter(|&works| works)
    .map(drop)
    .ok_or(Errno::NOTSUP)
}

/// With a bare preload: reads the settings from the environment, and claims a folder.
fn first_of_run(environment: &Environment) -> Option<(Settings, Folder)> {
    let mut settings = Settings::default();
    for error in settings.fill_from(|name| environment.variable(name)) {
        say(format_args!("{error}; using the default"));
    }
    // The run's later programs may start elsewhere.
    let absolute = settings.subscribers.iter().filter_map(|path| Some(Folder::new(path).ok()?.path().to_owned()));
    let _ = settings.set("SUBSCRIBER", &trace::settings::join_paths(&Vec::from_iter(absolute)));
    if let Some(Ok(library)) =
        settings.vt_hooks.as_deref().filter(|path| rustix::fs::stat(*path).is_ok()).map(Folder::new)
    {
        let _ = settings.set("VT_HOOKS", library.path().as_os_str().as_bytes());
    }
    let program = OsStr::from_bytes(environment.arguments().next().unwrap_or_default());
    let path = settings.output.clone().unwrap_or_else(|| Folder::default_name(program));
    let run = RunId::of_job(|name| environment.variable(name));
    let claim = |folder: Folder| folder.claim(run, settings.overwrite).map(|()| folder);
    match Folder::new(&path).map_err(ClaimError::from).and_then(claim) {
        Ok(folder) => {
            if settings.output.is_none() {
                say(format_args!("recording into {path:?}"));
            }
            Some((settings, folder))
        }
        Err(error) => {
            let way_out = if error == ClaimError::Taken { "; set INJECT_OVERWRITE=yes to replace it" } else { "" };
            say(format_args!("not recording: cannot use {path:?}: {error}{way_out}"));
            None
        }
    }
}
