//! What happens on a fatal signal, and on those that ask for stacks or a freeze. It all runs in a signal handler.
//!
//! `backtrace` prints a thread's stack, and `gdb` has a debugger print them all.

mod backtrace;
mod gdb;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use hook::system_call;
use libc::{siginfo_t, ucontext_t};
use protocol::notice::Notice;
use protocol::settings::Backtracer;
use rustix::process::{PTracer, set_ptracer};

use self::backtrace::{Backtrace, print};
use crate::start::settings;
use crate::state::{self, State};
use crate::thread::{self, Thread};
use crate::{memory, signals};

/// Also the program's own handlers run on it, if they ask for a stack and it has none.
const SIGNAL_STACK_BYTES: usize = 256 << 10;
/// In the `si_errno` of a signal with which one thread asks another for its stack.
const ASKED: c_int = 0x696e6a;

/// The stacks for signal handlers, by [`Thread::key`]. A thread takes over that of the one that had its storage.
#[derive(Default)]
pub struct Stacks(BTreeMap<usize, usize>);

/// Whether fatal signals are caught, and so need a stack that has not overflowed.
pub fn wants_stacks() -> bool {
    settings().is_some_and(|settings| settings.backtrace || settings.freeze_on_error)
}

/// Gives the calling thread such a stack, unless it has one.
pub fn prepare_thread(state: &mut State) {
    let mut old = libc::stack_t { ss_sp: std::ptr::null_mut(), ss_flags: 0, ss_size: 0 };
    // SAFETY: the kernel reads and writes these two descriptions, and no other live thread has that stack.
    unsafe {
        if wants_stacks()
            && system_call(libc::SYS_sigaltstack, [0, &raw mut old as usize, 0, 0, 0, 0]) == 0
            && old.ss_flags == libc::SS_DISABLE
        {
            let make = || memory::map::<[u8; SIGNAL_STACK_BYTES]>().map_or(0, |stack| stack.as_ptr() as usize);
            let stack @ 1.. = *state.signal_stacks.0.entry(Thread::current().key()).or_insert_with(make) else {
                return;
            };
            let new = libc::stack_t { ss_sp: stack as *mut _, ss_flags: 0, ss_size: SIGNAL_STACK_BYTES };
            system_call(libc::SYS_sigaltstack, [&raw const new as usize, 0, 0, 0, 0, 0]);
        }
    }
}

/// Waits until something is so, for at most this many milliseconds, and says whether it is.
fn wait_until(most_ms: u32, is_so: impl Fn() -> bool) -> bool {
    (0..most_ms).any(|_| {
        is_so() || {
            _ = rustix::thread::nanosleep(&rustix::thread::Timespec { tv_sec: 0, tv_nsec: 1_000_000 });
            false
        }
    })
}

fn say(line: impl FnOnce() -> String) {
    print(|_| Notice { before: vec![line()], ..Notice::default() });
}

/// Tries the ways of `BACKTRACE_TYPE` in order.
fn show_stacks(built_in: impl Fn()) {
    for way in settings().iter().flat_map(|settings| &settings.backtrace_types) {
        match way {
            Backtracer::BuiltIn => return built_in(),
            Backtracer::Gdb if gdb::show_all_threads() => return,
            Backtracer::Gdb => say(|| "gdb gave no backtrace: it is not in PATH, or may not attach".into()),
        }
    }
}

static CONTINUED: AtomicBool = AtomicBool::new(false);

/// Notes a `SIGCONT`.
pub fn thaw() {
    CONTINUED.store(true, Release);
}

/// Says how to attach a debugger, and stops the process until it is continued.
pub fn freeze() {
    let (pid, _) = (thread::pid() as usize, set_ptracer(PTracer::Any));
    CONTINUED.store(false, Release);
    // Whoever reads the line may be quicker than this thread, and stopping would discard their signal.
    signals::catching(libc::SIGCONT, || {
        say(|| format!("frozen. On this host, attach with: gdb -p {pid}  and go on with: kill -CONT {pid}"));
        let mut pending = 0u64;
        // SAFETY: the first writes one word, and the second only sends a signal.
        unsafe {
            system_call(libc::SYS_rt_sigpending, [&raw mut pending as usize, 8, 0, 0, 0, 0]);
            if pending >> (libc::SIGCONT - 1) & 1 == 0 && !CONTINUED.load(Acquire) {
                system_call(libc::SYS_tgkill, [pid, thread::tid() as usize, libc::SIGSTOP as usize, 0, 0, 0]);
            }
        }
    });
    let _ = set_ptracer(PTracer::None);
}

