//! aarch64: thread-local storage, switching stacks, and stepping from a frame to its caller.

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
pub const MAX_PAGE_BYTES: usize = 64 << 10;

/// Whether a load never sees an older state of memory than the one before it did.
pub const LOADS_KEEP_ORDER: bool = false;

/// The kernel's frame for a signal handler is larger than this, and a hook's is smaller.
pub const SIGNAL_FRAME_BYTES: usize = 4096;

/// The calls that start a process besides `clone` and `clone3`.
pub const FORKS: &[(i64, i32)] = &[];

/// The calls that wait, and that [`restart`] can make again.
pub const WAITS: &[i64] = &[];

/// A system call that a signal has cut short cannot be made again here: its result has replaced its first argument.
pub fn restart(_context: &mut libc::ucontext_t, _number_at: impl FnOnce(usize) -> Option<i64>) {}

/// Starts to fetch a word that is about to be written.
#[inline(always)]
pub fn prefetch<T>(word: *const T) {
    // SAFETY: it changes nothing.
    unsafe { std::arch::asm!("prfm pstl1keep, [{}]", in(reg) word, options(readonly, nostack, preserves_flags)) };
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
                concat!(".type ", stringify!($name), ", %gnu_indirect_function"),
                "b {}",
                sym $resolver,
            )
        }
    };
}
