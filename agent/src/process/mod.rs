//! Follows the process as it forks, runs another program, waits for a child, gives up rights, and exits.

mod exec;
mod wait;

use hook::symbols::Exports;
use hook::{Call, Handler, Hook, JumpTargets, SyscallSet, SystemCall, Threads, system_call};
use libc::{CLONE_SETTLS, CLONE_VFORK, CLONE_VM};
use trace::message::Ending;
use trace::record::Owner;

pub use self::exec::Handoff;
use crate::arch::FORKS;
use crate::modules::Known;
use crate::state::{self, State};
use crate::thread::Thread;
use crate::{diagnostics, functions, hub, recording, signals};

/// `numbers`, and the system calls that [`intercept`] wants to see.
pub fn with_calls(numbers: SyscallSet) -> SyscallSet {
    let numbers = FORKS.iter().fold(numbers, |numbers, &(number, _)| numbers.with(&[number]));
    let for_the_trace = [libc::SYS_execve, libc::SYS_execveat, libc::SYS_wait4, libc::SYS_waitid, libc::SYS_exit_group];
    let numbers = numbers.with(if signals::is_on() { &[libc::SYS_rt_sigaction] } else { &[] });
    let numbers = numbers.with(if diagnostics::wants_stacks() { &[libc::SYS_set_robust_list] } else { &[] });
    numbers.with(&[libc::SYS_clone, libc::SYS_clone3]).with(if recording::is_on() { &for_the_trace } else { &[] })
}

/// Deals with a system call. Returns its result, or `None` if it is still to be made.
///
/// # Safety
///
/// The program must be about to make it.
#[inline(never)]
pub unsafe fn intercept(call: &SystemCall) -> Option<isize> {
    let (number, arguments) = (call.number(), call.arguments);
    let (flags, stack) = match number {
        // SAFETY: the caller's promise.
        libc::SYS_execve | libc::SYS_execveat => return unsafe { exec::follow(number, arguments) },
        // SAFETY: the caller's promise.
        libc::SYS_wait4 | libc::SYS_waitid => return Some(unsafe { wait::follow(number, arguments) }),
        // SAFETY: the caller's promise.
        libc::SYS_rt_sigaction => return unsafe { signals::follow(arguments) },
        // libc makes this call as each thread starts.
        libc::SYS_set_robust_list => return state::with(diagnostics::prepare_thread).and(None),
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
    if flags & (CLONE_VM | CLONE_SETTLS) == CLONE_VM && recording::is_on() {
        let thread = Thread::current();
        thread.lanes.prepare_to_share(thread, flags & CLONE_VFORK == 0);
    }
    // Other children must start from the site itself. Those with memory of their own are noticed at their first event.
    if flags & (CLONE_VM | CLONE_VFORK | CLONE_SETTLS) != 0 || stack != 0 {
        return None;
    }
    // With both locks held, the child's copy of what they guard is whole. The child begins its image at
    // once, before it can give up the right to.
    hub::lock();
    let result = state::with(|state| {
        // SAFETY: the caller's promise. The child returns through a copy of these frames.
        let result = unsafe { system_call(number, arguments) };
        if result == 0 {
            state.notice_fork(true);
        }
        result
    });
    // SAFETY: it was taken above.
    unsafe { hub::unlock() };
    result
}

fn exiting(status: usize) -> Option<isize> {
    functions::vampir::close(false);
    functions::publish_staged();
    state::with(|state| {
        state.recorder.read_residency(true);
        state.recorder.seal(Ending::Exit(status as u8));
    });
    None
}

unsafe extern "C-unwind" fn exit(call: &Call) -> usize {
    exiting(call.arguments[0]);
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}

/// The process may be about to lose its way to the trace. The context is the place of the new
/// effective user among the arguments, if the function has one.
unsafe extern "C-unwind" fn give_up_rights(call: &Call) -> usize {
    let stays = |&user: &usize| [u32::MAX, rustix::process::geteuid().as_raw()].contains(&(user as u32));
    if !call.arguments.get(call.context()).is_some_and(stays) {
        state::with(|state| state.recorder.stock_up());
    }
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}

/// The functions of libc to patch, each with its handler's context. Every way of exiting passes `_exit`,
/// after the last destructor.
const FUNCTIONS: [(&str, Handler, usize); 6] = [
    ("_exit", exit, 0),
    ("setuid", give_up_rights, 0),
    ("seteuid", give_up_rights, 0),
    ("setreuid", give_up_rights, 1),
    ("setresuid", give_up_rights, 1),
    ("chroot", give_up_rights, usize::MAX),
];

/// Patches those functions, if this is libc.
pub fn patch(state: &mut State, known: &Known, threads: Threads) {
    if known.owner != Owner::Libc || !recording::is_on() {
        return;
    }
    let exports = Exports::of(&known.module);
    let found = FUNCTIONS.map(|(name, handler, context)| Some((exports.function(name)?, Hook::new(handler, context))));
    let landings = JumpTargets::scan(&known.module, found.iter().flatten().map(|&(function, _)| function));
    for (function, hook) in found.into_iter().flatten() {
        // Without one of them nothing is lost silently: the image stays unsealed, or its losses are counted.
        // SAFETY: the function is the module's, was surveyed, and takes only integers and pointers.
        let _ = unsafe { state.patcher.attach(&known.module, function, &landings, hook, threads) };
    }
}
