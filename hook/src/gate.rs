//! A few instructions ahead of a listener, which let the calls that it does not want go straight to the function.

use std::cell::Cell;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

use crate::arch;

/// How many marks there are. Addresses share them.
pub const MARKS: usize = 1 << 15;

/// The marks, and after them a byte that is set once the gates are closed.
pub(crate) static TABLE: [AtomicU8; MARKS + 1] = [const { AtomicU8::new(0) }; _];

/// Which calls pass a listener by.
#[derive(Clone, Copy, Debug)]
pub enum Gate {
    /// Those whose first argument is an address with a [`mark`] of 0. It keeps the registers that its hook keeps.
    Unmarked,
    /// Those that cost less than the thread's allowance, which is then charged.
    Affordable(Allowance, Cost),
    /// Those whose first argument is unmarked and not null, and whose second is affordable.
    Both(Allowance),
}

/// What a call costs.
#[derive(Clone, Copy, Debug)]
pub enum Cost {
    /// Its first argument.
    First,
    /// The product of its first two.
    Product,
}

/// A word of static thread-local storage, by its distance from the thread pointer.
#[derive(Clone, Copy, Debug)]
pub struct Allowance(pub(crate) i32);

impl Allowance {
    /// The one of which `own` is the calling thread's.
    ///
    /// # Safety
    ///
    /// It must be in static thread-local storage.
    pub unsafe fn of(own: &Cell<usize>) -> Self {
        Self((own.as_ptr() as usize).wrapping_sub(arch::thread_pointer()) as i32)
    }
}

/// Which mark an address has. Neighbours share a cache line, and addresses that start pages do not all meet.
#[inline(always)]
pub fn mark_index(address: usize) -> usize {
    (address >> 4 ^ address >> 19) % MARKS
}

/// That mark. One that is `u8::MAX` must stay so.
#[inline(always)]
pub fn mark(address: usize) -> &'static AtomicU8 {
    &TABLE[mark_index(address)]
}

/// Has every later call go to its listener.
pub fn close() {
    if TABLE[MARKS].load(SeqCst) == 0 {
        TABLE.iter().for_each(|mark| mark.store(u8::MAX, SeqCst));
    }
}
