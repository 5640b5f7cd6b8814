//! Decides whether a stopped thread can be made to call a function.
//!
//! `dlopen` allocates and takes the loader's locks, so its thread must be outside the allocator, the loader, `fork` and any
//! signal handler. libc's inner functions have no names in a running process, so libc as a whole is ruled out, unless the
//! thread is waiting in a system call there.

use super::arch::{FORKS, SystemCall};
use super::modules::Role;
use super::unwind::{End, Stack};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To call `dlopen` and the like.
    Attach,
    /// To call only the agent, which takes no lock of the program's.
    LetGo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Safety {
    Unsafe,
    /// Nothing speaks against it, but not all could be seen. It will do if no better thread turns up.
    Likely,
    Certain,
}

/// The calls with which an allocator gets and returns memory.
const MEMORY_CALLS: [i64; 6] =
    [libc::SYS_mmap, libc::SYS_munmap, libc::SYS_mremap, libc::SYS_mprotect, libc::SYS_madvise, libc::SYS_brk];

/// Whether a call is as a lock makes it. Condition variables, semaphores and joins use `FUTEX_WAIT_BITSET`.
fn is_for_lock(call: SystemCall) -> bool {
    call.number == libc::SYS_futex && call.second_argument as i32 & 0x7f != libc::FUTEX_WAIT_BITSET
}

/// The frames within those that start a thread, if the stack is known to be a thread's own from end to end.
fn within_start(stack: &Stack) -> Option<&[Role]> {
    use Role::{Allocator, Libc, Program};
    (stack.end == End::Outermost).then_some(())?;
    match &stack.roles[..] {
        // `__libc_start_main`, with or without a helper, and the program's `_start`.
        [inner @ .., Libc, Libc, Program | Allocator] | [inner @ .., Libc, Program | Allocator] => Some(inner),
        // `start_thread` and `clone`. A coroutine has only one frame of libc's at its end.
        [inner @ .., Libc, Libc] => Some(inner),
        _ => None,
    }
}

/// Whether the stack is known to be the thread's own, so that there is room below its stack pointer.
pub fn reaches_start(stack: &Stack) -> bool {
    within_start(stack).is_some()
}

/// The first signal that libc keeps for itself, and lets no program block. The agent blocks it while it holds its lock.
const LIBCS_SIGNAL: u64 = 1 << (32 - 1);

pub fn judge(stack: &Stack, call: Option<SystemCall>, signal_mask: u64, purpose: Purpose) -> Safety {
    let call = call.filter(|call| !FORKS.contains(&call.number) && !MEMORY_CALLS.contains(&call.number));
    let blocked = call.filter(|call| call.is_blocked);
    // The agent makes a `wait` for the program, and holds nothing meanwhile.
    let awaits_child = blocked.is_some_and(|call| [libc::SYS_wait4, libc::SYS_waitid].contains(&call.number));
    if stack.roles.first() == Some(&Role::Agent) && !awaits_child {
        return Safety::Unsafe;
    }
    if purpose == Purpose::LetGo {
        // The lock's holder can be outside the agent's own code: in libc, the vDSO or a stub.
        return match signal_mask & LIBCS_SIGNAL {
            0 => Safety::Certain,
            _ if stack.roles.contains(&Role::Agent) => Safety::Unsafe,
            _ => Safety::Likely,
        };
    }
    let frames = within_start(stack).unwrap_or(&stack.roles);
    let (system, callers) =
        frames.split_at(frames.iter().take_while(|role| [Role::Libc, Role::Agent].contains(role)).count());
    if stack.end == End::Signal || callers.iter().any(|role| [Role::Loader, Role::Agent].contains(role)) {
        return Safety::Unsafe;
    }
    let is_waiting = blocked.is_some_and(|call| !is_for_lock(call)) && (awaits_child || !system.contains(&Role::Agent));
    // An allocator may sleep while it waits for a lock of its own.
    let is_asleep = blocked.is_some_and(|call| [libc::SYS_nanosleep, libc::SYS_clock_nanosleep].contains(&call.number));
    let is_plain_wrapper = system == [Role::Libc] && call.is_some_and(|call| call.is_blocked || !is_for_lock(call));
    let is_whole = reaches_start(stack) && !callers.contains(&Role::Libc);
    match (is_whole, callers.contains(&Role::Allocator)) {
        (true, false) if is_waiting || !callers.is_empty() && (system.is_empty() || is_plain_wrapper) => {
            Safety::Certain
        }
        (true, true) if is_waiting && !is_asleep => Safety::Certain,
        _ if is_waiting => Safety::Likely,
        _ => Safety::Unsafe,
    }
}

