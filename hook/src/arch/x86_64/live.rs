//! Patches code that other threads may be running.
//!
//! A thread can be stopped between any two instructions, so only one instruction may be replaced. If a function's first
//! is shorter than a jump, there are two ways out, which can be combined:
//!
//! - A two-byte jump replaces it, and leads to a five-byte jump in the padding between two functions nearby.
//! - A later instruction is replaced. The stub first undoes those before it, so that the listener finds the registers
//!   and the stack as the caller left them, and the trampoline runs them again.

use std::arch::asm;
use std::cell::LazyCell;

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::JUMP_BYTES;
use super::assemble::{Assembler, decoder, emit, short_jump};
use super::padding::unused_padding;
use super::prologue::{MAX_PATCH_OFFSET, Prologue, each_jump, endbr_bytes};
use crate::code::PatchPoint;
use crate::symbols::Function;
use crate::{Module, Refusal};

const SHORT_JUMP_BYTES: usize = 2;

/// Whether other cores see a store to the two bytes at `address` whole. They fetch aligned blocks of 16 bytes.
pub fn can_write_live(address: usize) -> bool {
    address % 16 != 15
}

/// How to replace `instruction` and no other, if that can be done. `padding` gives the unused padding nearby.
pub fn patch_point<'a>(instruction: &Instruction, padding: impl FnOnce() -> &'a [usize]) -> Option<PatchPoint> {
    let address = instruction.ip() as usize;
    match instruction.len() {
        _ if !can_write_live(address) || instruction.code() == Code::Endbr64 => None,
        JUMP_BYTES.. => Some(PatchPoint::at(address)),
        SHORT_JUMP_BYTES.. => {
            let in_reach = padding().iter().find(|&&start| short_jump(address, start).is_ok())?;
            Some(PatchPoint { address, padding: Some(*in_reach) })
        }
        _ => None,
    }
}

/// Plans a patch that replaces a single instruction. `outside_targets` are the addresses near the function's start that
/// other functions jump to.
pub fn plan_live(module: &Module, function: Function, outside_targets: &[usize]) -> Result<Prologue, Refusal> {
    let Function { address, size } = function;
    let code = module.bytes(&(address..address + size));
    // From elsewhere, a jump to the very start is a new call. From within, it is a loop.
    let mut targets = Vec::from_iter(outside_targets.iter().copied().filter(|&target| target != address));
    each_jump(code, address, |jump| targets.push(jump.target));
    let padding = LazyCell::new(|| unused_padding(module, &(address..address + MAX_PATCH_OFFSET), outside_targets));
    let has_jump_table = LazyCell::new(|| may_use_jump_table(code, address));

    let kept = endbr_bytes(code);
    let mut earlier = Vec::new();
    for instruction in decoder(&code[kept..], address + kept) {
        let here = instruction.ip() as usize;
        let end = instruction.next_ip() as usize;
        // Whatever reaches the patch is taken for a call, so nothing else may lead there.
        let is_jumped_to = targets.iter().any(|target| (address..end).contains(target));
        if instruction.is_invalid() || here - address > MAX_PATCH_OFFSET || is_jumped_to {
            break;
        }
        if let Some(point) = patch_point(&instruction, || &padding) {
            let moved = code[kept..end - address].to_vec();
            return Ok(Prologue::for_one_instruction(address + kept, moved, point, undo(&earlier)?));
        }
        if !can_undo(&instruction, &earlier) || *has_jump_table {
            break;
        }
        earlier.push(instruction);
    }
    Err(Refusal::Live)
}

/// Whether a function has an indirect jump that is not plainly a tail call. Such a jump could go anywhere in it.
fn may_use_jump_table(code: &[u8], address: usize) -> bool {
    let mut has_left_frame = false;
    decoder(code, address).into_iter().any(|instruction| {
        let is_tail_call = has_left_frame || instruction.is_ip_rel_memory_operand();
        has_left_frame = matches!(instruction.mnemonic(), Mnemonic::Pop | Mnemonic::Leave)
            || instruction.mnemonic() == Mnemonic::Add && instruction.op0_register() == Register::RSP;
        instruction.flow_control() == FlowControl::IndirectBranch && !is_tail_call
    })
}

