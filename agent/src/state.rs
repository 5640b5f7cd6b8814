//! Everything that the agent changes rarely, behind one lock.
//!
//! The holder has signals blocked and calls nothing of the program's, so whoever waits for the lock
//! gets it, whatever locks of the program's it holds itself.

use std::cell::UnsafeCell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use hook::Patcher;
use rustix::io::{self, Errno};
use rustix::thread::futex;

use crate::shelter::{Stack, without_signals};
use crate::thread::Thread;
use crate::{diagnostics, functions, gpu, heap, hub, mapping, memory, modules, process, recording, stack, table};

pub struct State {
    pub recorder: recording::Recorder,
    pub patcher: Patcher,
    pub modules: modules::Loaded,
    pub stacks: stack::Store,
    pub tables: table::Writer,
    pub heap: heap::Hooks,
    pub gpu: gpu::Hooks,
    pub functions: functions::Registry,
    pub segments: mapping::Segments,
    pub signal_stacks: diagnostics::Stacks,
    /// None if there is no trace to go on with.
    pub handoff: Option<process::Handoff>,
}

/// A page that the kernel clears in a forked child, however the child was made.
pub struct Wiped {
    /// 0 if free, 1 if held, 2 if someone may be waiting too.
    lock: AtomicU32,
    /// The complement of the image's serial number. A thread that has not met the image, or has
    /// been copied out of it, holds a number that does not match.
    image: AtomicU32,
    /// The number of the current [`Era`].
    era: AtomicU32,
}

/// A stretch of time in which nothing that a shortcut relies on has changed. What has been found to hold within one
/// need not be looked at again until it is over. A fork ends it, and so does [`end_era`].
#[derive(Clone, Copy)]
pub struct Era {
    /// It is odd.
    pub number: u32,
    page: &'static Wiped,
}

impl Era {
    /// To be taken before looking at what it is to vouch for.
    pub fn current() -> Option<Self> {
        WIPED.get().map(|&page| Self { number: page.era.load(SeqCst), page }).filter(|era| era.number != 0)
    }

    #[inline(always)]
    pub fn is_over(self) -> bool {
        self.page.era.load(Relaxed) != self.number
    }
}

/// To be called after each change that a shortcut must not miss.
pub fn end_era() {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    if let Some(wiped) = WIPED.get() {
        wiped.era.swap(NEXT.fetch_add(2, SeqCst), SeqCst);
    }
}

struct Shared(UnsafeCell<Option<State>>);

// SAFETY: it is reached only with the lock held.
unsafe impl Sync for Shared {}

static WIPED: OnceLock<&'static Wiped> = OnceLock::new();
static STATE: Shared = Shared(UnsafeCell::new(None));
static STACK: Stack<{ 512 << 10 }> = Stack::new();
/// Stays set if a change was left half made: by a panic, or by a thread that a fork left behind.
static CHANGING: AtomicBool = AtomicBool::new(false);

static FORKS_WIPE: AtomicBool = AtomicBool::new(false);

/// Whether the kernel does clear that page. If not, only the forks that libc makes are noticed.
pub fn forks_wipe() -> bool {
    FORKS_WIPE.load(Relaxed)
}

impl Wiped {
    fn lock(&self) {
        if self.lock.compare_exchange(0, 1, Acquire, Relaxed).is_err() {
            while self.lock.swap(2, Acquire) != 0 {
                let _ = futex::wait(&self.lock, futex::Flags::PRIVATE, 2, None);
            }
        }
    }

    fn unlock(&self) {
        if self.lock.swap(0, Release) == 2 {
            let _ = futex::wake(&self.lock, futex::Flags::PRIVATE, 1);
        }
    }
}

/// Whether the image with this serial number is the one that the process is running.
#[inline(always)]
pub fn is_current(serial: u32) -> bool {
    WIPED.get().is_some_and(|wiped| wiped.image.load(Relaxed) == !serial)
}

