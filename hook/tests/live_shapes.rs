//! Patches functions whose first instruction is shorter than a jump, while other threads run them.
#![cfg(target_arch = "x86_64")]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use inject_hook::frames::Entry;
use inject_hook::symbols::Function;
use inject_hook::{Call, Hook, JumpTargets, Patcher, Refusal, Threads};

/// How often each shape is repeated, so that some patches meet a thread between two of its instructions.
const COPIES: usize = 40;
/// Each copy has a block of this size to itself, so that it cannot reach another's padding.
const BLOCK_BYTES: usize = 512;

struct Shape {
    name: &'static str,
    first_block: unsafe extern "C" fn(),
    /// What patching does for each function that starts a multiple of 32 bytes into the block.
    outcomes: &'static [Result<(), Refusal>],
}

/// Each function returns the sum of its two arguments. `begin` starts one. `end 32` makes it that long, and `pad` ends
/// it where it is and leaves padding. A function made of `int3` fills the rest of the block.
macro_rules! shapes {
    ($($name:ident: $outcomes:expr, $code:literal;)*) => {
        std::arch::global_asm!(
            ".pushsection .text",
            ".macro begin; 9: .cfi_startproc; .endm",
            ".macro end size; .org 9b + \\size, 0xcc; .cfi_endproc; .endm",
            ".macro pad; .cfi_endproc; .balign 32; .endm",
            ".macro sum; lea rax, [rdi + rsi]; ret; .endm",
            $(
                ".balign {block}",
                concat!(stringify!($name), ": .rept {copies}"),
                $code,
                ".cfi_startproc; int3; .balign {block}, 0xcc; .cfi_endproc",
                ".endr",
            )*
            ".purgem begin; .purgem end; .purgem pad; .purgem sum",
            ".popsection",
            block = const BLOCK_BYTES,
            copies = const COPIES,
        );
        unsafe extern "C" {
            $(fn $name();)*
        }
        const SHAPES: &[Shape] = &[$(Shape { name: stringify!($name), first_block: $name, outcomes: &$outcomes }),*];
    };
}

const LIVE: Result<(), Refusal> = Err(Refusal::Live);

shapes! {
    // A later instruction is replaced.
    after_a_test: [Ok(())], "begin; test rdi, rdi; .byte 0x0f, 0x84; .long 0; sum; end 32";
    after_saving_registers: [Ok(())],
        "begin; push rbx; push r12; mov rbx, rdi; sub rsp, 24; mov r12d, 0; lea rax, [rbx + rsi]; add rsp, 24
        pop r12; pop rbx; ret; end 32";
    after_a_scratch_register: [Ok(())], "begin; endbr64; mov rax, rdi; mov ecx, 0; add rax, rsi; ret; end 32";
    before_a_tail_call: [Ok(())], "begin; push rbx; lea rax, [rip + 1f]; pop rbx; jmp rax; 1: sum; end 32";
    // An earlier instruction cannot be undone, or something other than a call could reach the later one.
    after_losing_an_argument: [LIVE], "begin; mov rdx, rdi; mov ecx, 0; sum; end 32";
    after_a_store: [LIVE], "begin; push rbx; mov [rsp], rbx; mov ecx, 0; pop rbx; sum; end 32";
    at_a_loop: [LIVE],
        "begin; push rbx; xor ebx, ebx; test edi, edi; 1: mov ecx, 2; inc ebx; cmp ebx, ecx; jne 1b; pop rbx; sum; end 32";
    before_a_jump_table: [LIVE], "begin; push rbx; lea rax, [rip + 1f]; jmp rax; 1: pop rbx; sum; end 32";
    // A later function jumps to the long instruction, or only has the bytes of such a jump in a constant.
    jumped_into: [LIVE],
        "begin; push rbx; mov rbx, rdi; test edi, edi; 1: mov ecx, 0; pop rbx; sum; end 256
        begin; .fill 80, 1, 0x90; .byte 0xe9; .long 1b - . - 4; end 128";
    seemingly_jumped_into: [Ok(())],
        "begin; push rbx; mov rbx, rdi; test edi, edi; 1: mov ecx, 0; pop rbx; sum; end 256
        begin; .fill 80, 1, 0x90; .byte 0x48, 0xb8, 0xe9; .long 1b - . - 4; .byte 0, 0, 0; ret; end 128";
    // A short jump leads to padding, which serves only one function.
    with_padding: [Ok(()), LIVE], "begin; mov rdx, rdi; mov ecx, 0; sum; pad; begin; mov rdx, rdi; mov ecx, 0; sum; end 32";
    with_padding_after_a_push: [Ok(())], "begin; push rbx; mov rdx, rdi; mov ecx, 0; pop rbx; sum; pad";
    with_padding_after_a_tiny_function: [Ok(())], "begin; mov eax, edi; add eax, esi; ret; pad";
    // What looks like padding is executed.
    falling_through: [LIVE], "begin; mov rdx, rdi; mov ecx, 0; mov ecx, 0; pad; begin; sum; end 32";
    jumping_to_padding: [LIVE], "begin; mov rdx, rdi; mov ecx, 0; jmp 1f; 1: pad; begin; sum; end 32";
    before_a_patchable_entry: [LIVE],
        "begin; mov rdx, rdi; mov ecx, 0; sum; end 24; .fill 8, 1, 0x90; begin; sum; end 32";
}

