//! The process's interpreter, and when its threads may read it.
//!
//! A thread reads its own frames, with or without the GIL. Nobody else changes those, until the interpreter shuts down and
//! frees the frames of daemon threads. So a reader counts itself in and then checks that the shutdown has not begun. Once
//! it has, the first call that unmaps memory waits for the readers that are left.

use std::cell::Cell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use super::layout::Layout;
use super::memory::Memory;
use crate::sys::thread::{self, static_thread_local};

/// A reader that a signal handler has left by `longjmp` never counts itself out, so the wait for readers ends after this.
const MAX_WAIT_MS: u32 = 2000;

/// A function of the interpreter's that only returns a pointer or a flag from its memory.
pub type Getter = unsafe extern "C" fn() -> usize;

pub struct Interpreter {
    pub layout: Layout,
    /// The addresses of its module.
    pub module: Range<usize>,
    /// The code of the evaluation loop, in versions that have no other way to tell its frames.
    pub evaluation_loop: Vec<Range<usize>>,
    /// `PyGILState_GetThisThreadState`.
    pub own_state: Getter,
    /// `Py_IsFinalizing`, which returns an `int`.
    pub is_finalizing: Getter,
    /// For versions that have a [`Layout::thread_id`].
    pub subinterpreters: Option<Subinterpreters>,
    /// Whether every call that unmaps memory comes through [`before_unmap`].
    pub hears_of_unmaps: bool,
}

pub struct Subinterpreters {
    /// `PyInterpreterState_Head` and `PyInterpreterState_Main`, which differ while there is a subinterpreter.
    pub newest: Getter,
    pub main: Getter,
    /// `_PyThreadState_UncheckedGet`: the state of the thread that holds the GIL.
    pub holder: Getter,
}

struct Local {
    is_asking: Cell<bool>,
}

static_thread_local!(Local, "inject_python_local");

/// A count of readers, on a cache line of its own.
#[repr(align(64))]
struct Readers(AtomicUsize);

/// The latest interpreter. It is never freed.
static CURRENT: AtomicPtr<Interpreter> = AtomicPtr::new(ptr::null_mut());
static IS_UNLOADED: AtomicBool = AtomicBool::new(false);
static READERS: [Readers; 16] = [const { Readers(AtomicUsize::new(0)) }; _];
/// Whether readers have been waited for since the shutdown began.
static HAS_WAITED: AtomicBool = AtomicBool::new(false);

/// Whether the process has ever had an interpreter that can be read.
#[inline(always)]
pub fn is_present() -> bool {
    !CURRENT.load(Relaxed).is_null()
}

fn current() -> Option<&'static Interpreter> {
    // SAFETY: the pointer is null or from a leaked box.
    unsafe { CURRENT.load(Acquire).as_ref() }
}

/// The addresses of the interpreter that is being read, if it is still loaded.
pub fn loaded_module() -> Option<Range<usize>> {
    current().filter(|_| !IS_UNLOADED.load(Relaxed)).map(|interpreter| interpreter.module.clone())
}

pub(super) fn set(interpreter: Interpreter) {
    CURRENT.store(Box::leak(Box::new(interpreter)), Release);
    IS_UNLOADED.store(false, SeqCst);
}

/// Stops reading the interpreter, whose module is about to be unmapped or let go of.
pub fn unload() {
    IS_UNLOADED.store(true, SeqCst);
    HAS_WAITED.store(false, Relaxed);
}

/// Whether the calling thread is in a function of the interpreter's that the agent has called.
pub fn is_asking() -> bool {
    is_present() && Local::current().is_asking.get()
}

/// Forgets the readers among the threads that a fork has left behind.
pub(in crate::record) fn after_fork() {
    READERS.iter().for_each(|readers| readers.0.store(0, Relaxed));
}

#[inline(always)]
fn ask(getter: Getter) -> usize {
    let is_asking = &Local::current().is_asking;
    is_asking.set(true);
    // SAFETY: a getter needs neither the GIL nor a started interpreter, and `read` keeps its module mapped.
    let answer = unsafe { getter() };
    is_asking.set(false);
    answer
}

/// Runs `work` while the calling thread's frames stay mapped, unless the interpreter is shutting down or gone.
#[inline(always)]
pub(super) fn read<T>(work: impl FnOnce(&'static Interpreter) -> T) -> Option<T> {
    let readers = &READERS[(thread::key() >> 12).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60].0;
    readers.fetch_add(1, SeqCst);
    let running = (!IS_UNLOADED.load(SeqCst)).then(current).flatten();
    let result = running.filter(|interpreter| ask(interpreter.is_finalizing) as i32 == 0).map(work);
    readers.fetch_sub(1, Release);
    result
}

/// Whether the process has an interpreter, and that is shutting down or gone.
pub fn is_finalizing() -> bool {
    is_present() && read(|_| ()).is_none()
}

/// Must come before each call that may make memory unreadable.
#[inline(always)]
pub fn before_unmap() {
    #[inline(never)]
    fn wait_if_shutting_down() {
        let has_waited = HAS_WAITED.load(Acquire);
        if read(|_| ()).is_some() {
            // An interpreter can be started again.
            if has_waited {
                HAS_WAITED.store(false, Relaxed);
            }
        } else if !has_waited {
            let mut waited_ms = 0;
            for Readers(readers) in &READERS {
                while readers.load(SeqCst) != 0 && waited_ms < MAX_WAIT_MS {
                    thread::sleep_us(1000);
                    waited_ms += 1;
                }
            }
            HAS_WAITED.store(true, Release);
        }
    }
    if is_present() {
        wait_if_shutting_down();
    }
}

impl Interpreter {
    /// The address of the calling thread's `PyThreadState`, or 0.
    #[inline(always)]
    pub(super) fn thread_state(&self, memory: &mut Memory) -> usize {
        let own = ask(self.own_state);
        let Some((functions, thread_id)) = self.subinterpreters.as_ref().zip(self.layout.thread_id) else { return own };
        let holder = ask(functions.holder);
        if holder == own || holder == 0 || ask(functions.newest) == ask(functions.main) {
            return own;
        }
        // If it is another thread's state, it may have been freed since.
        memory.forget_pages();
        // SAFETY: it only reads the thread pointer.
        let this_thread = unsafe { libc::pthread_self() } as usize;
        if memory.read(holder + thread_id) == Some(this_thread) { holder } else { own }
    }
}
