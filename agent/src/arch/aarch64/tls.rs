//! A block of static thread-local storage. `thread_local!` would call the loader, which can allocate.

use std::arch::{asm, global_asm};

use crate::thread::Thread;

global_asm!(
    ".pushsection .tbss, \"awT\", %nobits",
    ".balign {align}",
    ".globl inject_thread",
    ".hidden inject_thread",
    ".type inject_thread, %object",
    "inject_thread: .zero {size}",
    ".popsection",
    align = const align_of::<Thread>(),
    size = const size_of::<Thread>(),
);

/// The calling thread's block, which starts as zeros.
#[inline(always)]
pub fn thread_block() -> *const Thread {
    let (base, offset): (usize, usize);
    // SAFETY: the initial-exec sequence of the ABI. Both words that it reads are fixed for the thread.
    unsafe {
        asm!(
            "mrs {0}, tpidr_el0",
            "adrp {1}, :gottprel:inject_thread",
            "ldr {1}, [{1}, :gottprel_lo12:inject_thread]",
            out(reg) base,
            out(reg) offset,
            options(nostack, readonly, pure)
        );
    }
    base.wrapping_add(offset) as *const Thread
}
