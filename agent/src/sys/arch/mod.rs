//! The machine-specific part of this crate.

mod passing;

#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "aarch64")]
pub use aarch64::*;

/// A handler that is also given the registers as its caller had them.
pub type WithRegisters = unsafe fn(&hook::Call, &CalleeSaved) -> usize;

unsafe extern "C-unwind" fn run_with_registers(call: &hook::Call, saved: &CalleeSaved) -> usize {
    // SAFETY: that is what the context of `with_callee_saved` is, and the program made this call.
    unsafe { std::mem::transmute::<usize, WithRegisters>(call.context())(call, saved) }
}
