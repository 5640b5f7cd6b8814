//! The time-stamp counter.

/// What the kernel calls the counter when it has found it steady and equal on every CPU.
pub const COUNTER_CLOCKSOURCE: &[u8] = b"tsc";

/// Reads the counter, after every earlier instruction has run.
#[inline(always)]
pub fn counter() -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: the two instructions touch no memory and write only these registers.
    unsafe { std::arch::asm!("lfence", "rdtsc", out("eax") low, out("edx") high, options(nostack, preserves_flags)) };
    u64::from(high) << 32 | u64::from(low)
}

/// Reads it without waiting for them.
#[inline(always)]
pub fn counter_unordered() -> u64 {
    // SAFETY: every such CPU has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// What an ELF header calls this architecture.
pub const MACHINE: object::elf::Machine = object::elf::EM_X86_64;
