//! Plans patches for hard cases, for random bytes, and for every function of the system's libraries.

use iced_x86::{Mnemonic, OpKind, Register};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::frames::Entry;

const AT: usize = 0x40_0000;

fn plan(code: &[u8], size: usize) -> Result<Prologue, Refusal> {
    Prologue::plan(code, AT, size, &[])
}

/// What an instruction does, wherever it lies.
fn meaning(instruction: &Instruction) -> (Mnemonic, u64, u64, Vec<(Register, Option<u64>)>) {
    let operand = |index: u32| (instruction.op_register(index), instruction.try_immediate(index).ok());
    let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    let memory = if has_memory { instruction.memory_displacement64() } else { 0 };
    (
        instruction.mnemonic(),
        instruction.near_branch_target(),
        memory,
        (0..instruction.op_count()).map(operand).collect(),
    )
}

/// Checks, by decoding both, that a trampoline does what the prologue did and then goes on after it.
fn check_trampoline(prologue: &Prologue, address: usize) -> Result<(), Refusal> {
    let code = prologue.trampoline(address)?;
    let mut moved = decoder(&code, address);
    let places = |code: &[u8], address| Vec::from_iter(decoder(code, address).into_iter().map(|each| each.ip()));
    let old = places(&prologue.code, prologue.start);
    let new = places(&code, address);
    for original in decoder(&prologue.code, prologue.start) {
        let mut expected = meaning(&original);
        if let Some(index) = old.iter().position(|&place| place == expected.1 && expected.0 != Mnemonic::Call) {
            expected.1 = new[index];
        }
        if expected.0 == Mnemonic::Call {
            let low = moved.decode();
            let high = moved.decode();
            assert_eq!((low.mnemonic(), high.mnemonic()), (Mnemonic::Push, Mnemonic::Mov));
            assert_eq!(u64::from(low.immediate32()) | u64::from(high.immediate32()) << 32, original.next_ip());
            expected.0 = Mnemonic::Jmp;
        }
        assert_eq!(meaning(&moved.decode()), expected, "{prologue:x?}");
    }
    assert_eq!(moved.decode().near_branch_target() as usize, prologue.start + prologue.code.len());
    assert!(!moved.can_decode());
    Ok(())
}

#[test]
fn endbr64_stays_in_place() {
    let prologue = plan(&[0xf3, 0x0f, 0x1e, 0xfa, 0xb8, 1, 0, 0, 0, 0xc3], 10).unwrap();
    assert_eq!((prologue.point().address, prologue.is_one_instruction()), (AT + 4, true));
}

#[test]
fn a_loop_into_the_first_bytes_is_moved_whole_or_refused() {
    // xor eax, eax; again: add eax, edi; dec edi; jg again; ret
    let mut code = [0x31, 0xc0, 0x01, 0xf8, 0xff, 0xcf, 0x7f, 0xfa, 0xc3];
    assert_eq!(plan(&code, 9).unwrap().code, code);
    check_trampoline(&plan(&code, 9).unwrap(), AT + 0x1000).unwrap();
    assert_eq!(Prologue::plan(&code, AT, 9, &[AT + 6]), Err(Refusal::JumpedInto));
    // call rax, in place of the `dec`
    code[5] = 0xd0;
    assert_eq!(plan(&code, 9), Err(Refusal::JumpedInto));
}

#[test]
fn a_jump_from_elsewhere_into_the_first_bytes_is_refused() {
    let code = [0x31, 0xc0, 0x83, 0xc0, 9, 0x83, 0xc0, 1, 0xc3];
    assert_eq!(Prologue::plan(&code, AT, 9, &[AT + 2]), Err(Refusal::JumpedInto));
    assert!(Prologue::plan(&code, AT, 9, &[AT + 5]).is_ok());
}

#[test]
fn a_short_function_may_borrow_padding_but_not_a_neighbour() {
    assert_eq!(plan(&[0xc3, 0x0f, 0x1f, 0x40, 0], 1).unwrap().code, [0xc3]);
    assert_eq!(plan(&[0xc3, 0x31, 0xc0, 0x83, 0xc0, 9], 1), Err(Refusal::TooShort));
}

#[test]
fn a_call_that_would_return_into_the_patch_is_refused() {
    // call rax; add eax, 1; ret
    let prologue = plan(&[0xff, 0xd0, 0x83, 0xc0, 1, 0xc3], 6).unwrap();
    assert_eq!(prologue.trampoline(AT + 0x1000), Err(Refusal::Unmovable));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_are_refused_or_moved_faithfully(code: [u8; 24], distance in -(1isize << 21)..1 << 30) {
        if let Ok(prologue) = plan(&code, code.len()) {
            let _ = check_trampoline(&prologue, AT.wrapping_add_signed(distance));
        }
    }
}

#[test]
fn every_function_of_libc_and_libstdcxx_is_refused_or_moved_faithfully() {
    // SAFETY: the library's constructors are harmless.
    assert!(!unsafe { libc::dlopen(c"libstdc++.so.6".as_ptr(), libc::RTLD_NOW) }.is_null());
    for name in ["/libc.so.6", "/libstdc++.so.6"] {
        // SAFETY: no other test in this binary loads or unloads a library.
        let module = unsafe { crate::modules(|_| true) }
            .find(|module| module.name().to_bytes().ends_with(name.as_bytes()))
            .unwrap();
        let mut moved = 0;
        let mut refused = 0;
        for code in module.code() {
            let mut address = code.as_ptr() as usize;
            let end = code.as_ptr_range().end as usize;
            while address < end {
                let function = Entry::at(&module, address).map_or(address..address, |entry| entry.function());
                address = function.end.max(address + 1);
                if !function.is_empty() {
                    let prologue =
                        Prologue::plan(module.bytes_from(function.start), function.start, function.len(), &[]);
                    match prologue.and_then(|prologue| check_trampoline(&prologue, module.bias() - (1 << 30))) {
                        Ok(()) => moved += 1,
                        Err(_) => refused += 1,
                    }
                }
            }
        }
        println!("{name}: {moved} moved, {refused} refused");
        assert!(moved > 2000 && refused < moved / 20, "{name}: {moved} moved, {refused} refused");
    }
}