fn call(function: Function, first: usize) -> usize {
    // SAFETY: each of the functions takes two integers, and ignores a third.
    let function: extern "C" fn(usize, usize, usize) -> usize = unsafe { std::mem::transmute(function.address) };
    function(first, 1000, 77)
}

static CAUGHT: AtomicUsize = AtomicUsize::new(0);

/// Counts the calls that have the arguments which `call` passes.
unsafe extern "C-unwind" fn count(call: &Call) -> usize {
    CAUGHT.fetch_add(usize::from(call.arguments[1..3] == [1000, 77]), Relaxed);
    // SAFETY: the function takes integers.
    unsafe { call.forward() }
}

#[test]
fn one_instruction_is_replaced_wherever_that_is_sound() {
    // SAFETY: nothing is loaded meanwhile.
    let program = unsafe { inject_hook::modules(|_| true) }.next().unwrap();
    let mut cases = Vec::new();
    for shape in SHAPES {
        for block in (0..COPIES).map(|copy| shape.first_block as usize + copy * BLOCK_BYTES) {
            for (address, &expected) in (block..).step_by(32).zip(shape.outcomes) {
                let size = Entry::at(&program, address).unwrap().function().len();
                cases.push((shape.name, Function { address, size }, expected));
            }
        }
    }
    let targets = JumpTargets::scan(&program, cases.iter().map(|&(_, function, _)| function));
    let mut patcher = Patcher::new();
    let current = AtomicUsize::new(0);
    let done = AtomicBool::new(false);
    let outcomes = std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    let (_, function, _) = cases[current.load(Relaxed)];
                    (0..100).for_each(|first| assert_eq!(call(function, first), first + 1000));
                }
            });
        }
        let outcomes = Vec::from_iter(cases.iter().enumerate().map(|(index, &(_, function, _))| {
            current.store(index, Relaxed);
            // SAFETY: the function is the program's and was scanned for, and the handler suits it.
            unsafe { patcher.attach(&program, function, &targets, Hook::new(count, 0), Threads::Running) }.map(drop)
        }));
        done.store(true, Relaxed);
        outcomes
    });
    for (&(name, function, expected), outcome) in cases.iter().zip(outcomes) {
        CAUGHT.store(0, Relaxed);
        assert_eq!(outcome, expected, "{name} at {:#x}", function.address - program.bias());
        assert_eq!(call(function, 5), 1005, "{name}");
        assert_eq!(CAUGHT.load(Relaxed), usize::from(expected.is_ok()), "{name}");
    }
}
