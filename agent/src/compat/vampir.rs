//! Calls a library of VampirTrace's API hooks, as a subscriber to function events.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI64, AtomicPtr, AtomicU32};

use protocol::settings::VT_HOOK_NAMES;
use trace::clock::monotonic_ns;

use crate::loader::Source;
use crate::sources::functions;
use crate::subscribe::abi::{self, Event, Table};
use crate::subscribe::{as_callback, shared_lock};
use crate::sys::lock;
use crate::sys::thread::{self, static_thread_local};
use crate::sys::word_map::{WordMap, mix};

const UNKNOWN: u32 = u32::MAX;
const FUNCTION: u8 = 2;
const USER_REGION: u8 = 4;
const MPI: u8 = 8;

/// The library's hooks, in the order of [`VT_HOOK_NAMES`].
#[repr(C)]
struct Hooks {
    open: Option<extern "C" fn()>,
    close: Option<extern "C" fn()>,
    reset: Option<extern "C" fn()>,
    close_by_signal: Option<extern "C" fn()>,
    close_on_signal: Option<extern "C" fn()>,
    def_region: Option<extern "C" fn(u32, *const c_char, u32, u32, u32, *const c_char, u8, u32)>,
    enter: Option<extern "C" fn(u32, &mut u64, u32)>,
    exit: Option<extern "C" fn(u32, &mut u64)>,
    trace_on: Option<extern "C" fn(u32, u8)>,
    trace_off: Option<extern "C" fn(u32, u8, u8)>,
}

/// A thread, as the library knows it. It lasts for ever.
struct VtThread {
    index: u32,
    /// The value of [`FORKS`] when it was made.
    forks: u32,
    /// How many of its entries have had no exit.
    depth: AtomicU32,
    earlier: Option<&'static VtThread>,
}

struct Local {
    thread: Cell<Option<&'static VtThread>>,
}

static_thread_local!(Local, "inject_vampir_local");

/// Closes the library when the process exits without running its exit handlers.
pub struct Vampir;

impl Source for Vampir {
    fn name(&self) -> &'static str {
        "vampir"
    }

    fn before_exit(&self) {
        close(false);
    }
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();
/// The subscription, or 0 once the library is closed.
static HANDLE: AtomicI64 = AtomicI64::new(0);
/// The process that the library was last opened or reset in.
static PROCESS: AtomicU32 = AtomicU32::new(0);
/// How often a fork has reset the library.
static FORKS: AtomicU32 = AtomicU32::new(0);
static LATEST_THREAD: AtomicPtr<VtThread> = AtomicPtr::new(std::ptr::null_mut());
static THREADS: AtomicU32 = AtomicU32::new(0);
/// One more than each region's ID.
static REGIONS: WordMap = WordMap::new();
static REGION_COUNT: AtomicU32 = AtomicU32::new(0);

fn threads() -> impl Iterator<Item = &'static VtThread> {
    // SAFETY: it is null, or from a reference that lasts for ever.
    std::iter::successors(unsafe { LATEST_THREAD.load(Acquire).as_ref() }, |thread| thread.earlier)
}

fn own() -> Option<&'static VtThread> {
    let own = &Local::current().thread;
    let forks = FORKS.load(Relaxed);
    if own.get().is_none_or(|thread| thread.forks != forks) {
        own.set(lock::with(|_| {
            let index = if thread::tid() == thread::pid() { 0 } else { THREADS.fetch_add(1, Relaxed) + 1 };
            let thread =
                Box::leak(Box::new(VtThread { index, forks, depth: AtomicU32::new(0), earlier: threads().next() }));
            LATEST_THREAD.store(thread, Release);
            &*thread
        }));
    }
    own.get()
}

/// The ID of an event's region. The library hears of it before any thread can learn it.
fn region(hooks: &Hooks, event: &Event, thread: u32) -> u32 {
    let key = mix(event.name as u64, FORKS.load(Relaxed).into());
    if REGIONS.get(key) == 0 {
        shared_lock::acquire();
        if REGIONS.get(key) == 0 {
            let id = REGION_COUNT.fetch_add(1, Relaxed);
            // SAFETY: an event's name is a string.
            let name = unsafe { CStr::from_ptr(event.name) };
            let (group, kind) = match event.address {
                0 => (c"Application", USER_REGION),
                _ if name.to_bytes().starts_with(b"MPI_") => (c"MPI", MPI),
                _ => (c"Application", FUNCTION),
            };
            if let Some(define) = hooks.def_region {
                define(thread, event.name, UNKNOWN, UNKNOWN, UNKNOWN, group.as_ptr(), kind, id);
            }
            lock::with(|held| REGIONS.set(held, key, u64::from(id) + 1));
        }
        // SAFETY: this thread has acquired the lock above.
        unsafe { shared_lock::release() };
    }
    (REGIONS.get(key) as u32).wrapping_sub(1)
}

