//! The calling thread: its IDs, its `errno`, its signal mask, and static thread-local storage.

use std::cell::Cell;

use hook::system_call;
use rustix::thread::{Timespec, nanosleep};

/// Gives each thread its own value of a type, which `current()` returns.
///
/// `thread_local!` would call the loader, which can allocate. This storage is static: it needs no set-up and no clean-up,
/// so it works from a thread's first instruction to its last. It starts as zeros, which must be a valid value of the
/// type. The type must not be `Sync`, so that the reference cannot leave its thread.
macro_rules! static_thread_local {
    ($type:ty, $symbol:literal) => {
        std::arch::global_asm!(
            ".pushsection .tbss, \"awT\", %nobits",
            ".balign {align}",
            concat!(".globl ", $symbol),
            concat!(".hidden ", $symbol),
            concat!(".type ", $symbol, ", %object"),
            concat!($symbol, ": .zero {size}"),
            ".popsection",
            align = const align_of::<$type>(),
            size = const size_of::<$type>(),
        );

        impl $type {
            /// The calling thread's value.
            #[inline(always)]
            pub fn current() -> &'static Self {
                // SAFETY: the symbol is defined above with this type's layout. Its storage lasts as long as the thread,
                // and starts as zeros, which are a valid value.
                unsafe { &*($crate::sys::arch::thread_local_address!($symbol) as *const Self) }
            }
        }
    };
}
pub(crate) use static_thread_local;

/// A number that no other live thread has, found without a system call. libc hands the storage of a thread that has
/// ended to a new one, which then gets the same key.
pub fn key() -> usize {
    super::robust_futex::storage_address()
}

/// The kernel's ID of the calling thread.
pub fn tid() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

/// The kernel's ID of the calling process.
pub fn pid() -> u32 {
    rustix::process::getpid().as_raw_pid() as u32
}

/// The calling thread's `errno`.
#[inline(always)]
pub fn errno() -> &'static Cell<i32> {
    // SAFETY: libc returns the address of a variable that lasts as long as the thread, and that only this thread uses.
    unsafe { &*libc::__errno_location().cast() }
}

/// Runs `work`, and gives `errno` back the value that it had.
#[inline(always)]
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let errno = errno();
    let saved = errno.get();
    let result = work();
    errno.set(saved);
    result
}

/// Runs `work` with every signal blocked, libc's internal ones too.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let swap_mask = |mask: u64| {
        let mut old = 0u64;
        let arguments = [libc::SIG_SETMASK as usize, &raw const mask as usize, &raw mut old as usize, 8, 0, 0];
        // SAFETY: the kernel reads one local variable and writes the other.
        unsafe { system_call(libc::SYS_rt_sigprocmask, arguments) };
        old
    };
    let old = swap_mask(u64::MAX);
    let result = work();
    swap_mask(old);
    result
}

/// Sleeps for less than a second, or until a signal handler has run.
pub fn sleep_us(microseconds: u32) {
    let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: i64::from(microseconds) * 1000 });
}
