//! x86-64: thread-local storage, switching stacks, and stepping from a frame to its caller.

pub mod convention;
mod strings;
mod switch;
mod tls;
mod unwind;

pub use switch::{CalleeSaved, keeping_vectors, on_stack, signal_restorer, with_callee_saved};
pub(crate) use tls::thread_local_address;
pub use tls::{
    CLONE_TLS_ARGUMENT, SET_THREAD_POINTER, is_native_pointer, learn_native_threads, looks_native, thread_pointer,
    thread_pointer_set_by,
};
pub use unwind::{Frame, Step, strip_signature};

/// The largest page that a kernel for this architecture uses.
pub const MAX_PAGE_BYTES: usize = 4 << 10;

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

/// Restarts a system call that a signal has interrupted. Its result has replaced its number in the registers, so
/// `number_at` must tell that from the instruction's address.
pub fn restart(context: &mut libc::ucontext_t, number_at: impl FnOnce(usize) -> Option<i64>) {
    let registers = &mut context.uc_mcontext.gregs;
    let [rip, rax] = [libc::REG_RIP, libc::REG_RAX].map(|index| index as usize);
    if registers[rax] == -i64::from(libc::EINTR)
        && let Some(number) = number_at((registers[rip] as usize).wrapping_sub(2))
    {
        registers[rip] -= 2;
        registers[rax] = number;
    }
}

/// Starts to fetch a word that is about to be written.
#[inline(always)]
pub fn prefetch<T>(word: *const T) {
    // SAFETY: it changes nothing, and a CPU that lacks it takes it for a no-op.
    unsafe { std::arch::asm!("prefetchw [{}]", in(reg) word, options(readonly, nostack, preserves_flags)) };
}

/// Exports an indirect function whose resolver is `$resolver`.
#[doc(hidden)]
#[macro_export]
macro_rules! indirect_function {
    ($name:ident, $resolver:path) => {
        /// An indirect function. Its code is that of its resolver.
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub extern "C" fn $name() -> usize {
            ::core::arch::naked_asm!(
                concat!(".type ", stringify!($name), ", @gnu_indirect_function"),
                "jmp {}",
                sym $resolver,
            )
        }
    };
}