impl VtThread {
    /// Reports the exit of the innermost open call, and returns whether there was one. A call that was entered before
    /// the library was opened or reset is not open.
    fn exit(&self, hooks: &Hooks) -> bool {
        let is_open = self.depth.fetch_update(Relaxed, Relaxed, |depth| depth.checked_sub(1)).is_ok();
        if let Some(exit) = hooks.exit.filter(|_| is_open) {
            exit(self.index, &mut monotonic_ns());
        }
        is_open
    }
}

unsafe extern "C" fn forward(event: *mut Event, _: *mut c_void) -> c_int {
    // SAFETY: the dispatcher passes a valid event.
    let event = unsafe { &*event };
    let Some(hooks) = HOOKS.get() else { return 0 };
    let Some(thread) = own() else { return 0 };
    if event.kind == abi::ENTER {
        let region = region(hooks, event, thread.index);
        thread.depth.fetch_add(1, Relaxed);
        if let Some(enter) = hooks.enter {
            enter(thread.index, &mut monotonic_ns(), region);
        }
    } else {
        thread.exit(hooks);
    }
    0
}

fn open_hooks() -> Option<&'static Hooks> {
    HOOKS.get().filter(|_| HANDLE.load(Acquire) != 0)
}

extern "C" fn reset() {
    let Some(hooks) = open_hooks() else { return };
    PROCESS.store(thread::pid(), Relaxed);
    FORKS.fetch_add(1, Relaxed);
    LATEST_THREAD.store(std::ptr::null_mut(), Release);
    THREADS.store(0, Relaxed);
    as_callback(|| hooks.reset.inspect(|reset| reset()));
}

/// Finds a library's hooks, and opens it.
///
/// # Safety
///
/// It must be a handle from `dlopen`, whose functions with these names have VampirTrace's signatures.
pub unsafe fn open(library: *mut c_void, prefix: &str) -> Result<(), String> {
    // SAFETY: the library is open, and the name is a string.
    let look_up = |name: CString| unsafe { libc::dlsym(library, name.as_ptr()) } as usize;
    let find = |name: &str| CString::new(format!("{prefix}_{name}")).map_or(0, look_up);
    let found = as_callback(|| VT_HOOK_NAMES.map(find));
    // SAFETY: it only clears the failures of those searches.
    as_callback(|| unsafe { libc::dlerror() });
    if found == [0; _] {
        return Err(format!("it defines no hook whose name starts with {prefix}_"));
    }
    // SAFETY: each address is of a function with its field's signature, or 0, which is `None`.
    let hooks = HOOKS.get_or_init(|| unsafe { std::mem::transmute::<[usize; 10], Hooks>(found) });
    as_callback(|| hooks.open.inspect(|open| open()));
    functions::on_switch(switched);
    PROCESS.store(thread::pid(), Relaxed);
    // SAFETY: the callback needs no context, and the handler only calls the library.
    let handle = unsafe {
        as_callback(|| libc::pthread_atfork(None, None, Some(reset)));
        (Table::own().subscribe)(abi::ENTER | abi::EXIT, 0, 0, Some(forward), std::ptr::null_mut(), None)
    };
    HANDLE.store(handle.max(0), Release);
    if handle < 0 { Err(std::io::Error::from_raw_os_error(-handle as i32).to_string()) } else { Ok(()) }
}

/// Gives every open call its exit, and closes the library, unless that is done.
pub fn close(by_signal: bool) {
    // A child that shares this memory must leave it open.
    let Some(hooks) = open_hooks().filter(|_| PROCESS.load(Relaxed) == thread::pid()) else { return };
    let handle @ 1.. = HANDLE.swap(0, AcqRel) else { return };
    (Table::own().unsubscribe)(handle);
    as_callback(|| {
        threads().for_each(|thread| while thread.exit(hooks) {});
        if by_signal { hooks.close_by_signal.or(hooks.close_on_signal) } else { hooks.close }.inspect(|close| close());
    });
}

/// The calling thread's recording has been turned on or off.
fn switched(on: bool) {
    let Some((hooks, thread)) = open_hooks().and_then(|hooks| Some((hooks, own()?))) else { return };
    as_callback(|| match (on, hooks.trace_on, hooks.trace_off) {
        (true, Some(trace_on), _) => trace_on(thread.index, 1),
        (false, _, Some(trace_off)) => trace_off(thread.index, 1, 0),
        _ => {}
    });
}
