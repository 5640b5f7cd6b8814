//! Prints stacks: the dying thread's on a fatal signal, and every thread's on `BACKTRACE_SIGNAL`.

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use hook::system_call;
use libc::{siginfo_t, ucontext_t};
use protocol::notice::Notice;
use protocol::settings::Backtracer;

use super::backtrace::{self, Backtrace};
use super::freeze::freeze;
use super::print::{print, print_line, wait_until};
use super::{gdb, signal_stack};
use crate::sys::settings::settings;
use crate::sys::{lock, thread};

/// The `si_errno` of a signal with which one thread asks another for its stack.
const ASKED: c_int = 0x696e6a;

/// Tries the ways of `BACKTRACE_TYPE` in order.
fn show_stacks(built_in: impl Fn()) {
    for way in settings().iter().flat_map(|settings| &settings.backtrace_types) {
        match way {
            Backtracer::BuiltIn => return built_in(),
            Backtracer::Gdb if gdb::show_all_threads() => return,
            Backtracer::Gdb => print_line(|| "gdb gave no backtrace: it is not in PATH, or may not attach".into()),
        }
    }
}

/// Does what the settings ask for before the process dies of a signal.
pub fn crash(signal: c_int, info: &siginfo_t, context: &ucontext_t) {
    static CRASHED: AtomicU32 = AtomicU32::new(0);
    let Some(settings) = settings().filter(|_| signal_stack::is_wanted()) else { return };
    if CRASHED.swap(thread::pid(), AcqRel) == thread::pid() {
        // The thread that was first ends the process.
        wait_until(u32::MAX, || false);
    }
    let backtrace = Backtrace::of(context);
    backtrace.record(signal);
    print_line(|| {
        let place = if info.si_code > 0 {
            // SAFETY: the signal of a fault has an address.
            format!(" at address {:#x}", unsafe { info.si_addr() } as usize)
        } else {
            String::new()
        };
        format!("{}{place} in thread {}", protocol::signal_name(signal).unwrap_or("a signal"), thread::tid())
    });
    if settings.backtrace {
        show_stacks(|| print(|held| Notice { frames: backtrace.frames(held), ..Notice::default() }));
        print(|held| Notice { before: backtrace::last_events(held), ..Notice::default() });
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
            info.si_signo = signal;
            info.si_errno = ASKED;
            info.si_code = libc::SI_QUEUE;
            let arguments = [thread::pid() as usize, *tid as usize, signal as usize, &raw const info as usize, 0, 0];
            *tid != thread::tid() && system_call(libc::SYS_rt_tgsigqueueinfo, arguments) == 0
        }
    };
    let tasks = || trace::file::list(c"/proc/self/task").unwrap_or_default();
    lock::with(|_| tasks().iter().filter_map(|name| name.to_str().ok()?.parse().ok()).filter(ask).count() as u32)
        .unwrap_or(0)
}

/// Prints every thread's stack and the memory held. Returns whether the signal was the user's, and not another thread's.
pub fn dump(signal: c_int, info: &siginfo_t, context: &ucontext_t) -> bool {
    /// The upper half counts the threads that have begun to print, and the lower half those that are done.
    static ANSWERS: AtomicU32 = AtomicU32::new(0);
    let backtrace = Backtrace::of(context);
    let show_own = || {
        print(|held| Notice {
            before: vec![format!("thread {}", thread::tid())],
            frames: backtrace.frames(held),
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
        let asked = ask_others(signal);
        let begun = || ANSWERS.load(Acquire) >> 16;
        wait_until(1000, || begun() >= asked);
        wait_until(60_000, || ANSWERS.load(Acquire) & 0xffff >= begun());
        if let silent @ 1.. = asked.saturating_sub(begun()) {
            print_line(|| format!("threads that block the signal, and are not shown: {silent}"));
        }
    });
    print(|_| {
        let resident =
            protocol::residency::total("thread-self", hook::page_size() as u64).map_or(0, |total| total.resident_bytes);
        let before = vec![format!("resident: {:.1} MiB", resident as f64 / f64::from(1 << 20))];
        Notice { before, sum_up: Some(thread::pid()), ..Notice::default() }
    });
    true
}
