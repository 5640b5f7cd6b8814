//! Finds static thread-local storage.

/// The address of the calling thread's copy of a thread-local symbol, by the ABI's initial-exec sequence. It needs an
/// `unsafe` block, in which the symbol must exist.
macro_rules! thread_local_address {
    ($symbol:literal) => {{
        let address: usize;
        std::arch::asm!(
            "mov {0}, fs:[0]",
            concat!("add {0}, [rip + ", $symbol, "@GOTTPOFF]"),
            out(reg) address,
            options(nostack, readonly, pure)
        );
        address
    }};
}
pub(crate) use thread_local_address;
