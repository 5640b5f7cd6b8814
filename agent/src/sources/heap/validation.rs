//! When the heap's fast path and sampling's gates are valid: while the process has no subscriber.

use super::callback_heap;
use crate::record::allocator_scope::has_gates;
use crate::sys::fast_path::{self, Epoch, Validation};
use crate::sys::lock;

pub static VALIDATION: Validation = Validation::new();

/// Validates both for the current epoch, if they may be used.
#[cold]
pub fn validate() {
    let Some(epoch) = Epoch::current().filter(|_| !callback_heap::is_enabled()) else { return };
    VALIDATION.set(epoch);
    if has_gates() {
        lock::hold(|| fast_path::open_gates(epoch));
    }
}
