//! What depends on the architecture: registers, the kernel's signal frame, and how a system call is restarted.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;

/// The system call that a stopped thread is in, or has just made.
#[derive(Clone, Copy, Debug)]
pub struct SystemCall {
    pub number: i64,
    pub second_argument: u64,
    /// Whether it was waiting, and will be made again.
    pub is_blocked: bool,
}

impl SystemCall {
    /// Whether the kernel makes it again after a signal handler that has `SA_RESTART`.
    pub fn can_restart(self) -> bool {
        use libc::*;
        let waits = [SYS_ppoll, SYS_pselect6, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_nanosleep, SYS_clock_nanosleep];
        let others = [SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_msgrcv, SYS_msgsnd, SYS_semop, SYS_semtimedop];
        ![&waits, &others, OLD_WAITS].concat().contains(&self.number)
    }
}

/// A signal frame that has been laid out for an address. `rt_sigreturn` restores the whole thread from it.
pub struct SignalFrame {
    pub address: u64,
    pub bytes: Vec<u8>,
}

/// `ss_flags` that are not valid. The kernel ignores that error, and so leaves the alternate signal stack as it is.
const KEEP_SIGNAL_STACK: u64 = 3;

fn put(bytes: &mut [u8], offset: usize, words: &[u64]) {
    let new = words.iter().flat_map(|word| word.to_ne_bytes());
    bytes[offset..][..size_of_val(words)].iter_mut().zip(new).for_each(|(place, byte)| *place = byte);
}
