//! Looks at a seccomp filter before the program installs it, and has the agent keep within it.
//!
//! A filter that traps is as fatal to the agent as one that kills, since the agent blocks signals while it works.

use hook::{SystemCall, system_call};
use libc::*;
use protocol::seccomp::{self, ANY, ESSENTIAL, KERNEL_CLOCK, MADE_UNDER_LOCK, OPTIONAL, Use};
use trace::clock;

use crate::record::{self, ProcessRecorder};
use crate::sys::program_memory::read_value;
use crate::sys::{foreign, fork, lock, sandbox, thread};

/// The calls that the agent makes only with a permit.
static BY_PERMIT: [(Use, &sandbox::Permit); 3] = [
    ((SYS_clock_gettime, [CLOCK_THREAD_CPUTIME_ID as u64, ANY, 0, 0]), &sandbox::CPU_CLOCK),
    ((SYS_process_vm_readv, [ANY, ANY, 1, ANY]), &sandbox::KERNEL_COPY),
    ((SYS_mincore, [ANY, ANY, ANY, 0]), &sandbox::RESIDENT_PAGES),
];

/// What a filter does with a call, without the action's data. `filter` is the address of a `struct sock_fprog`.
fn action(filter: usize, call: &Use) -> Option<u32> {
    let [length, start] = read_value::<[usize; 2]>(filter)?;
    let instruction =
        |index: usize| (index < usize::from(length as u16)).then(|| read_value(start.wrapping_add(8 * index)))?;
    seccomp::action(instruction, call, thread::pid())
}

/// Installs a filter, or with `None` the strict mode, and returns the call's result.
///
/// # Safety
///
/// The program must be about to make this call, which does that.
pub unsafe fn install(call: &SystemCall, filter: Option<usize>) -> Option<isize> {
    // A filter that cannot be read or run is not installed, and so forbids nothing.
    let allows = |uses: &[Use], actions: &[u32]| {
        filter.is_some_and(|filter| {
            uses.iter().all(|one| action(filter, one).is_none_or(|action| actions.contains(&action)))
        })
    };
    const PASSES: &[u32] = &[SECCOMP_RET_ALLOW, SECCOMP_RET_LOG];
    BY_PERMIT.iter().filter(|&&(one, _)| !allows(&[one], PASSES)).for_each(|(_, permit)| permit.withdraw());
    let stops_hooks = !allows(ESSENTIAL, PASSES) || clock::is_counter_forbidden() && !allows(KERNEL_CLOCK, PASSES);
    let traps = |one: &Use| filter.and_then(|filter| action(filter, one)) == Some(SECCOMP_RET_TRAP);
    let only_fails = allows(OPTIONAL, &[SECCOMP_RET_ALLOW, SECCOMP_RET_LOG, SECCOMP_RET_ERRNO])
        && !MADE_UNDER_LOCK.iter().any(traps);
    let was_confined = sandbox::is_confined();
    let is_harmless = only_fails && allows(OPTIONAL, PASSES);
    if !is_harmless && !was_confined && !fork::shares_memory() {
        // The launcher's spares serve a filter that only fails these calls.
        let has_spares = only_fails && super::is_launched();
        lock::with(|held| ProcessRecorder::get(held).map(|mut recorder| recorder.before_change_of_rights(has_spares)));
    }
    if !stops_hooks && only_fails {
        return None;
    }
    record::publish_staged();
    let before = sandbox::confine();
    foreign::set_all_foreign(stops_hooks);
    // SAFETY: the program was about to make this call.
    let result = unsafe { system_call(call.number(), call.arguments) };
    if result < 0 {
        foreign::set_all_foreign(false);
        sandbox::restore(before);
    } else if stops_hooks {
        // Whatever the hooks pass on from here is counted too, but the trace must be incomplete even if that is nothing.
        record::count_lost(rustix::io::Errno::PERM);
    }
    Some(result)
}

/// The handler of the `seccomp` system call.
///
/// # Safety
///
/// The program must be about to make it.
pub unsafe fn on_seccomp(call: &SystemCall) -> Option<isize> {
    let filter = match call.arguments[0] as u32 {
        // libseccomp asks for the strict mode with a flag, which the kernel refuses, to see whether the call exists.
        SECCOMP_SET_MODE_STRICT if call.arguments[1] as u32 == 0 && call.arguments[2] == 0 => None,
        SECCOMP_SET_MODE_FILTER => Some(call.arguments[2]),
        _ => return None,
    };
    // SAFETY: the program is about to make this call, which installs that filter.
    unsafe { install(call, filter) }
}
