//! A few instructions ahead of a listener, which let the calls that it does not want go straight to the function.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU8};

use crate::arch;

/// How many marks there are. Addresses share them.
pub const MARKS: usize = 1 << 15;

/// The marks. The byte after them stays zero, which tells a gate that needs no mark that it is open.
static TABLE: [AtomicU8; MARKS + 1] = [const { AtomicU8::new(0) }; _];
/// What closed gates read in place of [`TABLE`]. It is a byte longer, so that it can be read from two addresses.
static ALL_MARKED: [u8; MARKS + 2] = [u8::MAX; _];

/// The table that gates read. Its address is their whole state, so each change of state is one atomic step.
pub(crate) static CURRENT_TABLE: AtomicPtr<u8> = AtomicPtr::new(open_table());

const fn open_table() -> *mut u8 {
    TABLE.as_ptr().cast_mut().cast()
}

fn closed_table() -> *mut u8 {
    ALL_MARKED.as_ptr().cast_mut()
}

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

/// Sends every later call to its listener. The marks keep their values.
pub fn close() {
    let _ = CURRENT_TABLE.compare_exchange(open_table(), closed_table(), SeqCst, SeqCst);
}

/// Undoes [`close`]. Does nothing once a second listener or another patcher is behind a gate, which would miss calls.
pub fn open() {
    let _ = CURRENT_TABLE.compare_exchange(closed_table(), open_table(), SeqCst, SeqCst);
}

/// Closes the gates so that [`open`] cannot open them.
pub(crate) fn close_for_good() {
    CURRENT_TABLE.store(closed_table().wrapping_add(1), SeqCst);
}
