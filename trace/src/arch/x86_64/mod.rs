//! The time-stamp counter, and the codec's innermost loop.

use rustix::time::{ClockId, Timespec};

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

/// Reads the counter without waiting for earlier instructions.
#[inline(always)]
pub fn counter_unordered() -> u64 {
    // SAFETY: every x86-64 has `rdtsc`, which touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// A power of two of ticks that takes some microseconds.
pub fn counter_grain() -> u64 {
    1 << 14
}

/// Reads a clock with a system call.
pub fn kernel_time(clock: ClockId) -> Timespec {
    let mut time = Timespec::default();
    // SAFETY: the kernel writes only the time, and these registers.
    unsafe {
        std::arch::asm!(
            "syscall", inout("rax") libc::SYS_clock_gettime => _, in("rdi") clock as usize, in("rsi") &raw mut time,
            out("rcx") _, out("r11") _, options(nostack),
        )
    };
    time
}

/// Copies one byte of each value into `plane`, which is as long.
pub fn byte_plane(values: &[u64], byte: usize, plane: &mut [u8]) {
    use std::arch::x86_64::*;
    let (blocks, rest) = values.as_chunks::<16>();
    let (planes, last) = plane.as_chunks_mut::<16>();
    for (block, plane) in blocks.iter().zip(planes) {
        // SAFETY: every x86-64 has these instructions, and each load and the store is within its array.
        unsafe {
            let shift = _mm_cvtsi64_si128(8 * byte as i64);
            let mask = _mm_set1_epi64x(0xff);
            let two =
                |at: usize| _mm_and_si128(_mm_srl_epi64(_mm_loadu_si128(block[at..].as_ptr().cast()), shift), mask);
            let four = |at: usize| _mm_packs_epi32(two(at), two(at + 2));
            let eight = |at: usize| _mm_packs_epi32(four(at), four(at + 4));
            _mm_storeu_si128(plane.as_mut_ptr().cast(), _mm_packus_epi16(eight(0), eight(8)));
        }
    }
    last.iter_mut().zip(rest).for_each(|(to, value)| *to = (value >> (8 * byte)) as u8);
}
