//! Follows the system calls that start a process or a thread.

use hook::{SystemCall, system_call};
use libc::{CLONE_FS, CLONE_SETTLS, CLONE_THREAD, CLONE_VFORK, CLONE_VM};
use trace::folder::random;
use trace::scan::Clue;

use super::rights;
use crate::record::{self, ProcessRecorder, scan};
use crate::subscribe::shared_lock;
use crate::sys::arch::{CLONE_TLS_ARGUMENT, FORKS, thread_pointer_set_by};
use crate::sys::program_memory::read_value;
use crate::sys::{foreign, lock, memory, sandbox};

/// What kind of child a call asks for.
struct Child {
    flags: i32,
    /// Its stack's top for `clone`, and its lowest address for `clone3`. 0 if it goes on on its parent's stack, or a copy of that.
    stack: usize,
    /// Its thread pointer, if the flags have `CLONE_SETTLS`.
    tls: usize,
}

impl Child {
    /// `None` if the kernel will refuse the request as unreadable.
    fn of(call: &SystemCall) -> Option<Self> {
        let arguments = call.arguments;
        // A field of `struct clone_args`.
        let field = |index: usize| read_value::<usize>(arguments[0].wrapping_add(8 * index));
        Some(match call.number() {
            libc::SYS_clone => {
                Self { flags: arguments[0] as i32, stack: arguments[1], tls: arguments[CLONE_TLS_ARGUMENT] }
            }
            libc::SYS_clone3 => Self { flags: field(0)? as i32, stack: field(5)?, tls: field(7)? },
            number => {
                FORKS.iter().find(|&&(fork, _)| fork == number).map(|&(_, flags)| Self { flags, stack: 0, tls: 0 })?
            }
        })
    }
}

/// Returns whether libc has set up the storage at that pointer.
fn expect_thread_pointer(pointer: usize) -> bool {
    // Noticing a fork forgets the foreign threads, so it must not come later.
    lock::notice_fork();
    foreign::expect_thread_pointer(pointer)
}

pub fn on_set_thread_pointer(call: &SystemCall) -> Option<isize> {
    expect_thread_pointer(thread_pointer_set_by(call.number(), call.arguments)?);
    None
}

pub fn starts_child(number: i64) -> bool {
    [libc::SYS_clone, libc::SYS_clone3].contains(&number) || FORKS.iter().any(|&(fork, _)| fork == number)
}

/// # Safety
///
/// The program must be about to make the call.
pub unsafe fn on_fork(call: &SystemCall) -> Option<isize> {
    let Child { flags, stack, tls } = Child::of(call)?;
    // A child that shares the root folder can change it for this process too, as Chromium's sandbox does.
    if flags & (CLONE_FS | CLONE_THREAD) == CLONE_FS {
        rights::prepare();
    }
    if flags & CLONE_SETTLS != 0 {
        if expect_thread_pointer(tls) && call.number() == libc::SYS_clone3 {
            // SAFETY: libc has set up that storage, and its thread has not started.
            unsafe { record::set_stack_limit(tls, stack) };
        }
    } else if flags & CLONE_VM != 0 {
        lock::prepare_to_share();
        if record::is_on() {
            record::Local::current().prepare_to_share(flags & CLONE_VFORK == 0);
        }
    }
    // Any child but a plain copy must start from the site itself. One with memory of its own is noticed at its first event.
    // So must any under a seccomp filter that may trap the call, since signals are blocked below.
    if flags & (CLONE_VM | CLONE_VFORK | CLONE_SETTLS) != 0 || stack != 0 || sandbox::is_confined() {
        return None;
    }
    // With both locks held, the child's copy of what they guard is whole. The child begins its image at
    // once, before it can give up the right to.
    shared_lock::acquire();
    let result = lock::with(|held| {
        ProcessRecorder::get(held).iter_mut().for_each(|recorder| recorder.before_fork());
        let number = if scan::is_wanted() { random() } else { 0 };
        scan::hint(held, Clue::Forking(number));
        // SAFETY: the program was about to make this call. The child returns through a copy of these frames.
        let result = memory::with_heap_at_rest(|| unsafe { system_call(call.number(), call.arguments) });
        if result == 0 {
            lock::begin_child(held);
            scan::hint(held, Clue::Forked(number));
        }
        ProcessRecorder::get(held).iter_mut().for_each(|recorder| recorder.after_fork(result));
        result
    });
    // SAFETY: this thread has acquired the lock above, and uses nothing that it guards.
    unsafe { shared_lock::release() };
    result
}
