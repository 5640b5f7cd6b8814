//! Starts the agent for a subscriber, without a trace, or gives a running agent the hooks that subscribers need.

use std::ffi::{CStr, CString};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

use protocol::settings::{Level, SettingError, Settings};
use rustix::io::{self, Errno};

use super::sources;
use crate::loader::{self, Source};
use crate::sources::heap::{self, Heap};
use crate::subscribe::slots::{self, Subscriber};
use crate::subscribe::{self, abi, watchdog};
use crate::sys::lock::{self, Held};
use crate::sys::{log, settings};

/// The values that [`configure`] has been given.
static CONFIGURED: Mutex<Option<Settings>> = Mutex::new(None);

/// Whether the hooks that subscribers need are in. Not a `Once`: a constructor that subscribes would wait for it with the
/// loader's lock held.
static IS_HOOKED: AtomicBool = AtomicBool::new(false);
static HAS_CALLBACK_HEAP: AtomicBool = AtomicBool::new(false);

/// Whether the program may hold blocks from the agent's memory, so that its allocator must stay hooked for good.
pub fn has_callback_heap() -> bool {
    HAS_CALLBACK_HEAP.load(Relaxed)
}

/// Has callbacks allocate from the agent's memory, or says why they cannot. `hook_heap` must hook the heap if it is not.
pub fn enable_callback_heap(held: Held<'_>, hook_heap: impl FnOnce()) -> Result<(), String> {
    heap::enable_callback_heap(held, hook_heap).map(|()| HAS_CALLBACK_HEAP.store(true, Relaxed))
}

/// Has the next subscriber hook the process again, since an attacher has taken the hooks out.
pub fn forget_hooks() {
    IS_HOOKED.store(false, Release);
}

/// Gives a setting its value for a start without a trace, in place of the environment's.
pub fn configure(name: &str, value: &[u8]) -> Result<(), SettingError> {
    CONFIGURED.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default().set(name, value)
}

fn read_settings() -> Settings {
    let mut settings = CONFIGURED.lock().unwrap_or_else(PoisonError::into_inner).clone().unwrap_or_default();
    let variable = |name: &str| {
        // SAFETY: `getenv` returns null or a string, which is copied before this thread can change the environment.
        unsafe { Some(CStr::from_ptr(libc::getenv(CString::new(name).ok()?.as_ptr()).as_ref()?).to_bytes()) }
    };
    // SAFETY: it only reads what the kernel passed to the process.
    if unsafe { libc::getauxval(libc::AT_SECURE) } == 0 {
        let errors = settings.fill_from(variable);
        for error in errors.iter().filter(|_| settings.log_level >= Level::Warn) {
            log::print(format_args!("{error}; using the default"));
        }
    }
    settings.without_trace()
}

/// The settings, which are read now if the agent has not started.
pub fn settings() -> &'static Settings {
    settings::get_or_init(read_settings)
}

/// Starts the agent if need be, with the hooks for these `abi` kinds of event. With no kinds, nothing is hooked.
pub fn prepare_for_subscriber(kinds: u32) -> io::Result<()> {
    let check =
        || lock::with(|held| loader::can_deliver(held, kinds)).unwrap_or(false).then_some(()).ok_or(Errno::NOTSUP);
    if settings().is_off && kinds != 0 {
        return Err(Errno::NOTSUP);
    }
    sources::start(|_| true, |_| ());
    // An attacher that has let go leaves the agent started, and marked as not running.
    abi::Table::own().running.store(1, Release);
    if kinds != 0 && !IS_HOOKED.load(Acquire) {
        // What the settings turn off is refused before anything is hooked.
        check()?;
        loader::discover_in_running_process();
        // The heap goes first: from then on, a linked agent that holds its lock never waits for the allocator's.
        let hook_heap = |held: Held<'_>| {
            enable_callback_heap(held, || {
                loader::enable(held, loader::threads(), |source| source.name() == Heap.name())
            })
            .inspect_err(|reason| log::at(Level::Warn, format_args!("cannot subscribe: {reason}")))
            .ok()
        };
        lock::with(hook_heap).flatten().ok_or(Errno::NOTSUP)?;
        lock::with(|held| loader::enable(held, loader::threads(), |_| true));
        IS_HOOKED.store(true, Release);
    }
    check()
}

/// Adds a subscription, with the hooks that it needs. Returns its handle, or a negated error after releasing its context.
///
/// # Safety
///
/// The subscriber's functions must be safe to call with its context, from any thread.
pub unsafe fn add_subscriber(subscriber: Subscriber, priority: i32, flags: u32) -> i64 {
    let Subscriber { kinds, callback, context, release, .. } = subscriber;
    let add = || {
        let is_locked = flags & (abi::LOCKED | abi::REPLAY) != 0;
        // A locked callback's events may be queued, and a call cannot wait in a queue to be changed.
        let queues_calls = is_locked && kinds & (abi::HEAP_CALL | abi::MAPPING_CALL) != 0;
        let is_known = kinds >> abi::KINDS == 0 && flags & !abi::FLAGS == 0;
        let callback = callback.filter(|_| is_known && !queues_calls).ok_or(Errno::INVAL)?;
        if !subscribe::Local::current().is_in_callback() {
            loader::pin(callback as *const _, settings().pinning);
        }
        prepare_for_subscriber(if flags & abi::EXTERNAL == 0 { kinds } else { 0 })?;
        watchdog::install();
        slots::add(subscriber, priority, if is_locked { flags | abi::LOCKED } else { flags })
    };
    add().unwrap_or_else(|error| {
        if let Some(release) = release {
            // SAFETY: the function is for this context, which no slot has been given.
            unsafe { release(context) };
        }
        -i64::from(error.raw_os_error())
    })
}
