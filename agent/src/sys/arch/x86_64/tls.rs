//! Finds static thread-local storage, and tells whether libc has set it up.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::sys::program_memory::read_value;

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

/// Where glibc keeps its pointer guard in a thread's control block: a random word that all threads of a process share.
const POINTER_GUARD: usize = 0x30;

static OWN_GUARD: AtomicUsize = AtomicUsize::new(0);
static HAS_RDFSBASE: AtomicBool = AtomicBool::new(false);

#[inline(always)]
fn pointer_guard() -> usize {
    let guard;
    // SAFETY: it reads the control block, as all code that is compiled with a stack protector does. The block is not
    // `pure`, so that it is never moved ahead of a check for foreign threads.
    unsafe {
        asm!("mov {}, fs:[{}]", out(reg) guard, const POINTER_GUARD, options(nostack, readonly, preserves_flags))
    };
    guard
}

/// Learns what a thread of libc's looks like. The caller must be one.
pub fn learn_native_threads() {
    const HWCAP2_FSGSBASE: u64 = 2;
    OWN_GUARD.store(pointer_guard(), Relaxed);
    // SAFETY: it only reads what the kernel passed to the process.
    let is_allowed = unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_FSGSBASE != 0;
    // Valgrind passes the kernel's permission on, but lacks the instruction, and says so in CPUID.
    HAS_RDFSBASE.store(is_allowed && __cpuid_count(7, 0).ebx & 1 == 1, Relaxed);
}

/// Whether libc has set up the calling thread's storage. The thread pointer must point to readable memory.
#[inline(always)]
pub fn looks_native() -> bool {
    pointer_guard() == OWN_GUARD.load(Relaxed)
}

/// Whether libc has set up the storage at a thread pointer, which may have any value.
pub fn is_native_pointer(pointer: usize) -> bool {
    let word = |offset: usize| read_value::<usize>(pointer.wrapping_add(offset));
    word(0) == Some(pointer) && word(POINTER_GUARD) == Some(OWN_GUARD.load(Relaxed))
}

/// The calling thread's pointer, found without reading through it.
pub fn thread_pointer() -> usize {
    const ARCH_GET_FS: usize = 0x1003;
    let mut pointer = 0usize;
    if HAS_RDFSBASE.load(Relaxed) {
        // SAFETY: the CPU has the instruction, and the kernel allows it.
        unsafe { asm!("rdfsbase {}", out(reg) pointer, options(nostack, nomem, preserves_flags)) };
    } else {
        // SAFETY: the kernel writes one word.
        unsafe { hook::system_call(libc::SYS_arch_prctl, [ARCH_GET_FS, &raw mut pointer as usize, 0, 0, 0, 0]) };
    }
    pointer
}

/// The thread pointer that a system call other than `clone` gives its caller, if it is one that does.
pub fn thread_pointer_set_by(number: i64, arguments: [usize; 6]) -> Option<usize> {
    const ARCH_SET_FS: u32 = 0x1002;
    (number == libc::SYS_arch_prctl && arguments[0] as u32 == ARCH_SET_FS).then_some(arguments[1])
}

/// The system calls that [`thread_pointer_set_by`] knows.
pub const SET_THREAD_POINTER: &[i64] = &[libc::SYS_arch_prctl];
/// The index of the thread pointer among the arguments of `clone`.
pub const CLONE_TLS_ARGUMENT: usize = 4;