/// Does what the settings ask for before the process dies of a signal.
pub fn crash(signal: c_int, info: &siginfo_t, context: &ucontext_t) {
    static CRASHED: AtomicU32 = AtomicU32::new(0);
    let Some(settings) = settings().filter(|_| wants_stacks()) else { return };
    if CRASHED.swap(thread::pid(), AcqRel) == thread::pid() {
        // The thread that was first ends the process.
        wait_until(u32::MAX, || false);
    }
    let backtrace = Backtrace::of(context);
    backtrace.record(signal);
    say(|| {
        let place = if info.si_code > 0 {
            // SAFETY: the signal of a fault has an address.
            format!(" at address {:#x}", unsafe { info.si_addr() } as usize)
        } else {
            String::new()
        };
        format!("{}{place} in thread {}", protocol::signal_name(signal).unwrap_or("a signal"), thread::tid())
    });
    if settings.backtrace {
        show_stacks(|| print(|state| Notice { frames: backtrace.frames(state), ..Notice::default() }));
        print(|state| Notice { before: backtrace::last_events(state), ..Notice::default() });
    }
    if settings.freeze_on_error {
        freeze();
    }
}

/// Sends every other thread the signal, and returns how many there are.
fn ask_others(signal: c_int) -> u32 {
    let ask = |tid: &u32| {
        // SAFETY: zeros are a valid description, which the kernel only reads.
        unsafe {
            let mut info: siginfo_t = std::mem::zeroed();
            (info.si_signo, info.si_errno, info.si_code) = (signal, ASKED, libc::SI_QUEUE);
            let arguments = [thread::pid() as usize, *tid as usize, signal as usize, &raw const info as usize, 0, 0];
            *tid != thread::tid() && system_call(libc::SYS_rt_tgsigqueueinfo, arguments) == 0
        }
    };
    let tasks = || trace::file::list(c"/proc/self/task").unwrap_or_default();
    state::with(|_| tasks().iter().filter_map(|name| name.to_str().ok()?.parse().ok()).filter(ask).count() as u32)
        .unwrap_or(0)
}

/// Prints every thread's stack and the memory held. Says whether the signal was the user's, and not another thread's.
pub fn dump(signal: c_int, info: &siginfo_t, context: &ucontext_t) -> bool {
    static ANSWERS: AtomicU32 = AtomicU32::new(0);
    let backtrace = Backtrace::of(context);
    let show_own = || {
        print(|state| Notice {
            before: vec![format!("thread {}", thread::tid())],
            frames: backtrace.frames(state),
            ..Notice::default()
        })
    };
    if info.si_errno == ASKED {
        ANSWERS.fetch_add(1 << 16, AcqRel);
        show_own();
        ANSWERS.fetch_add(1, AcqRel);
        return false;
    }
    show_stacks(|| {
        ANSWERS.store(0, Release);
        show_own();
        // The upper half counts those that have begun, and the lower those that are done.
        let (asked, begun) = (ask_others(signal), || ANSWERS.load(Acquire) >> 16);
        wait_until(1000, || begun() >= asked);
        wait_until(60_000, || ANSWERS.load(Acquire) & 0xffff >= begun());
        if let silent @ 1.. = asked.saturating_sub(begun()) {
            say(|| format!("threads that block the signal, and are not shown: {silent}"));
        }
    });
    print(|state| {
        let resident = protocol::residency::total("thread-self", state.recorder.info.page_size)
            .map_or(0, |total| total.resident_bytes);
        let before = vec![format!("resident: {:.1} MiB", resident as f64 / f64::from(1 << 20))];
        Notice { before, sum_up: Some(thread::pid()), ..Notice::default() }
    });
    true
}