fn pushed_register(instruction: &Instruction) -> Option<Register> {
    (instruction.code() == Code::Push_r64).then(|| instruction.op0_register())
}

/// The `n` of `sub rsp, n`.
fn reserved_stack_bytes(instruction: &Instruction) -> Option<i32> {
    let is_subtraction = matches!(instruction.code(), Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32);
    (is_subtraction && instruction.op0_register() == Register::RSP).then(|| instruction.immediate(1) as i32)
}

/// Whether [`undo`] brings back all that a listener or a second run of `instruction` can tell it has changed.
/// `earlier` are the instructions from the function's start up to it. No call passes anything in the flags.
fn can_undo(instruction: &Instruction, earlier: &[Instruction]) -> bool {
    let has_only_registers = instruction.op_kinds().all(|kind| kind != OpKind::Memory);
    let destination = instruction.op0_register();
    let can_overwrite = |sources: &[Register]| {
        let register = destination.full_register();
        let is_saved = earlier.iter().any(|each| pushed_register(each) == Some(register));
        let is_in = |registers: &[Register]| registers.iter().any(|each| each.full_register() == register);
        // These two hold no argument, and the function has no use for a value that it overwrites unread.
        let is_dead = matches!(register, Register::RAX | Register::R11)
            && !is_in(sources)
            && !earlier.iter().any(|each| is_in(&registers_named(each)));
        (destination.is_gpr64() || destination.is_gpr32()) && register != Register::RSP && (is_saved || is_dead)
    };
    match instruction.mnemonic() {
        Mnemonic::Nop => true,
        Mnemonic::Push => pushed_register(instruction).is_some_and(|register| register != Register::RSP),
        Mnemonic::Sub => reserved_stack_bytes(instruction).is_some_and(|bytes| bytes > 0),
        Mnemonic::Test | Mnemonic::Cmp => has_only_registers,
        Mnemonic::Mov => has_only_registers && can_overwrite(&[instruction.op1_register()]),
        Mnemonic::Lea => can_overwrite(&[instruction.memory_base(), instruction.memory_index()]),
        Mnemonic::Xor => destination == instruction.op1_register() && can_overwrite(&[]),
        _ => false,
    }
}

fn registers_named(instruction: &Instruction) -> [Register; 4] {
    [instruction.op0_register(), instruction.op1_register(), instruction.memory_base(), instruction.memory_index()]
}

/// Position-independent code that takes back what `instructions` have put on the stack, and restores what they have saved.
fn undo(instructions: &[Instruction]) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(0);
    for instruction in instructions.iter().rev() {
        if let Some(register) = pushed_register(instruction) {
            let number = register.number() as u8;
            emit!(out; pop Rq(number));
        } else if let Some(bytes) = reserved_stack_bytes(instruction) {
            emit!(out; add rsp, bytes);
        }
    }
    out.finish()
}

/// Writes `jump` over the start of an instruction that other threads may be running. `refetch` must make every core
/// discard the instructions that it has already fetched.
///
/// # Safety
///
/// The bytes must be writable and lie within one instruction.
pub unsafe fn write_live(address: usize, jump: &[u8], refetch: impl Fn()) -> Result<(), Refusal> {
    if !can_write_live(address) {
        return Err(Refusal::Live);
    }
    // This is made and dropped outside the writes, since the function that is being patched may be `malloc` or `free`.
    let spin = short_jump(address, address)?;
    let store_first_two = |bytes: &[u8]| {
        let bytes = u16::from_le_bytes([bytes[0], bytes[1]]);
        // SAFETY: one store to two writable bytes, which other cores see whole.
        unsafe { asm!("mov word ptr [{}], {:x}", in(reg) address, in(reg) bytes, options(nostack)) };
        refetch();
    };
    if jump.len() == SHORT_JUMP_BYTES {
        // The padding that a short jump leads to has only just been written.
        refetch();
    } else {
        // Threads that arrive now spin in a jump to itself until the rest is written.
        store_first_two(&spin);
        for (offset, &byte) in jump.iter().enumerate().skip(SHORT_JUMP_BYTES) {
            // SAFETY: the byte is writable, and the spinning jump keeps every thread from it.
            unsafe { ((address + offset) as *mut u8).write_volatile(byte) };
        }
        refetch();
    }
    store_first_two(jump);
    Ok(())
}
