//! Tells whether a hook may do its work on the calling thread, or must only pass the call on.
//!
//! A sandbox can start a thread with a thread pointer of its own, as Chromium's does. Such a *foreign* thread has none of
//! the agent's thread-local storage, so every hook asks [`is_native`] before it touches any.
//!
//! The usual check reads one word through the thread pointer. That could itself fault, so once libc has been seen to
//! start a foreign thread, the pointer is read from its register and looked at with care.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::word_map::mix;
use super::{arch, fast_path};

/// A Bloom filter of the foreign thread pointers that have been seen, in the low bits, and [`ALL_FOREIGN`].
static SEEN: AtomicU64 = AtomicU64::new(0);
/// No thread may run a hook, whatever its pointer.
const ALL_FOREIGN: u64 = 1 << 63;

fn bit_of(thread_pointer: usize) -> u64 {
    1 << (mix(thread_pointer as u64, 0) % 63)
}

/// Whether no foreign thread is known. Fast paths are valid only then, and check with [`arch::looks_native`] alone.
#[inline(always)]
pub fn none_seen() -> bool {
    SEEN.load(Relaxed) == 0
}

/// Whether the calling thread has the agent's thread-local storage, and may use it.
#[inline(always)]
pub fn is_native() -> bool {
    if none_seen() { arch::looks_native() } else { check_with_care() }
}

#[cold]
fn check_with_care() -> bool {
    let seen = SEEN.load(Relaxed);
    if seen & ALL_FOREIGN != 0 {
        return false;
    }
    let pointer = arch::thread_pointer();
    if seen & bit_of(pointer) == 0 { arch::looks_native() } else { arch::is_native_pointer(pointer) }
}

/// Takes note that a thread is about to get this thread pointer. Returns whether it is native.
pub fn expect_thread_pointer(pointer: usize) -> bool {
    let is_native = arch::is_native_pointer(pointer);
    if !is_native {
        SEEN.fetch_or(bit_of(pointer), SeqCst);
        fast_path::invalidate();
    }
    is_native
}

/// Has every hook pass its calls on, or work again.
pub fn set_all_foreign(on: bool) {
    if on {
        SEEN.fetch_or(ALL_FOREIGN, SeqCst);
    } else {
        SEEN.fetch_and(!ALL_FOREIGN, SeqCst);
    }
    fast_path::invalidate();
}

/// Forgets the foreign threads that a fork has left behind.
pub(super) fn after_fork() {
    SEEN.fetch_and(ALL_FOREIGN, SeqCst);
}
