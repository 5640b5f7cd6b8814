//! Looks at a seccomp filter before the program installs it, and has the agent keep within it.
//!
//! A filter that traps is as fatal to the agent as one that kills, since the agent blocks signals while it works.

use hook::{SystemCall, system_call};
use libc::*;
use trace::clock;

use super::bpf::evaluate;
use crate::record::{self, ProcessRecorder};
use crate::sys::program_memory::read_value;
use crate::sys::{arch, foreign, fork, lock, sandbox, thread};

/// Stands for a pointer or a length among a call's arguments.
const ANY: u64 = 0x1000;
const CWD: u64 = AT_FDCWD as u64;

/// A system call with the first arguments that the agent gives it.
type Use = (c_long, [u64; 4]);

/// The calls that no hook can do without.
const ESSENTIAL: &[Use] = &[
    (SYS_rt_sigprocmask, [SIG_SETMASK as u64, ANY, ANY, 8]),
    (SYS_rt_sigprocmask, [u64::MAX, ANY, 0, 8]),
    (SYS_futex, [ANY, FUTEX_WAIT as u64, 0, ANY]),
    (SYS_futex, [ANY, FUTEX_WAKE as u64, 1, 0]),
    (SYS_getpid, [0; 4]),
    (SYS_gettid, [0; 4]),
    (SYS_munmap, [ANY, ANY, 0, 0]),
    (SYS_nanosleep, [ANY, ANY, 0, 0]),
    (SYS_mmap, [0, ANY, (PROT_READ | PROT_WRITE) as u64, (MAP_PRIVATE | MAP_ANONYMOUS) as u64]),
];

/// The calls that the agent makes only in [`sandbox::unless_confined`].
const OPTIONAL: &[Use] = &[
    (SYS_openat, [CWD, ANY, (O_RDWR | O_CREAT | O_CLOEXEC) as u64, 0o600]),
    (SYS_newfstatat, [CWD, ANY, ANY, 0]),
    (SYS_unlinkat, [CWD, ANY, 0, 0]),
    (SYS_faccessat, [CWD, ANY, R_OK as u64, 0]),
    (SYS_fstat, [3, ANY, 0, 0]),
    (SYS_fallocate, [3, 0, 0, ANY]),
    (SYS_read, [3, ANY, ANY, 0]),
    (SYS_pread64, [3, ANY, ANY, 0]),
    (SYS_write, [3, ANY, ANY, 0]),
    (SYS_close, [3, 0, 0, 0]),
    (SYS_mmap, [0, ANY, (PROT_READ | PROT_WRITE) as u64, MAP_SHARED as u64]),
    (SYS_madvise, [ANY, ANY, MADV_RANDOM as u64, 0]),
    (SYS_madvise, [ANY, ANY, MADV_DONTDUMP as u64, 0]),
    (SYS_prlimit64, [0, RLIMIT_FSIZE as u64, 0, ANY]),
    (SYS_tgkill, [ANY, ANY, 0, 0]),
    (SYS_getppid, [0; 4]),
    (SYS_getuid, [0; 4]),
    (SYS_geteuid, [0; 4]),
    (SYS_getgid, [0; 4]),
    (SYS_getegid, [0; 4]),
    (SYS_mremap, [ANY, 0, ANY, MREMAP_MAYMOVE as u64]),
];

/// The program's own calls that the agent makes for it under the lock, where the program's handler cannot serve a trap.
const MADE_UNDER_LOCK: &[Use] =
    &[(SYS_clone, [SIGCHLD as u64, 0, 0, 0]), (SYS_mlockall, [MCL_CURRENT as u64, 0, 0, 0])];

/// Needed for every timestamp once the CPU's counter is forbidden.
const KERNEL_CLOCK: &[Use] = &[(SYS_clock_gettime, [CLOCK_MONOTONIC as u64, ANY, 0, 0])];

/// What a filter does with a call, without the action's data. `filter` is the address of a `struct sock_fprog`.
fn action(filter: usize, &(number, arguments): &Use) -> Option<u32> {
    let [length, start] = read_value::<[usize; 2]>(filter)?;
    let mut data = [0; 16];
    data[0] = number as u32;
    data[1] = arch::AUDIT_ARCH;
    for (words, argument) in data[4..].chunks_mut(2).zip(arguments) {
        words.copy_from_slice(&[argument as u32, (argument >> 32) as u32]);
    }
    if number == SYS_tgkill {
        data[4] = thread::pid();
    }
    let instruction =
        |index: usize| (index < usize::from(length as u16)).then(|| read_value(start.wrapping_add(8 * index)))?;
    Some(evaluate(instruction, &data)? & SECCOMP_RET_ACTION_FULL)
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
