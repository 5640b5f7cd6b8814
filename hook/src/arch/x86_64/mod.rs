//! x86-64: `prologue` and `approach` decide what to replace, `assemble` makes the bytes, and `entry`
//! is the code between a relay and its handler. `gate` makes gates, `pool` is where thunks lie, and `usage` looks at what
//! code does.

mod approach;
mod assemble;
mod entry;
mod gate;
mod pool;
mod prologue;
mod usage;

use std::arch::asm;

use object::elf::{self, RelocationType};

pub use approach::{Approach, SYSTEM_CALL_BYTES, possible_sites, sites};
pub use assemble::{jump, listener_relay, pad};
pub use entry::{Call, FORWARD_BYTES, SystemCall, entry_for, fixed_relays, forward};
pub use gate::{gate_code, thread_pointer};
pub use pool::{THUNK_BYTES, THUNK_RETURN_OFFSET, THUNKS, pool, thunk_code, thunk_pushed_bytes};
pub use prologue::{
    MAX_MOVED_BYTES, MAX_PROLOGUE_BYTES, Prologue, SHORT_JUMP_REACH, far_jump_targets, jump_targets, only_jump,
};
pub use usage::{addresses_loaded, can_be_shortcut, frame_obstacle, jump_buffer_stack_pointer};

use crate::Refusal;

pub const JUMP_BYTES: usize = 5;
pub const JUMP_REACH: usize = 1 << 31;
pub const MAX_RELAY_BYTES: usize = 1024;
pub const CALL_RELOCATION: RelocationType = elf::R_X86_64_JUMP_SLOT;
pub const ADDRESS_RELOCATIONS: [RelocationType; 2] = [elf::R_X86_64_64, elf::R_X86_64_GLOB_DAT];
pub const UNWIND_VENDOR: gimli::Vendor = gimli::Vendor::Default;
pub const FIXED_RELAY_BYTES: usize = 12;

/// What a relay for the code at an address must be near: all its module, whose data a moved instruction may name.
pub fn must_reach(module: std::ops::Range<usize>, _address: usize) -> std::ops::Range<usize> {
    module
}

/// Makes code that has been written reach every core's instruction cache, which here it does by itself.
///
/// # Safety
///
/// The range must be readable.
pub unsafe fn flush(_range: std::ops::Range<usize>) {}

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
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}

/// Replaces the start of an instruction that other threads may be running. They wait in a two-byte
/// loop while the rest is written; `refetch` makes every core forget what it has decoded.
///
/// # Safety
///
/// The bytes must be writable and lie within one instruction.
pub unsafe fn write_live(address: usize, jump: [u8; JUMP_BYTES], refetch: impl Fn()) -> Result<(), Refusal> {
    // Instructions are fetched in aligned blocks of 16 bytes, and a store is seen whole only within one.
    if address % 16 == 15 {
        return Err(Refusal::Live);
    }
    let [first, second, rest @ ..] = jump;
    let store_start = |bytes: [u8; 2]| {
        // SAFETY: one store to two writable bytes.
        unsafe {
            asm!("mov word ptr [{}], {:x}", in(reg) address, in(reg) u16::from_le_bytes(bytes), options(nostack))
        };
        refetch();
    };
    store_start([0xeb, 0xfe]);
    // SAFETY: the bytes are writable, and the loop keeps every thread from them.
    unsafe { std::ptr::write_volatile((address + 2) as *mut [u8; 3], rest) };
    refetch();
    store_start([first, second]);
    Ok(())
}
