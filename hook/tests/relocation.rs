//! Patches functions whose first instruction depends on its address, and runs them through each kind of generated code.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use inject_hook::symbols::Function;
use inject_hook::{Call, Hook, JumpTargets, Listener, Patcher, Preserve, Threads, Thunk};

const FUNCTION_BYTES: usize = 64;

/// Each function returns 42 when it is given 0. Its label `1` is a word that holds 42.
macro_rules! functions {
    ($($code:literal,)*) => {
        std::arch::global_asm!(
            ".pushsection .text",
            ".balign {bytes}",
            "relocated_functions:",
            $($code, ".balign 16; 1: .quad 42, 0; .balign {bytes}",)*
            ".popsection",
            bytes = const FUNCTION_BYTES,
        );
        const SOURCES: &[&str] = &[$($code),*];
    };
}

#[cfg(target_arch = "x86_64")]
functions! {
    "mov rax, [rip + 1f]; ret",
    "cmp qword ptr [rip + 1f], 42; sete al; movzx eax, al; add eax, 41; ret",
    "test edi, edi; jz 2f; ud2; 2: mov eax, 42; ret",
    "test edi, edi; jnz 2f; mov eax, 42; ret; 2: ud2",
    "push rax; call 2f; pop rcx; ret; 2: mov eax, 42; ret",
    "xor eax, eax; 2: add eax, 6; cmp eax, 42; jne 2b; ret",
}

#[cfg(target_arch = "aarch64")]
functions! {
    "ldr w0, 1f; ret",
    "ldr x0, 1f; ret",
    "ldrsw x0, 1f; ret",
    "ldr s1, 1f; fmov w0, s1; ret",
    "ldr d1, 1f; fmov x0, d1; ret",
    "ldr q1, 1f; fmov x0, d1; ret",
    "prfm pldl1keep, 1f; mov x0, 42; ret",
    "adr x0, 1f; ldr x0, [x0]; ret",
    "adrp x0, 1f; ldr x0, [x0, :lo12:1f]; ret",
    "cbz x0, 2f; brk 0; 2: mov x0, 42; ret",
    "tbnz x0, 3, 2f; mov x0, 42; ret; 2: brk 0",
    "b 2f; brk 0; 2: mov x0, 42; ret",
    "paciasp; mov x0, 42; autiasp; ret",
    "2: add x0, x0, 6; cmp x0, 42; b.ne 2b; ret",
}

unsafe extern "C" {
    fn relocated_functions();
}

static CALLS: AtomicUsize = AtomicUsize::new(0);
static RETURNED: AtomicUsize = AtomicUsize::new(0);
static RETURN_ADDRESS: AtomicUsize = AtomicUsize::new(0);

/// Its context is the listener for returns.
unsafe extern "C-unwind" fn on_call(call: &Call) -> usize {
    CALLS.fetch_add(1, Relaxed);
    RETURN_ADDRESS.store(call.caller().return_address, Relaxed);
    // SAFETY: the test has leaked the listener.
    let on_return = unsafe { &*(call.context() as *const Listener) };
    Thunk::find(call.caller().return_address, on_return).map_or(0, Thunk::entry)
}

unsafe extern "C-unwind" fn on_return(call: &Call) -> usize {
    RETURNED.store(call.result(), Relaxed);
    call.result()
}

#[inline(never)]
fn call(function: Function) -> usize {
    // SAFETY: each of the functions takes an integer and returns one.
    let function: extern "C" fn(usize) -> usize = unsafe { std::mem::transmute(function.address) };
    std::hint::black_box(function(0))
}

#[test]
fn moved_instructions_do_what_they_did_and_thunks_see_the_result() {
    // SAFETY: nothing is loaded meanwhile.
    let program = unsafe { inject_hook::modules(|_| true) }.next().unwrap();
    let mut patcher = Patcher::new();
    let returns: &Listener = Box::leak(Box::new(Listener::for_returns(Hook::new(on_return, 0))));
    let hook = Hook { preserve: Preserve::Frame, ..Hook::new(on_call, std::ptr::from_ref(returns) as usize) };
    // No other function jumps into these, so no scan is needed to find out.
    let targets = JumpTargets::scan(&program, []);
    for (index, source) in SOURCES.iter().enumerate() {
        let address = relocated_functions as *const () as usize + index * FUNCTION_BYTES;
        let size = program.bytes_from(address).chunks(16).position(|chunk| chunk.starts_with(&42u64.to_le_bytes()));
        let function = Function { address, size: 16 * size.unwrap() };
        assert_eq!(call(function), 42, "{source}");
        // SAFETY: only this thread runs the function, which is the program's, and the handler suits any.
        unsafe { patcher.attach(&program, function, &targets, hook, Threads::Absent) }.expect(source);
        assert_eq!(call(function), 42, "{source}");

        patcher.thunk(RETURN_ADDRESS.load(Relaxed), returns).unwrap();
        patcher.patchable_stub(address).unwrap();
        RETURNED.store(0, Relaxed);
        assert_eq!(call(function), 42, "{source}");
        assert_eq!(RETURNED.load(Relaxed), 42, "{source}");
        assert_eq!(CALLS.swap(0, Relaxed), 2, "{source}");
    }
}
