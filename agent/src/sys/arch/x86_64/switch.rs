//! Runs code on another stack, and keeps the vector registers from it.

use std::arch::{asm, naked_asm};
use std::mem::MaybeUninit;

/// The x87, SSE, AVX and AVX-512 registers.
const COMPONENTS: u32 = 0xe7;

#[repr(C, align(64))]
struct VectorState {
    legacy: MaybeUninit<[u8; 512]>,
    header: [u64; 8],
    extended: MaybeUninit<[u8; 3520]>,
}

/// Runs `work`, which must not unwind, on the stack that ends at `top`.
///
/// # Safety
///
/// The stack must be 16-byte aligned, large enough, and used by nothing else.
pub unsafe fn on_stack(top: *mut u8, mut work: &mut dyn FnMut()) {
    // SAFETY: `top` ends an aligned stack that nothing else uses, and `work` does not unwind.
    unsafe { switch(&mut work, top) }
}

#[unsafe(naked)]
unsafe extern "C" fn switch(work: &mut &mut dyn FnMut(), top: *mut u8) {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rsi",
        "call {run_work}",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
        run_work = sym run_work,
    )
}

extern "C" fn run_work(work: &mut &mut dyn FnMut()) {
    keeping_vectors(*work);
}

/// Runs `work`, and keeps all bits of the vector registers. The entry code of a hook saves 128 bits of each register, which is all that the agent's own code
/// touches. The checksums and subscribers use wider ones.
#[inline(never)]
pub fn keeping_vectors(work: &mut dyn FnMut()) {
    if !is_x86_feature_detected!("xsave") {
        return work();
    }
    let mut saved = VectorState { legacy: MaybeUninit::uninit(), header: [0; 8], extended: MaybeUninit::uninit() };
    // SAFETY: the area is aligned, has a zeroed header, and is larger than these components.
    unsafe { asm!("xsave64 [{}]", in(reg) &raw mut saved, in("eax") COMPONENTS, in("edx") 0, options(nostack)) };
    work();
    // SAFETY: it restores what was saved above, and the compiler is told that the registers change.
    unsafe { asm!("xrstor64 [rdi]", in("rdi") &raw const saved, in("eax") COMPONENTS, in("edx") 0, clobber_abi("C")) };
}

/// Where a signal handler returns to.
pub fn signal_restorer() -> Option<usize> {
    // An unwinder looks at the byte before.
    Some(return_from_signal as *const () as usize + 1)
}

/// Its unwind rules find each register in the context that the kernel has saved.
#[unsafe(naked)]
unsafe extern "C" fn return_from_signal() {
    naked_asm!(
        ".cfi_startproc simple",
        ".cfi_signal_frame",
        // CFA = [rsp + 160]
        ".cfi_escape 0x0f, 4, 0x77, 0xa0, 1, 0x06",
        ".set .Loffset, 40",
        ".irp number, 8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16",
        ".cfi_escape 0x10, \\number, 3, 0x77, .Loffset | 0x80, .Loffset >> 7",
        ".set .Loffset, .Loffset + 8",
        ".endr",
        "nop",
        "mov rax, {}",
        "syscall",
        ".cfi_endproc",
        const libc::SYS_rt_sigreturn
    )
}

/// The registers that a function must preserve, besides the frame pointer.
pub type CalleeSaved = [usize; 5];

/// A handler whose context is a [`WithRegisters`](crate::sys::arch::WithRegisters). Compiled code may change the registers
/// before it can read them.
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn with_callee_saved(call: &hook::Call) -> usize {
    naked_asm!(
        ".cfi_startproc",
        "push r15",
        "push r14",
        "push r13",
        "push r12",
        "push rbx",
        ".cfi_adjust_cfa_offset 40",
        "mov rsi, rsp",
        "call {then}",
        "add rsp, 40",
        ".cfi_adjust_cfa_offset -40",
        "ret",
        ".cfi_endproc",
        then = sym crate::sys::arch::run_with_registers,
    )
}
