//! aarch64: `prologue` and `approach` decide what to replace, `assemble` makes the bytes, and `entry`
//! is the code between a relay and its handler. `gate` makes gates, `pool` is where thunks lie, and `usage` looks at what
//! code does.
//!
//! A patch is always one instruction. `x16` and `x17` are free at a call and a return, since a linker's veneer may use them.

mod approach;
mod assemble;
mod entry;
mod gate;
mod instruction;
mod pool;
mod prologue;
mod usage;

use std::arch::asm;
use std::ops::Range;

use object::elf::{self, RelocationType};

pub use approach::{Approach, SYSTEM_CALL_BYTES, possible_sites, sites};
pub use assemble::{jump, listener_relay, pad};
pub use entry::{Call, FORWARD_BYTES, SystemCall, entry_for, fixed_relays, forward};
pub use gate::{gate_code, thread_pointer};
pub use pool::{THUNK_BYTES, THUNK_RETURN_OFFSET, THUNKS, pool, thunk_code, thunk_pushed_bytes};
pub use prologue::{
    MAX_MOVED_BYTES, MAX_PROLOGUE_BYTES, Prologue, SHORT_JUMP_REACH, jump_targets, jump_targets as far_jump_targets,
    only_jump,
};
pub use usage::{addresses_loaded, can_be_shortcut, frame_obstacle, jump_buffer_stack_pointer};

use crate::Refusal;

pub const JUMP_BYTES: usize = 4;
pub const JUMP_REACH: usize = 1 << 27;
pub const MAX_RELAY_BYTES: usize = 1024;
pub const CALL_RELOCATION: RelocationType = elf::R_AARCH64_JUMP_SLOT;
pub const ADDRESS_RELOCATIONS: [RelocationType; 2] = [elf::R_AARCH64_ABS64, elf::R_AARCH64_GLOB_DAT];
pub const UNWIND_VENDOR: gimli::Vendor = gimli::Vendor::AArch64;
pub const FIXED_RELAY_BYTES: usize = 32;

/// Makes a system call that no hook sees. A failure is a negated error number.
///
/// # Safety
///
/// As for that system call.
#[inline]
pub unsafe fn system_call(number: i64, arguments: [usize; 6]) -> isize {
    let [a, b, c, d, e, f] = arguments;
    let result;
    // SAFETY: this is the kernel's calling convention; the effects are the caller's.
    unsafe {
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f, options(nostack));
    }
    result
}

/// What a relay for the code at an address must be near: only that, since a moved instruction loads any address whole.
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
    // SAFETY: these change no contents, and the kernel lets programs use them.
    unsafe {
        asm!("mrs {}, ctr_el0", out(reg) geometry, options(nomem, nostack));
        let lines = |words_log: usize| (range.start & !((4 << words_log) - 1)..range.end).step_by(4 << words_log);
        lines(geometry >> 16 & 15).for_each(|line| asm!("dc cvau, {}", in(reg) line, options(nostack)));
        asm!("dsb ish", options(nostack));
        lines(geometry & 15).for_each(|line| asm!("ic ivau, {}", in(reg) line, options(nostack)));
        asm!("dsb ish", "isb", options(nostack));
    }
}

/// Replaces an instruction that other threads may be running. `refetch` makes every core forget what it has decoded.
///
/// # Safety
///
/// It must be writable.
pub unsafe fn write_live(address: usize, jump: [u8; JUMP_BYTES], refetch: impl Fn()) -> Result<(), Refusal> {
    // SAFETY: one aligned store, which is seen whole.
    unsafe {
        (address as *mut u32).write_volatile(u32::from_le_bytes(jump));
        flush(address..address + JUMP_BYTES);
    }
    refetch();
    Ok(())
}
