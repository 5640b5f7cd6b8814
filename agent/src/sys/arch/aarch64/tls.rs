//! Finds static thread-local storage.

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
