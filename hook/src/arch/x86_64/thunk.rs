//! The memory that thunks lie in, their code, and the one unwind entry that covers them all.
//!
//! The pool is in the module's zeroed data, so every unwinder finds that entry among the module's others.
//! The pool's first half is code, made executable page by page. Each thunk's data is at the same offset in the second half.

use std::arch::global_asm;

use super::assemble::{Assembler, emit};
use super::entry;
use crate::Refusal;

pub const THUNKS: usize = 1 << 18;
pub const THUNK_BYTES: usize = 32;
/// Where in a thunk the function returns to.
pub const THUNK_RETURN_OFFSET: usize = 4;
const HALF_BYTES: usize = THUNKS * THUNK_BYTES;
const _: () = assert!(HALF_BYTES == 0x80_0000 && THUNK_BYTES == 32, "the unwind rules have these numbers");

// A thunk has no frame, but unwinders tell frames apart by their CFA. So its CFA is one word above
// the caller's stack pointer, and a separate rule recovers that.
global_asm!(
    ".pushsection .bss.inject_thunks, \"aw\", @nobits",
    ".balign 4096",
    ".globl inject_thunks",
    ".hidden inject_thunks",
    "inject_thunks:",
    ".cfi_startproc",
    ".cfi_personality 0x1b, {personality}",
    // CFA = rsp + 8 + 8 * ((rip & 31 >= 10) + (rip & 31 >= 16)), for the two pushes. Valgrind knows no `dup`.
    ".cfi_escape 0x0f, 20, 0x77, 8, 0x80, 0, 0x4f, 0x1a, 0x3a, 0x2a, 0x33, 0x24, 0x22",
    ".cfi_escape 0x80, 0, 0x4f, 0x1a, 0x40, 0x2a, 0x33, 0x24, 0x22",
    // rsp = CFA - 8
    ".cfi_escape 0x16, 7, 2, 0x38, 0x1c",
    // The return address is at (rip & -32) + 0x800000.
    ".cfi_escape 0x10, 16, 10, 0x80, 0, 0x09, 0xe0, 0x1a, 0x23, 0x80, 0x80, 0x80, 0x04",
    ".zero {half}",
    ".cfi_endproc",
    ".zero {half}",
    ".popsection",
    personality = sym crate::thunk::personality,
    half = const HALF_BYTES,
);

/// The address of the first thunk.
#[inline(always)]
pub fn pool() -> usize {
    let address;
    // SAFETY: this only takes the address of `inject_thunks`.
    unsafe { std::arch::asm!("lea {}, [rip + inject_thunks]", out(reg) address, options(pure, nomem, nostack)) };
    address
}

/// The thunk at `address`. It is entered with the caller's stack pointer, and finds the function in the red zone.
pub fn thunk_code(address: usize) -> Result<Vec<u8>, Refusal> {
    let return_address = address + HALF_BYTES;
    let listener = return_address + size_of::<usize>();
    let mut out = Assembler::new(address);
    emit!(out
        ; call QWORD [rsp - 16]
        ; push QWORD [extern return_address]
        ; push QWORD [extern listener]
        ; jmp extern entry::enter_preserving as *const () as usize
        ; .align THUNK_BYTES, 0xcc
    );
    out.finish()
}

/// How many bytes a thunk has pushed when it is about to run the instruction at an offset.
#[inline(always)]
pub fn thunk_pushed_bytes(offset: usize) -> usize {
    8 * (usize::from(offset >= 10) + usize::from(offset >= 16))
}
