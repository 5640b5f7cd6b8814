//! A block of static thread-local storage. `thread_local!` would call the loader, which can allocate.

use std::arch::{asm, global_asm};

use crate::thread::Thread;

global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".balign {align}",
    ".globl inject_thread",
    ".hidden inject_thread",
    ".type inject_thread, @object",
    "inject_thread: .zero {size}",
    ".popsection",
    align = const align_of::<Thread>(),
    size = const size_of::<Thread>(),
);

/// The calling thread's block, which starts as zeros.
#[inline(always)]
pub fn thread_block() -> *const Thread {
    let block;
    // SAFETY: the initial-exec sequence of the ABI. Both words that it reads are fixed for the thread.
    unsafe {
        asm!("mov {0}, fs:[0]", "add {0}, [rip + inject_thread@GOTTPOFF]", out(reg) block, options(nostack, readonly, pure));
    }
    block
}
