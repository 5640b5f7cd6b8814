//! Stands in for the default action of some signals.
//!
//! A handler of the program's own always comes first. The program sees the default where the agent's is, since
//! runtimes install theirs only over that, and setting the default brings the agent's back.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use hook::{is_readable, system_call};
use libc::{SIG_DFL, siginfo_t};

use crate::functions::{self, vampir};
use crate::start::settings;
use crate::thread;

/// The kernel's own structure.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Action {
    handler: usize,
    flags: usize,
    restorer: usize,
    mask: u64,
}

const SA_RESTORER: c_int = 0x0400_0000;

/// A bit for each signal that is caught, from 1.
static CAUGHT: LazyLock<u64> = LazyLock::new(|| {
    use libc::*;
    let ending = [
        SIGHUP, SIGINT, SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGUSR1, SIGSEGV, SIGUSR2, SIGPIPE, SIGALRM,
        SIGTERM, SIGXCPU, SIGXFSZ, SIGVTALRM, SIGPROF, SIGIO, SIGPWR, SIGSYS,
    ];
    let Some(settings) = settings() else { return 0 };
    let wanted = ending.into_iter().filter(|_| settings.vt_hooks.is_some()).chain(settings.toggle_signal);
    wanted.fold(0, |set, signal| set | 1 << (signal - 1))
});

/// Whether any signal is caught.
pub fn is_on() -> bool {
    *CAUGHT != 0
}

fn is_caught(signal: usize) -> bool {
    (1..=64).contains(&signal) && *CAUGHT >> (signal - 1) & 1 == 1
}

fn ours() -> Action {
    let flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART | SA_RESTORER;
    let (handler, restorer) = (arrived as *const () as usize, crate::arch::return_from_signal as *const () as usize);
    Action { handler, flags: flags as usize, restorer, mask: u64::MAX }
}

fn swap(signal: usize, new: Option<&Action>) -> Action {
    let (mut old, new) = (Action::default(), new.map_or(0, |new| std::ptr::from_ref(new) as usize));
    // SAFETY: the kernel reads and writes these two structures, and the handler suits any signal.
    unsafe { system_call(libc::SYS_rt_sigaction, [signal, new, &raw mut old as usize, 8, 0, 0]) };
    old
}

/// Takes over the caught signals that have their default action.
pub fn install() {
    (1..=64)
        .filter(|&signal| is_caught(signal) && swap(signal, None).handler == SIG_DFL)
        .for_each(|signal| _ = swap(signal, Some(&ours())));
}

/// Makes an `rt_sigaction`. Returns its result, or `None` if it is still to be made.
///
/// # Safety
///
/// The program must be about to make it.
pub unsafe fn follow(mut arguments: [usize; 6]) -> Option<isize> {
    let ([signal, new, old, ..], ours) = (arguments, ours());
    is_caught(signal as u32 as usize).then_some(())?;
    // SAFETY: the caller's promise. The first word is readable, and the kernel has written all of the old action.
    unsafe {
        if is_readable(new) && (new as *const usize).read_unaligned() == SIG_DFL {
            arguments[1] = &raw const ours as usize;
        }
        let result = system_call(libc::SYS_rt_sigaction, arguments);
        if result == 0 && old != 0 && (old as *const usize).read_unaligned() == ours.handler {
            (old as *mut Action).write_unaligned(Action::default());
        }
        Some(result)
    }
}

extern "C" fn arrived(signal: c_int, info: &siginfo_t, _context: *mut c_void) {
    if settings().is_some_and(|settings| settings.toggle_signal == Some(signal)) {
        // SAFETY: it points to this thread's `errno`.
        let (errno, saved) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
        functions::toggle();
        // SAFETY: as above.
        return unsafe { *errno = saved };
    }
    vampir::close(true);
    // It arrives again when this handler has returned, so a core dump shows the program as it was.
    swap(signal as usize, Some(&Action::default()));
    let again =
        [thread::pid() as usize, thread::tid() as usize, signal as usize, std::ptr::from_ref(info) as usize, 0, 0];
    // SAFETY: the kernel only reads the description.
    unsafe { system_call(libc::SYS_rt_tgsigqueueinfo, again) };
}
