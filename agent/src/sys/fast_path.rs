//! The one rule for all fast paths: **a fast path runs only in the epoch in which its slow path last checked that it may.**
//!
//! A fast path looks at no setting and no subscription. Whatever changes one of those calls [`invalidate`], which begins
//! a new epoch and so sends the next call down the slow path. That checks its conditions again, and if they hold it
//! validates the fast path for the new epoch. A fork ends the epoch too, since the kernel wipes its number.
//!
//! Fast paths in Rust keep their epoch in a [`Validation`], or beside the data that it vouches for. Sampling's gates are generated code, so [`invalidate`]
//! closes them, and [`open_gates`] validates them.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::foreign;
use super::fork::wiped_page;

/// A stretch of time in which nothing that a fast path relies on has changed.
///
/// Its number is odd and below 2³¹, so that neither it nor its complement equals the zero of a fork or of a new thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Epoch(u32);

impl Epoch {
    /// One that is never current.
    pub const NEVER: Self = Self(2);

    /// The current epoch, if any fast path may be validated: none may while there are foreign threads.
    ///
    /// Read the epoch first and the conditions second: a change between the two then ends this epoch.
    pub fn current() -> Option<Self> {
        Some(Self(wiped_page().epoch.load(SeqCst))).filter(|epoch| epoch.0 != 0 && foreign::none_seen())
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        wiped_page().epoch.load(Relaxed) == self.0
    }

    /// Its number, to store in an atomic word.
    #[inline(always)]
    pub const fn to_bits(self) -> u32 {
        self.0
    }

    /// Undoes [`Epoch::to_bits`].
    #[inline(always)]
    pub fn from_bits(bits: u32) -> Self {
        Self(bits)
    }
}

/// The epoch in which a fast path may be taken. All zeros is no epoch.
pub struct Validation(AtomicU32);

impl Validation {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    pub fn set(&self, epoch: Epoch) {
        self.0.store(!epoch.0, Relaxed);
    }

    pub fn clear(&self) {
        self.0.store(0, Relaxed);
    }

    #[inline(always)]
    pub fn is_for(&self, epoch: Epoch) -> bool {
        !self.0.load(Relaxed) == epoch.0
    }

    #[inline(always)]
    pub fn is_current(&self) -> bool {
        Epoch(!self.0.load(Relaxed)).is_current()
    }
}

/// Ends every fast path. Call it after each change that one of them must not miss.
pub fn invalidate() {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    wiped_page().epoch.swap(NEXT.fetch_add(2, SeqCst) & i32::MAX as u32, SeqCst);
    hook::gate::close();
}

/// Validates the gates for `epoch`, unless it has ended. The caller must hold the agent's lock, so that no subscriber can come
/// between the check and the opening. A foreign thread is announced without the lock, which the second check is for.
pub fn open_gates(epoch: Epoch) {
    if epoch.is_current() {
        hook::gate::open();
        if Epoch::current() != Some(epoch) {
            hook::gate::close();
        }
    }
}
