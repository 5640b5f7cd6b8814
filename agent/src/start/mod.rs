//! Starts the agent: `preloaded`, to write a trace, or else when the first subscriber comes.

mod preloaded;

use std::ffi::{CStr, CString};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, OnceLock, PoisonError};

use hook::Module;
use hook::symbols::Exports;
use protocol::settings::{Level, MmapHookMode, SettingError, Settings};
use rustix::io::Errno;
use trace::record::Events;
use trace::record::Owner;

use crate::modules::Hooks;
use crate::recording::Recorder;
use crate::state::{self, State};
use crate::{abi, diagnostics, gpu, heap, log, mapping, modules, plugins, signals};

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
    } else if state::start(|| preloaded::create(&SETTINGS), hook_all).is_err() {
        log::write(b"inject: not recording: out of memory\n");
    }
}

/// Says so if blocks were allocated already. The agent starts first unless another library asks to, as libpthread
/// does before glibc 2.34.
fn admit_late_start(state: &mut State) {
    let modules = state.modules.all();
    let Some(first) = modules.iter().find(|known| !known.is_agent && known.module.asks_to_start_first()) else {
        return;
    };
    let mut of_libc = modules.iter().filter(|known| known.owner == Owner::Libc);
    let Some(address) = of_libc.find_map(|known| Some(Exports::of(&known.module).function("mallinfo")?.address)) else {
        return;
    };
    // SAFETY: that is its type. It allocates nothing, and there is no other thread.
    let used = unsafe { std::mem::transmute::<usize, extern "C" fn() -> libc::mallinfo>(address)() };
    if used.uordblks != 0 || used.hblkhd != 0 {
        state
            .recorder
            .blind(format!("blocks were allocated before the agent started, since {} starts first", first.name()));
    }
}

/// Hooks what the process started with.
fn hook_all(state: &mut State) {
    // SAFETY: the loader has relocated everything, and is running the first constructor.
    unsafe { modules::meet(state, modules::threads(), |_| true) };
    // Subscribers need the heap hooked whatever they ask for, and it is best done while there is one thread.
    let is_wanted = |settings: &Settings| {
        settings.caught_events().contains(Events::HEAP) || settings.alloc_align > heap::USUAL_ALIGNMENT
    };
    let heap = settings().is_some_and(is_wanted) || plugins::are_wanted();
    if heap {
        admit_late_start(state);
    }
    heap::pin_mmap_threshold(state);
    diagnostics::prepare_thread(state);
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
            let errors = settings.fill_from(variable);
            errors
                .iter()
                .filter(|_| settings.log_level >= Level::Warn)
                .for_each(|error| log::say(format_args!("{error}; using the default")));
        }
    }
    settings.without_trace()
}

/// The settings, which are read now if the agent has not started.
pub fn settle() -> &'static Settings {
    SETTINGS.get_or_init(settings_without_trace)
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
    let settings = settle();
    let wants_heap = kinds & (abi::ALLOC | abi::FREE | abi::ALLOC_FAILED | abi::HEAP_CALL) != 0;
    if kinds != 0 && settings.is_off || wants_heap && !settings.malloc_hooks && !settings.malloc_reloc {
        return Err(Errno::NOTSUP);
    }
    state::start(|| Some(State::new(Recorder::off().ok()?, None)), |_| ())?;
    let wants_mappings = kinds & mapping::KINDS != 0;
    if wants_mappings && settings.mmap_hook_mode == MmapHookMode::None {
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
