//! The system calls that the agent makes, and what a seccomp filter does with them.

mod bpf;

use libc::*;

/// What a filter is told that this architecture is.
const AUDIT_ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
/// Stands for a pointer or a length among a call's arguments.
pub const ANY: u64 = 0x1000;
const CWD: u64 = AT_FDCWD as u64;

/// A system call with the first arguments that the agent gives it.
pub type Use = (c_long, [u64; 4]);

/// The calls that no hook can do without.
pub const ESSENTIAL: &[Use] = &[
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

/// The calls that the agent makes only while no filter is known to punish them.
pub const OPTIONAL: &[Use] = &[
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
pub const MADE_UNDER_LOCK: &[Use] =
    &[(SYS_clone, [SIGCHLD as u64, 0, 0, 0]), (SYS_mlockall, [MCL_CURRENT as u64, 0, 0, 0])];

/// Needed for every timestamp once the CPU's counter is forbidden.
pub const KERNEL_CLOCK: &[Use] = &[(SYS_clock_gettime, [CLOCK_MONOTONIC as u64, ANY, 0, 0])];

/// The further calls with which an attacher has the agent loaded and started.
pub const TO_ATTACH: &[Use] = &[
    (SYS_rt_sigreturn, [0; 4]),
    (SYS_mmap, [0, ANY, (PROT_READ | PROT_EXEC) as u64, (MAP_PRIVATE | MAP_ANONYMOUS) as u64]),
    (SYS_mprotect, [ANY, ANY, (PROT_READ | PROT_WRITE | PROT_EXEC) as u64, 0]),
    (SYS_openat, [CWD, ANY, (O_RDONLY | O_CLOEXEC) as u64, 0]),
    (SYS_readlinkat, [CWD, ANY, ANY, ANY]),
    (SYS_getcwd, [ANY, ANY, 0, 0]),
    (SYS_getrandom, [ANY, 8, GRND_NONBLOCK as u64, 0]),
    (SYS_membarrier, [0; 4]),
    (SYS_rt_sigpending, [ANY, 8, 0, 0]),
    (SYS_rt_sigaction, [SIGTERM as u64, 0, ANY, 8]),
    (SYS_uname, [ANY, 0, 0, 0]),
    (SYS_madvise, [ANY, ANY, MADV_WIPEONFORK as u64, 0]),
];

/// Those that it adds for a process that cannot open the agent's file or the trace.
pub const TO_SEND_FILES: &[Use] = &[
    (SYS_memfd_create, [ANY, MFD_CLOEXEC as u64, 0, 0]),
    (SYS_socketpair, [AF_UNIX as u64, (SOCK_SEQPACKET | SOCK_CLOEXEC) as u64, 0, ANY]),
    (SYS_setsockopt, [3, SOL_SOCKET as u64, SO_RCVTIMEO as u64, ANY]),
    (SYS_recvmsg, [3, ANY, MSG_CMSG_CLOEXEC as u64, 0]),
];

/// What a filter does with a call of process `pid`, without the action's data. `instruction` gives the filter's word at
/// an index. Returns `None` for a filter that the kernel would refuse.
pub fn action(instruction: impl Fn(usize) -> Option<u64>, &(number, arguments): &Use, pid: u32) -> Option<u32> {
    let mut data = [0; 16];
    data[0] = number as u32;
    data[1] = AUDIT_ARCH;
    for (words, argument) in data[4..].chunks_mut(2).zip(arguments) {
        words.copy_from_slice(&[argument as u32, (argument >> 32) as u32]);
    }
    if number == SYS_tgkill {
        data[4] = pid;
    }
    Some(bpf::evaluate(instruction, &data)? & SECCOMP_RET_ACTION_FULL)
}
