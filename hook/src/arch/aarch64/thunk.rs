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
pub const HALF_BYTES: usize = THUNKS * THUNK_BYTES;
const _: () = assert!(HALF_BYTES == 0x80_0000 && THUNK_BYTES == 32, "the unwind rules have these numbers");

// A thunk has no frame, but unwinders tell frames apart by their CFA. So its CFA is one word above
// the caller's stack pointer, and a separate rule recovers that. Throughout a thunk, x30 points into it.
global_asm!(
    ".pushsection .bss.inject_thunks, \"aw\", %nobits",
    ".balign 65536",
    ".globl inject_thunks",
    ".hidden inject_thunks",
    "inject_thunks:",
    ".cfi_startproc",
    ".cfi_personality 0x1b, {personality}",
    ".cfi_def_cfa sp, 8",
    // sp = CFA - 8
    ".cfi_escape 0x16, 31, 2, 0x38, 0x1c",
    // The return address is at (x30 & 0xffffffffffe0) + 0x800000. The mask also drops a signature.
    ".cfi_escape 0x10, 30, 17, 0x8e, 0, 0x0e, 0xe0, 0xff, 0xff, 0xff, 0xff, 0xff, 0, 0, 0x1a, 0x23, 0x80, 0x80, 0x80, 0x04",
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
    // SAFETY: this only takes the address of `inject_thunks`, which starts a page.
    unsafe { std::arch::asm!("adrp {}, inject_thunks", out(reg) address, options(pure, nomem, nostack)) };
    address
}

/// The thunk at `address`. It is entered with the function in `x17`.
pub fn thunk_code(address: usize) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(address);
    emit!(out; blr x17);
    out.jump(entry::enter_returning as *const () as usize)?;
    // The thunk is entered at this jump, with x30 pointing here. An unwinder looks just before x30, and that must be
    // within the thunk too.
    out.jump(address)?;
    emit!(out; .align THUNK_BYTES, 0);
    out.finish()
}

/// How many bytes a thunk has pushed when it is about to run the instruction at an offset.
#[inline(always)]
pub fn thunk_pushed_bytes(_offset: usize) -> usize {
    0
}
