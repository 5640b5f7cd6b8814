//! Looks at a seccomp filter before the program installs it, and has the agent keep within it.
//!
//! A filter that traps is as fatal to the agent as one that kills, since the agent blocks signals while it works.

use hook::{SystemCall, system_call};
use libc::*;

use crate::record::{self, ProcessRecorder};
use crate::sys::program_memory::read_value;
use crate::sys::{arch, foreign, lock, sandbox, thread};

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
    (SYS_mremap, [ANY, 0, ANY, MREMAP_MAYMOVE as u64]),
];

/// Runs a classic BPF program on a `struct seccomp_data`. `instruction` gives the word at an index. Returns `None` for
/// a program that the kernel would refuse.
fn evaluate(instruction: impl Fn(usize) -> Option<u64>, data: &[u32; 16]) -> Option<u32> {
    let mut accumulator = 0u32;
    let mut index = 0u32;
    let mut scratch = [0u32; 16];
    let mut next = 0;
    loop {
        let word = instruction(next)?;
        let code = u32::from(word as u16);
        let constant = (word >> 32) as u32;
        let operand = if code & BPF_X == 0 { constant } else { index };
        let load = || match code & 0xe0 {
            BPF_ABS => data.get(constant as usize / 4).copied(),
            BPF_MEM => scratch.get(constant as usize).copied(),
            BPF_LEN => Some(size_of_val(data) as u32),
            _ => Some(constant),
        };
        next += 1;
        match (code & 7, code & 0xf0) {
            (BPF_LD, _) => accumulator = load()?,
            (BPF_LDX, _) => index = load()?,
            (BPF_ST, _) => *scratch.get_mut(constant as usize)? = accumulator,
            (BPF_STX, _) => *scratch.get_mut(constant as usize)? = index,
            (BPF_ALU, operation) => accumulator = calculate(operation, accumulator, operand)?,
            (BPF_JMP, BPF_JA) => next += constant as usize,
            (BPF_JMP, test) => {
                let holds = match test {
                    BPF_JEQ => accumulator == operand,
                    BPF_JGT => accumulator > operand,
                    BPF_JGE => accumulator >= operand,
                    _ => accumulator & operand != 0,
                };
                next += usize::from((word >> if holds { 16 } else { 24 }) as u8);
            }
            (BPF_RET, source) => return Some(if source == 0 { constant } else { accumulator }),
            (_, 0) => index = accumulator,
            _ => accumulator = index,
        }
    }
}

fn calculate(operation: u32, left: u32, right: u32) -> Option<u32> {
    Some(match operation {
        BPF_ADD => left.wrapping_add(right),
        BPF_SUB => left.wrapping_sub(right),
        BPF_MUL => left.wrapping_mul(right),
        BPF_DIV => left.checked_div(right)?,
        BPF_OR => left | right,
        BPF_AND => left & right,
        BPF_LSH => left.wrapping_shl(right),
        BPF_RSH => left.wrapping_shr(right),
        BPF_NEG => left.wrapping_neg(),
        BPF_XOR => left ^ right,
        _ => return None,
    })
}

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
    let stops_hooks = !allows(ESSENTIAL, &[SECCOMP_RET_ALLOW, SECCOMP_RET_LOG]);
    let only_fails = allows(OPTIONAL, &[SECCOMP_RET_ALLOW, SECCOMP_RET_LOG, SECCOMP_RET_ERRNO]);
    let was_confined = sandbox::is_confined();
    if !was_confined && !allows(OPTIONAL, &[SECCOMP_RET_ALLOW, SECCOMP_RET_LOG]) {
        // The launcher's spares serve a filter that only fails these calls.
        let has_spares = only_fails && super::is_launched();
        lock::with(|held| ProcessRecorder::get(held).map(|mut recorder| recorder.before_change_of_rights(has_spares)));
    }
    if !stops_hooks && only_fails {
        return None;
    }
    record::publish_staged();
    sandbox::set_confined(true);
    foreign::set_all_foreign(stops_hooks);
    // SAFETY: the program was about to make this call.
    let result = unsafe { system_call(call.number(), call.arguments) };
    if result < 0 {
        foreign::set_all_foreign(false);
        sandbox::set_confined(was_confined);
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
        SECCOMP_SET_MODE_STRICT => None,
        SECCOMP_SET_MODE_FILTER => Some(call.arguments[2]),
        _ => return None,
    };
    // SAFETY: the program is about to make this call, which installs that filter.
    unsafe { install(call, filter) }
}
