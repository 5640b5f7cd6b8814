//! A gate is a few instructions ahead of a listener, which send the calls that it does not want straight to the function.
//!
//! Sampling uses them: an allocation is wanted when the thread's allowance of bytes runs out, and a free is wanted when
//! its address is marked.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU8};

use crate::arch;

/// How many marks there are. Each is shared by all addresses with the same [`mark_index`].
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

/// Which calls skip a listener.
#[derive(Clone, Copy, Debug)]
pub enum Gate {
    /// Calls whose first argument is an address with a [`mark`] of 0. This gate preserves the registers that its hook does.
    Unmarked,
    /// Calls that cost less than the thread's allowance, which is then charged.
    Affordable(Allowance, Cost),
    /// Calls whose first argument is unmarked and not null, and whose second is affordable.
    Both(Allowance),
}

/// What a call costs.
#[derive(Clone, Copy, Debug)]
pub enum Cost {
    /// The first argument.
    First,
    /// The product of the first two arguments.
    Product,
}

/// How much a thread may still spend before a call goes to the listener: a word of static thread-local storage.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    /// The distance of the word from the thread pointer.
    pub(crate) offset: i32,
}

impl Allowance {
    /// The allowance that is `own` in the calling thread, and the same variable in every other.
    ///
    /// # Safety
    ///
    /// `own` must be in static thread-local storage.
    pub unsafe fn of(own: &Cell<usize>) -> Self {
        Self { offset: (own.as_ptr() as usize).wrapping_sub(arch::thread_pointer()) as i32 }
    }
}

/// The index of an address's mark. Nearby addresses share a cache line of marks, and the higher bits keep page-aligned
/// addresses from all sharing a few marks.
#[inline(always)]
pub fn mark_index(address: usize) -> usize {
    (address >> 4 ^ address >> 19) % MARKS
}

/// An address's mark, which counts the wanted addresses that share it. A count that has reached `u8::MAX` must stay there.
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

/// Closes the gates, and lets [`open`] open them again, when the last function that had one has been restored.
pub(crate) fn reset() {
    CURRENT_TABLE.store(closed_table(), SeqCst);
}

/// Closes the gates so that [`open`] cannot open them.
pub(crate) fn close_for_good() {
    CURRENT_TABLE.store(closed_table().wrapping_add(1), SeqCst);
}
