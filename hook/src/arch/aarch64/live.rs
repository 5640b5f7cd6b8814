//! Patches code that other threads may be running. Every instruction is as long as a jump, so that is one store.

use super::{Prologue, flush};
use crate::symbols::Function;
use crate::{Module, Refusal};

/// Whether other cores see a store to the instruction at `address` whole. They always do.
pub fn can_write_live(_address: usize) -> bool {
    true
}

/// Refuses: the usual patch replaces more than one instruction only if the function loops back to its start.
pub fn plan_live(_module: &Module, _function: Function, _outside_targets: &[usize]) -> Result<Prologue, Refusal> {
    Err(Refusal::Live)
}

/// Writes `jump` over an instruction that other threads may be running. `refetch` must make every core discard the
/// instructions that it has already fetched.
///
/// # Safety
///
/// The instruction must be writable.
pub unsafe fn write_live(address: usize, jump: &[u8], refetch: impl Fn()) -> Result<(), Refusal> {
    let word = u32::from_le_bytes([jump[0], jump[1], jump[2], jump[3]]);
    // SAFETY: one aligned store to writable memory, which other cores see whole.
    unsafe {
        (address as *mut u32).write_volatile(word);
        flush(address..address + jump.len());
    }
    refetch();
    Ok(())
}
