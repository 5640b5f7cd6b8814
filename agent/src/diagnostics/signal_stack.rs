//! Gives each thread an alternate signal stack, so that a backtrace can be printed when its own stack has overflowed.

use std::collections::BTreeMap;

use hook::{SystemCall, system_call};

use crate::sys::lock::{self, Guarded, Held};
use crate::sys::settings::settings;
use crate::sys::{memory, sandbox, thread};

/// The program's own handlers run on the stack too, if they ask for an alternate stack and it has set none.
const SIGNAL_STACK_BYTES: usize = 256 << 10;

/// The address of each thread's stack, by [`thread::key`]. A thread takes over that of the one that had its storage.
static STACKS: Guarded<BTreeMap<usize, usize>> = Guarded::new(BTreeMap::new());

/// Whether fatal signals are caught, and so need such a stack.
pub fn is_wanted() -> bool {
    settings().is_some_and(|settings| settings.backtrace || settings.freeze_on_error)
}

/// Gives the calling thread such a stack, unless it has one.
pub fn install(held: Held<'_>) {
    let mut old = libc::stack_t { ss_sp: std::ptr::null_mut(), ss_flags: 0, ss_size: 0 };
    // SAFETY: the kernel only writes `old`.
    let mut ask = || unsafe { system_call(libc::SYS_sigaltstack, [0, &raw mut old as usize, 0, 0, 0, 0]) };
    if is_wanted() && !sandbox::is_confined() && ask() == 0 && old.ss_flags == libc::SS_DISABLE {
        let make = || memory::map::<[u8; SIGNAL_STACK_BYTES]>().map_or(0, |stack| stack.as_ptr() as usize);
        let stack @ 1.. = *STACKS.borrow_mut(held).entry(thread::key()).or_insert_with(make) else { return };
        let new = libc::stack_t { ss_sp: stack as *mut _, ss_flags: 0, ss_size: SIGNAL_STACK_BYTES };
        // SAFETY: the kernel only reads `new`, and no other live thread has that stack.
        unsafe { system_call(libc::SYS_sigaltstack, [&raw const new as usize, 0, 0, 0, 0, 0]) };
    }
}

/// The handler of `set_robust_list`, which libc calls as each thread starts.
pub fn on_thread_start(_: &SystemCall) -> Option<isize> {
    lock::with(install);
    None
}
