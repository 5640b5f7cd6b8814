//! Starts the agent: reads its settings, opens the trace, and hooks what is loaded.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hook::Patcher;
use hook::symbols::Exports;
use trace::clock::{self, Clock};
use trace::folder::{self, ClaimError, Folder, Place, RunId};
use trace::handoff::Sender;
use trace::message::Info;
use trace::settings::{Events, MmapHookMode, Settings};

use crate::environment::Environment;
use crate::recording::Recorder;
use crate::state::{self, State};
use crate::{calls, modules, process};

static SETTINGS: OnceLock<Settings> = OnceLock::new();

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
    } else if state::start(create, modules::hook_all).is_err() {
        write_line(b"inject: not recording: out of memory\n");
    }
}

fn write_line(line: &[u8]) {
    // SAFETY: it only reads the line.
    unsafe { hook::system_call(libc::SYS_write, [2, line.as_ptr() as usize, line.len(), 0, 0, 0]) };
}

fn say(text: std::fmt::Arguments<'_>) {
    write_line(format!("inject: {text}\n").as_bytes());
}

/// Whether an earlier module is the agent too, as when the launcher runs under a bare preload.
fn is_second_copy() -> bool {
    // SAFETY: no constructor has run, so no thread is loading anything.
    let mut agents =
        unsafe { hook::modules(|_| true) }.filter(|module| Exports::of(module).soname() == Some(b"libagent.so"));
    agents.next().is_some_and(|first| !modules::is_agent(&first))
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
        None => first_of_run(&environment).map(|(settings, folder)| (None, settings, folder))?,
    };
    let clock = if !settings.system_clock && clock::counter_is_reliable() { Clock::Counter } else { Clock::System };
    let place = Place::here();
    let info = Info {
        rank: folder::rank(|name| environment.variable(name)),
        page_size: hook::page_size() as u64,
        calls: calls::names(),
        events: settings.events.0 & !if settings.mmap_hook_mode == MmapHookMode::None { Events::MAP.0 } else { 0 },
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
    SETTINGS.set(settings).ok()?;
    Some(State {
        recorder: recorder.ok()?,
        patcher: Patcher::new(),
        modules: Default::default(),
        stacks: Default::default(),
        heap: Default::default(),
        segments: Default::default(),
        handoff,
    })
}

/// With a bare preload: reads the settings from the environment, and claims a folder.
fn first_of_run(environment: &Environment) -> Option<(Settings, Folder)> {
    let mut settings = Settings::default();
    for error in settings.fill_from(|name| environment.variable(name)) {
        say(format_args!("{error}; using the default"));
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