impl State {
    pub fn new(recorder: recording::Recorder, handoff: Option<process::Handoff>) -> Self {
        let (modules, stacks, tables, heap, gpu, functions, segments, signal_stacks) = Default::default();
        Self {
            recorder,
            patcher: Patcher::new(),
            modules,
            stacks,
            tables,
            heap,
            gpu,
            functions,
            segments,
            signal_stacks,
            handoff,
        }
    }

    /// Begins a new image if the process is a child that has none yet.
    pub fn notice_fork(&mut self, certain: bool) {
        if certain || !is_current(self.recorder.serial()) || self.recorder.is_unnoticed_copy() {
            hub::begin_child();
            Thread::current().sampler.begin_child();
            self.recorder.begin_child();
            self.stacks.forget_stacks();
            self.modules.announce_all(&mut self.recorder);
            self.make_current();
        }
    }

    fn make_current(&self) {
        if let Some(wiped) = WIPED.get() {
            wiped.image.store(!self.recorder.serial(), Relaxed);
        }
        end_era();
    }
}

/// Runs `work` under the lock, with signals blocked, on the caller's own stack.
pub fn exclusive<T>(work: impl FnOnce() -> T) -> T {
    let thread = Thread::current();
    let Some(wiped) = WIPED.get().filter(|_| !thread.has_state.get()) else { return work() };
    without_signals(|| {
        wiped.lock();
        thread.has_state.set(true);
        let result = work();
        thread.has_state.set(false);
        wiped.unlock();
        result
    })
}

fn locked<T>(work: impl FnOnce(&mut Option<State>) -> Option<T>) -> Option<T> {
    if WIPED.get().is_none() || Thread::current().has_state.get() {
        return None;
    }
    exclusive(|| {
        let finished = match CHANGING.swap(true, Relaxed) {
            // SAFETY: the lock guards the stack and the state, and signals are blocked.
            false => unsafe { STACK.run(|| work(&mut *STATE.0.get())) },
            true => None,
        };
        match finished {
            Some(_) => CHANGING.store(false, Relaxed),
            None => recording::lose(Errno::NOTRECOVERABLE),
        }
        finished.flatten()
    })
}

/// Unless there is a state, makes one with `create`, which may decline, and lets `install` hook the process.
pub fn start(create: impl FnOnce() -> Option<State>, install: impl FnOnce(&mut State)) -> io::Result<()> {
    if WIPED.get().is_none() {
        let page = memory::map::<Wiped>()?;
        // SAFETY: the page is ours, and zeros are a valid `Wiped`. Advice that does not exist does nothing.
        let is_taken = |advice: i32| unsafe { hook::system_call(libc::SYS_madvise, [page.as_ptr() as usize, 1, advice as usize, 0, 0, 0]) } == 0;
        // A system that takes any advice follows none.
        FORKS_WIPE.store(is_taken(libc::MADV_WIPEONFORK) && !is_taken(i32::MAX), Relaxed);
        // SAFETY: as above; it is never unmapped.
        let _ = WIPED.set(unsafe { page.as_ref() });
    }
    locked(|slot| {
        slot.is_none().then_some(())?;
        let state = slot.insert(create()?);
        state.make_current();
        hub::table().running.store(1, Release);
        install(state);
        Some(())
    });
    Ok(())
}

/// Begins a new image if the process is a child that has none yet.
#[inline(always)]
pub fn notice_fork() {
    #[cold]
    fn begin() {
        with(|_| ());
    }
    if WIPED.get().is_some_and(|wiped| wiped.image.load(Relaxed) == 0) {
        begin();
    }
}

/// Runs `work` on the state. Returns `None` if the agent is off or has failed; the trace then says so.
pub fn with<T>(work: impl FnOnce(&mut State) -> T) -> Option<T> {
    locked(|slot| {
        let state = slot.as_mut()?;
        state.notice_fork(false);
        Some(work(state))
    })
}
