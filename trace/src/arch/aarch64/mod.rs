//! The generic timer's counter, and the codec's innermost loop.

use std::arch::asm;

use rustix::time::{ClockId, Timespec};

/// What the kernel calls the counter when it keeps time by it, with no workaround for a flaw.
pub const COUNTER_CLOCKSOURCE: &[u8] = b"arch_sys_counter";

/// Reads the counter, after every earlier instruction has run and before any later one does.
#[inline(always)]
pub fn counter() -> u64 {
    let value;
    // SAFETY: these touch no memory, and the kernel lets programs read the register.
    unsafe { asm!("isb", "mrs {}, cntvct_el0", "isb", out(reg) value, options(nostack, preserves_flags)) };
    value
}

/// Reads the counter without waiting for earlier instructions.
#[inline(always)]
pub fn counter_unordered() -> u64 {
    let value;
    // SAFETY: the instruction touches no memory, and the kernel lets programs read the register.
    unsafe { asm!("mrs {}, cntvct_el0", out(reg) value, options(nostack, preserves_flags)) };
    value
}

/// A power of two of ticks that takes some microseconds.
pub fn counter_grain() -> u64 {
    let hertz: u64;
    // SAFETY: the instruction touches no memory, and the kernel lets programs read the register.
    unsafe { asm!("mrs {}, cntfrq_el0", out(reg) hertz, options(nostack, preserves_flags)) };
    (hertz / 200_000).next_power_of_two()
}

/// Reads a clock with a system call.
pub fn kernel_time(clock: ClockId) -> Timespec {
    let mut time = Timespec::default();
    // SAFETY: the kernel writes only the time, and these registers.
    unsafe {
        std::arch::asm!(
            "svc 0", in("x8") libc::SYS_clock_gettime, inout("x0") clock as usize => _, in("x1") &raw mut time,
            options(nostack),
        )
    };
    time
}

/// Copies one byte of each value into `plane`, which is as long.
pub fn byte_plane(values: &[u64], byte: usize, plane: &mut [u8]) {
    plane.iter_mut().zip(values).for_each(|(to, value)| *to = (value >> (8 * byte)) as u8);
}
