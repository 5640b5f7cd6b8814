//! The uses of `prctl` that take away something which the agent relies on, or that name a thread.

use hook::SystemCall;

use super::{seccomp, thread_name};
use crate::record;

/// # Safety
///
/// The program must be about to make the call.
pub unsafe fn on_prctl(call: &SystemCall) -> Option<isize> {
    const PR_TSC_SIGSEGV: usize = 2;
    const MODE_STRICT: usize = libc::SECCOMP_MODE_STRICT as usize;
    const MODE_FILTER: usize = libc::SECCOMP_MODE_FILTER as usize;
    let [option, value, filter, ..] = call.arguments;
    match (option as i32, value) {
        (libc::PR_SET_TSC, PR_TSC_SIGSEGV) => {
            record::stop_reading_counter();
            None
        }
        // SAFETY: the program is about to make this call, which enters the strict mode.
        (libc::PR_SET_SECCOMP, MODE_STRICT) => unsafe { seccomp::install(call, None) },
        // SAFETY: the program is about to make this call, which installs that filter.
        (libc::PR_SET_SECCOMP, MODE_FILTER) => unsafe { seccomp::install(call, Some(filter)) },
        // SAFETY: the program is about to make this call.
        (libc::PR_SET_NAME, _) => unsafe { thread_name::on_set_name(call) },
        _ => None,
    }
}
