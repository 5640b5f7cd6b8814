//! Runs code on another stack.

use std::arch::naked_asm;

/// Runs `work`, which must not unwind, on the stack that ends at `top`.
///
/// # Safety
///
/// The stack must be 16-byte aligned, large enough, and used by nothing else.
pub unsafe fn on_stack(top: *mut u8, mut work: &mut dyn FnMut()) {
    // SAFETY: `top` ends an aligned stack that nothing else uses, and `work` does not unwind.
    unsafe { switch(&mut work, top) }
}

#[unsafe(naked)]
unsafe extern "C" fn switch(work: &mut &mut dyn FnMut(), top: *mut u8) {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "mov sp, x1",
        "bl {run_work}",
        "mov sp, x29",
        "ldp x29, x30, [sp], 16",
        ".cfi_def_cfa sp, 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
        run_work = sym run_work,
    )
}

extern "C" fn run_work(work: &mut &mut dyn FnMut()) {
    work();
}

/// The entry code of a hook has saved the vector registers whole, if its caller may rely on them.
#[inline(always)]
pub fn keeping_vectors(work: &mut dyn FnMut()) {
    work();
}

/// Where a signal handler returns to. The kernel has that code itself.
pub fn signal_restorer() -> Option<usize> {
    None
}

/// The registers that a function must preserve, besides the frame pointer.
pub type CalleeSaved = [usize; 18];

/// A handler whose context is a [`WithRegisters`](crate::sys::arch::WithRegisters). Compiled code may change the registers
/// before it can read them.
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn with_callee_saved(call: &hook::Call) -> usize {
    naked_asm!(
        ".cfi_startproc",
        "bti c",
        "stp x29, x30, [sp, -160]!",
        ".cfi_def_cfa_offset 160",
        ".cfi_offset x29, -160",
        ".cfi_offset x30, -152",
        "stp x19, x20, [sp, 16]",
        "stp x21, x22, [sp, 32]",
        "stp x23, x24, [sp, 48]",
        "stp x25, x26, [sp, 64]",
        "stp x27, x28, [sp, 80]",
        "stp d8, d9, [sp, 96]",
        "stp d10, d11, [sp, 112]",
        "stp d12, d13, [sp, 128]",
        "stp d14, d15, [sp, 144]",
        "add x1, sp, 16",
        "bl {then}",
        "ldp x29, x30, [sp], 160",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
        then = sym crate::sys::arch::run_with_registers,
    )
}
