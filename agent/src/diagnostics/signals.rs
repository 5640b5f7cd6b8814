//! Stands in for the default action of some signals.
//!
//! A handler of the program's own always comes first. The program sees the default where the agent's is, since
//! runtimes install theirs only over that, and setting the default brings the agent's back.

use std::ffi::c_int;
use std::sync::LazyLock;

use hook::{SyscallSet, SystemCall, system_call};
use libc::{SIG_DFL, siginfo_t, ucontext_t};

use super::{freeze, signal_stack, stacks};
use crate::compat::vampir;
use crate::record::modules::modules;
use crate::sources::functions;
use crate::sys::lock::{self, Held};
use crate::sys::program_memory::read_value;
use crate::sys::settings::settings;
use crate::sys::{arch, foreign, thread};

/// The kernel's `struct sigaction`, which differs from libc's.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Action {
    handler: usize,
    flags: usize,
    restorer: usize,
    mask: u64,
}

const SA_RESTORER: c_int = 0x0400_0000;

/// The signals of a program's own errors.
const FAULTS: [c_int; 7] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTRAP, libc::SIGSYS];

/// A bit for each signal that is caught. Signal 1 has the lowest.
static CAUGHT: LazyLock<u64> = LazyLock::new(|| {
    use libc::*;
    let ending = [
        SIGHUP, SIGINT, SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGUSR1, SIGSEGV, SIGUSR2, SIGPIPE, SIGALRM,
        SIGTERM, SIGXCPU, SIGXFSZ, SIGVTALRM, SIGPROF, SIGIO, SIGPWR, SIGSYS,
    ];
    let Some(settings) = settings() else { return 0 };
    let is_wanted =
        |signal: &c_int| settings.vt_hooks.is_some() || signal_stack::is_wanted() && FAULTS.contains(signal);
    let commands = commands().into_iter().flatten();
    ending.into_iter().filter(is_wanted).chain(commands).fold(0, |set, signal| set | 1 << (signal - 1))
        & !settings.uncaught_signals
});

/// Whether any signal is caught.
pub fn catches_any() -> bool {
    *CAUGHT != 0
}

fn is_caught(signal: usize) -> bool {
    (1..=64).contains(&signal) && *CAUGHT >> (signal - 1) & 1 == 1
}

fn ours() -> Action {
    let restorer = arch::signal_restorer();
    let flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART | restorer.map_or(0, |_| SA_RESTORER);
    Action {
        handler: on_signal as *const () as usize,
        flags: flags as usize,
        restorer: restorer.unwrap_or(0),
        mask: u64::MAX,
    }
}

/// Returns the action of a signal, and sets a `new` one if there is one.
fn swap(signal: usize, new: Option<&Action>) -> Action {
    let mut old = Action::default();
    let new = new.map_or(0, |new| std::ptr::from_ref(new) as usize);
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
pub unsafe fn on_sigaction(call: &SystemCall) -> Option<isize> {
    let mut arguments = call.arguments;
    let [signal, new, old, ..] = arguments;
    let ours = ours();
    is_caught(signal as u32 as usize).then_some(())?;
    // SAFETY: the program was about to make this call. After a success the kernel has written all of the old action.
    unsafe {
        if read_value::<[usize; 4]>(new).is_some_and(|[handler, ..]| handler == SIG_DFL) {
            arguments[1] = &raw const ours as usize;
        }
        let result = system_call(libc::SYS_rt_sigaction, arguments);
        if result == 0 && old != 0 && (old as *const usize).read_unaligned() == ours.handler {
            (old as *mut Action).write_unaligned(Action::default());
        }
        Some(result)
    }
}

/// Runs `work` with the agent's handler in place of a signal's default action, if the signal has that.
pub fn catching(signal: c_int, work: impl FnOnce()) {
    let old = swap(signal as usize, None);
    if old.handler == SIG_DFL {
        swap(signal as usize, Some(&ours()));
    }
    work();
    swap(signal as usize, Some(&old));
}

/// The number of the system call at an address, if it is one that waits.
fn wait_at(address: usize) -> Option<i64> {
    let sites = |held: Held<'_>| {
        modules(held).at(address).map(|loaded| loaded.module.sites(&SyscallSet::default().with(arch::WAITS), &(0..0)))
    };
    lock::with(|held| sites(held)?.iter().find(|site| site.address == address)?.number)?
}

/// The signals that toggle recording, print stacks and freeze the process.
fn commands() -> [Option<c_int>; 3] {
    settings().map_or([None; 3], |settings| [settings.toggle_signal, settings.backtrace_signal, settings.freeze_signal])
}

/// Does what a signal asks for, if it is one of the agent's commands.
fn run_command(signal: c_int, info: &siginfo_t, context: &ucontext_t) -> Option<()> {
    (!(FAULTS.contains(&signal) && info.si_code > 0)).then_some(())?;
    let [toggles, dumps, freezes] = commands().map(|command| command == Some(signal));
    if toggles {
        functions::toggle();
    }
    let is_first = !dumps || stacks::dump(signal, info, context);
    if freezes && is_first {
        freeze::freeze();
    }
    if signal == libc::SIGCONT {
        freeze::thaw();
    }
    (toggles || dumps || freezes || signal == libc::SIGCONT).then_some(())
}

extern "C" fn on_signal(signal: c_int, info: &siginfo_t, context: &mut ucontext_t) {
    if foreign::is_native() {
        if thread::keeping_errno(|| run_command(signal, info, context)).is_some() {
            return arch::restart(context, wait_at);
        }
        if FAULTS.contains(&signal) {
            stacks::crash(signal, info, context);
        }
        vampir::close(true);
    } else if commands().contains(&Some(signal)) && !(FAULTS.contains(&signal) && info.si_code > 0) {
        // A foreign thread cannot carry out a command, and the process must not die of one.
        return;
    }
    // The signal is sent again with its default action. It arrives when this handler has returned, so a core dump shows the program as it was.
    swap(signal as usize, Some(&Action::default()));
    let again =
        [thread::pid() as usize, thread::tid() as usize, signal as usize, std::ptr::from_ref(info) as usize, 0, 0];
    // SAFETY: the kernel only reads the description.
    unsafe { system_call(libc::SYS_rt_tgsigqueueinfo, again) };
}
