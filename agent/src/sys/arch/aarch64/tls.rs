//! Finds static thread-local storage, and tells whether libc has set it up.

use crate::sys::program_memory::read_value;

/// The address of the calling thread's copy of a thread-local symbol, by the ABI's initial-exec sequence. It needs an
/// `unsafe` block, in which the symbol must exist.
macro_rules! thread_local_address {
    ($symbol:literal) => {{
        let base: usize;
        let offset: usize;
        std::arch::asm!(
            "mrs {0}, tpidr_el0",
            concat!("adrp {1}, :gottprel:", $symbol),
            concat!("ldr {1}, [{1}, :gottprel_lo12:", $symbol, "]"),
            out(reg) base,
            out(reg) offset,
            options(nostack, readonly, pure)
        );
        base.wrapping_add(offset)
    }};
}
pub(crate) use thread_local_address;

/// libc copies this into the storage of each thread that it sets up.
const MAGIC: usize = 0x696e_6a65_6374_746c;

std::arch::global_asm!(
    ".pushsection .tdata, \"awT\", %progbits",
    ".balign 8",
    ".globl inject_magic",
    ".hidden inject_magic",
    ".type inject_magic, %object",
    "inject_magic: .quad {magic}",
    ".popsection",
    magic = const MAGIC,
);

#[inline(always)]
fn magic_address() -> usize {
    // SAFETY: the symbol is defined above, and only its address is worked out.
    unsafe { thread_local_address!("inject_magic") }
}

/// There is nothing to learn here: every thread of libc's has [`MAGIC`].
pub fn learn_native_threads() {}

/// Whether libc has set up the calling thread's storage. The thread pointer must be null or point to readable memory.
#[inline(always)]
pub fn looks_native() -> bool {
    // SAFETY: static storage follows the thread pointer closely, where libc's own code would read `errno`.
    thread_pointer() != 0 && unsafe { (magic_address() as *const usize).read_volatile() } == MAGIC
}

/// Whether libc has set up the storage at a thread pointer, which may have any value.
pub fn is_native_pointer(pointer: usize) -> bool {
    read_value::<usize>(magic_address().wrapping_sub(thread_pointer()).wrapping_add(pointer)) == Some(MAGIC)
}

/// The calling thread's pointer, found without reading through it.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads a register.
    unsafe { std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags)) };
    pointer
}

/// A thread sets its own pointer with an instruction here, and no system call.
pub fn thread_pointer_set_by(_number: i64, _arguments: [usize; 6]) -> Option<usize> {
    None
}

/// The system calls that [`thread_pointer_set_by`] knows.
pub const SET_THREAD_POINTER: &[i64] = &[];
/// The index of the thread pointer among the arguments of `clone`.
pub const CLONE_TLS_ARGUMENT: usize = 3;
