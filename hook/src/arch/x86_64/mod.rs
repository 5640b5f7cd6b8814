//! The x86-64 back end.
//!
//! - `prologue` and `site` decide which instructions a patch replaces, in a function and at a system call.
//! - `live` does so for code that other threads may be running, with room that `padding` finds.
//! - `assemble`, `gate` and `thunk` generate code.
//! - `entry` is the code between a stub and its handler.
//! - `analysis` finds out what existing code does.

mod analysis;
mod assemble;
mod entry;
mod gate;
mod live;
mod padding;
mod prologue;
mod site;
mod thunk;

use std::arch::asm;

use object::elf::{self, RelocationType};

pub use analysis::{addresses_loaded, can_be_fast_path, frame_obstacle, jump_buffer_stack_pointer};
pub use assemble::{jump, listener_stub, patchable_stub, short_jump};
pub use entry::{Call, FORWARD_BYTES, SystemCall, entry_for, fixed_stubs, forward};
pub use gate::{gate_code, thread_pointer};
pub use live::{can_write_live, plan_live, write_live};
pub use prologue::{
    MAX_MOVED_BYTES, MAX_PATCH_OFFSET, Prologue, SHORT_JUMP_REACH, each_far_jump, each_jump, only_jump,
};
pub use site::{SYSTEM_CALL_BYTES, SitePatch, possible_sites, sites};
pub use thunk::{THUNK_BYTES, THUNK_RETURN_OFFSET, THUNKS, pool, thunk_code, thunk_pushed_bytes};

pub const JUMP_BYTES: usize = 5;
pub const JUMP_REACH: usize = 1 << 31;
pub const MAX_STUB_BYTES: usize = 1024;
pub const CALL_RELOCATION: RelocationType = elf::R_X86_64_JUMP_SLOT;
pub const ADDRESS_RELOCATIONS: [RelocationType; 2] = [elf::R_X86_64_64, elf::R_X86_64_GLOB_DAT];
pub const UNWIND_VENDOR: gimli::Vendor = gimli::Vendor::Default;
pub const FIXED_STUB_BYTES: usize = 12;

/// The addresses that a stub must be near: the whole module, since a moved instruction may refer to any of its data.
pub fn must_reach(module: std::ops::Range<usize>, _address: usize) -> std::ops::Range<usize> {
    module
}

/// Does nothing: x86-64 keeps its instruction caches coherent with stores.
///
/// # Safety
///
/// The range must be readable.
pub unsafe fn flush(_range: std::ops::Range<usize>) {}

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
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}
