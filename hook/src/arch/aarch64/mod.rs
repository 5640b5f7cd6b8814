//! The aarch64 back end.
//!
//! - `prologue` and `site` decide which instruction a patch replaces, in a function and at a system call.
//! - `live` writes patches into code that other threads may be running.
//! - `assemble`, `gate` and `thunk` generate code, and `instruction` decodes it.
//! - `entry` is the code between a stub and its handler.
//! - `analysis` finds out what existing code does.
//!
//! A patch is always one instruction. `x16` and `x17` are free at a call and a return, since a linker's veneer may use them.

mod analysis;
mod assemble;
mod entry;
mod gate;
mod instruction;
mod live;
mod prologue;
mod site;
mod thunk;

use std::arch::asm;
use std::ops::Range;

use object::elf::{self, RelocationType};

pub use analysis::{addresses_loaded, can_be_fast_path, frame_obstacle, jump_buffer_stack_pointer};
pub use assemble::{jump, jump as short_jump, listener_stub, patchable_stub};
pub use entry::{Call, FORWARD_BYTES, SystemCall, entry_for, fixed_stubs, forward};
pub use gate::{gate_code, thread_pointer};
pub use live::{can_write_live, plan_live, write_live};
pub use prologue::{
    MAX_MOVED_BYTES, MAX_PATCH_OFFSET, Prologue, SHORT_JUMP_REACH, each_jump, each_jump as each_far_jump, only_jump,
};
pub use site::{SYSTEM_CALL_BYTES, SitePatch, possible_sites, sites};
pub use thunk::{THUNK_BYTES, THUNK_RETURN_OFFSET, THUNKS, pool, thunk_code, thunk_pushed_bytes};

pub const JUMP_BYTES: usize = 4;
pub const JUMP_REACH: usize = 1 << 27;
pub const MAX_STUB_BYTES: usize = 1024;
pub const CALL_RELOCATION: RelocationType = elf::R_AARCH64_JUMP_SLOT;
pub const ADDRESS_RELOCATIONS: [RelocationType; 2] = [elf::R_AARCH64_ABS64, elf::R_AARCH64_GLOB_DAT];
pub const UNWIND_VENDOR: gimli::Vendor = gimli::Vendor::AArch64;
pub const FIXED_STUB_BYTES: usize = 32;

/// Makes a system call that no hook sees. A failure is a negated error number.
///
/// # Safety
///
/// The arguments must be valid for that system call, and its effects must break nothing that is in use.
#[inline]
pub unsafe fn system_call(number: i64, arguments: [usize; 6]) -> isize {
    let [a, b, c, d, e, f] = arguments;
    let result;
    // SAFETY: this is the kernel's calling convention, and the caller answers for the call's effects.
    unsafe {
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f, options(nostack));
    }
    result
}

/// The addresses that a stub must be near: only the patch, since a moved instruction can load any 64-bit address.
pub fn must_reach(_module: Range<usize>, address: usize) -> Range<usize> {
    address..address
}

/// Makes code that has been written reach every core's instruction cache.
///
/// # Safety
///
/// The range must be readable.
pub unsafe fn flush(range: Range<usize>) {
    let geometry: usize;
    // SAFETY: cache maintenance changes no memory, and Linux allows it in user mode.
    unsafe {
        asm!("mrs {}, ctr_el0", out(reg) geometry, options(nomem, nostack));
        let lines = |words_log: usize| (range.start & !((4 << words_log) - 1)..range.end).step_by(4 << words_log);
        lines(geometry >> 16 & 15).for_each(|line| asm!("dc cvau, {}", in(reg) line, options(nostack)));
        asm!("dsb ish", options(nostack));
        lines(geometry & 15).for_each(|line| asm!("ic ivau, {}", in(reg) line, options(nostack)));
        asm!("dsb ish", "isb", options(nostack));
    }
}