#[cfg(test)]
mod tests {
    use super::Role::*;
    use super::*;

    #[test]
    fn a_thread_may_call_dlopen_only_where_it_can_hold_no_lock_that_this_needs() {
        let call = |number, operation: i32, is_blocked| {
            Some(SystemCall { number, second_argument: operation as u64, is_blocked })
        };
        let reading = call(libc::SYS_read, 0, true);
        let locking = call(libc::SYS_futex, libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, true);
        let joining = call(libc::SYS_futex, libc::FUTEX_WAIT_BITSET | libc::FUTEX_CLOCK_REALTIME, true);
        for (inner, end, call, safety) in [
            (&[Program][..], End::Outermost, None, Safety::Certain),
            (&[Libc, Libc, Program], End::Outermost, reading, Safety::Certain),
            (&[Libc, Libc, Program], End::Outermost, joining, Safety::Certain),
            (&[Libc, Allocator], End::Outermost, reading, Safety::Certain),
            (&[Agent, Libc, Program], End::Outermost, call(libc::SYS_wait4, 0, true), Safety::Certain),
            (&[Libc], End::Lost, reading, Safety::Likely),
            (&[Libc, Program], End::Outermost, None, Safety::Unsafe),
            (&[Libc, Libc, Program], End::Outermost, locking, Safety::Unsafe),
            (&[Libc, Libc, Program], End::Outermost, call(libc::SYS_read, 0, false), Safety::Unsafe),
            (&[Libc, Program], End::Outermost, call(libc::SYS_clone, 0, true), Safety::Unsafe),
            (&[Libc, Program], End::Outermost, call(libc::SYS_madvise, 0, false), Safety::Unsafe),
            (&[Allocator, Program], End::Outermost, None, Safety::Unsafe),
            (&[Program, Libc, Program], End::Outermost, None, Safety::Unsafe),
            (&[Libc, Program, Loader, Libc, Program], End::Outermost, reading, Safety::Unsafe),
            (&[Libc, Program], End::Signal, reading, Safety::Unsafe),
            (&[Program], End::Lost, None, Safety::Unsafe),
            (&[Libc], End::Outermost, None, Safety::Unsafe),
        ] {
            let start: &[Role] = if end == End::Outermost { &[Libc, Libc] } else { &[] };
            let stack = Stack { roles: [inner, start].concat(), end };
            assert_eq!(judge(&stack, call, 0, Purpose::Attach), safety, "{inner:?} {end:?} {call:?}");
        }
    }

    #[test]
    fn a_thread_that_may_hold_the_agents_lock_is_not_asked_to_let_go() {
        let as_a_program_can = !(3 << 31);
        for (roles, signal_mask, safety) in [
            (&[Libc, Agent, Program][..], 0, Safety::Certain),
            (&[Libc, Agent, Program], as_a_program_can, Safety::Certain),
            (&[Libc, Agent, Program], u64::MAX, Safety::Unsafe),
            (&[], u64::MAX, Safety::Likely),
            (&[Agent, Program], 0, Safety::Unsafe),
        ] {
            let stack = Stack { roles: roles.into(), end: End::Lost };
            assert_eq!(judge(&stack, None, signal_mask, Purpose::LetGo), safety, "{roles:?} {signal_mask:x}");
        }
    }
}
