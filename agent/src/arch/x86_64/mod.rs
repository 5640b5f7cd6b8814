//! x86-64: thread-local storage, switching stacks, and stepping from a frame to its caller.

mod strings;
mod switch;
mod tls;
mod unwind;

pub use switch::{keeping_vectors, on_stack, signal_restorer};
pub use tls::thread_block;
pub use unwind::{Frame, Step, plain};

/// Whether a load never sees an older state of memory than the one before it did.
pub const LOADS_KEEP_ORDER: bool = true;

/// The kernel's frame for a signal handler is larger than this, and a hook's is smaller.
pub const SIGNAL_FRAME_BYTES: usize = 1024;

/// The calls that start a process besides `clone` and `clone3`, with the flags that they stand for.
pub const FORKS: &[(i64, i32)] = &[(libc::SYS_fork, 0), (libc::SYS_vfork, libc::CLONE_VM | libc::CLONE_VFORK)];

/// The calls that wait, and that a signal with a handler cuts short whatever its flags.
pub const WAITS: &[i64] = &[
    libc::SYS_nanosleep,
    libc::SYS_clock_nanosleep,
    libc::SYS_pause,
    libc::SYS_rt_sigsuspend,
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_select,
    libc::SYS_pselect6,
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
];

/// Has a system call that a signal has cut short made again, if `number_at` knows its site. The registers no longer do.
pub fn restart(context: &mut libc::ucontext_t, number_at: impl FnOnce(usize) -> Option<i64>) {
    let (registers, [rip, rax]) = (&mut context.uc_mcontext.gregs, [libc::REG_RIP as usize, libc::REG_RAX as usize]);
    if registers[rax] == -i64::from(libc::EINTR)
        && let Some(number) = number_at((registers[rip] as usize).wrapping_sub(2))
    {
        (registers[rip], registers[rax]) = (registers[rip] - 2, number);
    }
}

/// Starts to fetch a word that is about to be written.
#[inline(always)]
pub fn prefetch<T>(word: *const T) {
    // SAFETY: it changes nothing, and a CPU that lacks it takes it for a no-op.
    unsafe { std::arch::asm!("prefetchw [{}]", in(reg) word, options(readonly, nostack, preserves_flags)) };
}
