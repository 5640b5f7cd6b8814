//! Follows the process as it forks, runs another program, waits for a child, and exits.

mod exec;
mod wait;

use hook::symbols::Exports;
use hook::{Call, Hook, Landings, Numbers, Preserve, SystemCall, Threads, system_call};
use libc::{CLONE_SETTLS, CLONE_VFORK, CLONE_VM};
use trace::message::Ending;
use trace::record::Owner;

pub use self::exec::Handoff;
use crate::arch::FORKS;
use crate::modules::Known;
use crate::state::{self, State};
use crate::thread::Thread;

/// `numbers`, and the system calls that [`intercept`] wants to see.
pub fn with_calls(numbers: Numbers) -> Numbers {
    let numbers = FORKS.iter().fold(numbers, |numbers, &(number, _)| numbers.with(&[number]));
    let numbers = numbers.with(&[libc::SYS_clone, libc::SYS_clone3, libc::SYS_execve, libc::SYS_execveat]);
    numbers.with(&[libc::SYS_wait4, libc::SYS_waitid, libc::SYS_exit_group])
}

/// Deals with a system call. Returns its result, or `None` if it is still to be made.
///
/// # Safety
///
/// The program must be about to make it.
pub unsafe fn intercept(call: &SystemCall) -> Option<isize> {
    let (number, arguments) = (call.number(), call.arguments);
    let (flags, stack) = match number {
        // SAFETY: the caller's promise.
        libc::SYS_execve | libc::SYS_execveat => return unsafe { exec::follow(number, arguments) },
        // SAFETY: the caller's promise.
        libc::SYS_wait4 | libc::SYS_waitid => return Some(unsafe { wait::follow(number, arguments) }),
        libc::SYS_exit_group => return exiting(arguments[0]),
        libc::SYS_clone => (arguments[0] as i32, arguments[1]),
        libc::SYS_clone3 => {
            let field = |index: usize| {
                let address = arguments[0].wrapping_add(8 * index);
                // SAFETY: the word is readable.
                hook::is_readable(address).then(|| unsafe { (address as *const usize).read_unaligned() })
            };
            (field(0)? as i32, field(5)?)
        }
        _ => (FORKS.iter().find(|&&(fork, _)| fork == number)?.1, 0),
    };
    if flags & (CLONE_VM | CLONE_SETTLS) == CLONE_VM {
        let thread = Thread::current();
        thread.lanes.prepare_to_share(thread, flags & CLONE_VFORK == 0);
    }
    // Other children must start from the site itself. Those with memory of their own are noticed at their first event.
    if flags & (CLONE_VM | CLONE_VFORK | CLONE_SETTLS) != 0 || stack != 0 {
        return None;
    }
    // With the state held, the child's copy of it is whole. The child begins its image at once, before
    // it can give up the right to.
    state::with(|state| {
        // SAFETY: the caller's promise. The child returns through a copy of these frames.
        let result = unsafe { system_call(number, arguments) };
        if result == 0 {
            state.notice_fork(true);
        }
        result
    })
}

fn exiting(status: usize) -> Option<isize> {
    state::with(|state| state.recorder.seal(Ending::Exit(status as u8)));
    None
}

unsafe extern "C-unwind" fn exit(call: &Call) -> usize {
    exiting(call.arguments[0]);
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}

/// Patches libc's `_exit`, which every way of exiting passes after the last destructor.
pub fn patch(state: &mut State, known: &Known, threads: Threads) {
    let Some(function) = Exports::of(&known.module).function("_exit").filter(|_| known.owner == Owner::Libc) else {
        return;
    };
    let hook = Hook { handler: exit, context: 0, preserve: Preserve::Convention };
    let landings = Landings::survey(&known.module, [function]);
    // Without it nothing is lost: the launcher seals the image, or the reader finds its rings.
    // SAFETY: the function is the module's, was surveyed, and takes one integer.
    let _ = unsafe { state.patcher.attach(&known.module, function, &landings, hook, threads) };
}
