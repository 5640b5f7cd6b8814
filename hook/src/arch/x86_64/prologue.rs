//! Decides which of a function's first instructions make way for a jump, or why none can.

use iced_x86::{Code, FlowControl, Instruction};

use super::JUMP_BYTES;
use super::assemble::{Assembler, decoder, emit};
use super::padding::is_padding;
use crate::code::PatchPoint;
use crate::jumps::Jump;
use crate::{Move, Refusal};

const ENDBR64_BYTES: usize = 4;
/// The usual patch ends within this many bytes of its function's start.
pub const MAX_PROLOGUE_BYTES: usize = ENDBR64_BYTES + JUMP_BYTES;
/// Any patch starts within this many bytes of its function's start.
pub const MAX_PATCH_OFFSET: usize = 32;
/// A function up to this long can be moved whole.
pub const MAX_MOVED_BYTES: usize = 256;
pub const SHORT_JUMP_REACH: usize = 128;

/// Calls `visit` for each direct jump in the function at `address`.
pub fn each_jump(code: &[u8], address: usize, mut visit: impl FnMut(Jump)) {
    let is_jump = |instruction: &Instruction| !instruction.is_call_near() && instruction.near_branch_target() != 0;
    for jump in decoder(code, address).into_iter().filter(is_jump) {
        visit(Jump { source: jump.ip() as usize, target: jump.near_branch_target() as usize });
    }
}

/// Calls `visit` for all bytes in `code` that look like a 32-bit jump. That finds every real one among some false ones,
/// without knowing where instructions start.
pub fn each_far_jump(code: &[u8], address: usize, mut visit: impl FnMut(Jump)) {
    let mut look_at = |at: usize| {
        let end = match code[at..] {
            [0xe9, _, _, _, _, ..] => at + 5,
            [0x0f, 0x80..=0x8f, _, _, _, _, ..] => at + 6,
            _ => return,
        };
        let distance = i32::from_le_bytes([code[end - 4], code[end - 3], code[end - 2], code[end - 1]]);
        visit(Jump { source: address + at, target: (address + end).wrapping_add_signed(distance as isize) });
    };
    let mut start = 0;
    while let Some(bytes) = code[start..].first_chunk() {
        let mut opcodes = jump_opcodes(bytes);
        while opcodes != 0 {
            look_at(start + opcodes.trailing_zeros() as usize);
            opcodes &= opcodes - 1;
        }
        start += 64;
    }
    (start..code.len()).for_each(look_at);
}

/// A bit for each of 64 bytes that could start a 32-bit jump. One in every few dozen does, too many for `memchr`.
#[inline(always)]
fn jump_opcodes(bytes: &[u8; 65]) -> u64 {
    use std::arch::x86_64::*;
    // SAFETY: every x86-64 has these instructions, and each load is within the array.
    let sixteen = |at: usize| unsafe {
        let [first, second] = [at, at + 1].map(|at| _mm_loadu_si128(bytes[at..at + 16].as_ptr().cast()));
        let is = |bytes: __m128i, value: u8| _mm_cmpeq_epi8(bytes, _mm_set1_epi8(value as i8));
        let is_conditional = _mm_and_si128(is(first, 0x0f), is(_mm_and_si128(second, _mm_set1_epi8(-16)), 0x80));
        (_mm_movemask_epi8(_mm_or_si128(is(first, 0xe9), is_conditional)) as u64) << at
    };
    sixteen(0) | sixteen(16) | sixteen(32) | sixteen(48)
}

/// Where a function goes, if all that it does is a direct jump.
pub fn only_jump(code: &[u8], address: usize) -> Option<usize> {
    let first = decoder(code, address).into_iter().find(|instruction| instruction.code() != Code::Endbr64)?;
    first.is_jmp_short_or_near().then(|| first.near_branch_target() as usize)
}

/// The length of the `endbr64` that a function starts with, or 0. It must stay, since indirect calls have to land on it.
pub fn endbr_bytes(code: &[u8]) -> usize {
    if decoder(code, 0).decode().code() == Code::Endbr64 { ENDBR64_BYTES } else { 0 }
}

/// Whether the next instruction can run after this one.
pub fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::*;
    !matches!(instruction.flow_control(), Return | UnconditionalBranch | IndirectBranch | Exception)
}

/// Whether a function leaves only by returning, so that it does the same wherever it lies.
fn is_self_contained(code: &[u8], address: usize) -> bool {
    decoder(code, address).into_iter().all(|instruction| match instruction.flow_control() {
        FlowControl::Next | FlowControl::Return => true,
        FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
            (address..address + code.len()).contains(&(instruction.near_branch_target() as usize))
        }
        _ => false,
    })
}

/// The plan for a function's patch.
#[derive(Debug, PartialEq)]
pub struct Prologue {
    /// Where `code` is.
    start: usize,
    /// The instructions that the trampoline runs in place of the function.
    code: Vec<u8>,
    point: PatchPoint,
    /// Code that undoes the instructions between `start` and `point`.
    preamble: Vec<u8>,
    is_one_instruction: bool,
    /// Whether the function jumps to its own start, which then looks like a new call.
    pub reenters: bool,
}

/// The instructions that a jump at the start of `code` overlaps. Only `size` bytes of `code` belong to the function.
fn overlapped(code: &[u8], address: usize, size: usize) -> Result<Vec<Instruction>, Refusal> {
    let mut decoder = decoder(code, address);
    let mut instructions = Vec::new();
    while decoder.position() < JUMP_BYTES {
        let instruction = decoder.decode();
        if instructions.last().is_some_and(|last| !falls_through(last)) {
            // Only padding may follow the last instruction, and another function may start at the next boundary.
            if !is_padding(&instruction) || instruction.ip().is_multiple_of(16) {
                return Err(Refusal::TooShort);
            }
        } else if instruction.is_invalid() {
            return Err(Refusal::Unmovable);
        } else if decoder.position() > size {
            return Err(Refusal::TooShort);
        } else {
            instructions.push(instruction);
        }
    }
    Ok(instructions)
}

impl Prologue {
    /// Plans for the function of `size` bytes at `address`. `code` starts there and may go on past its end.
    /// `outside_targets` are addresses that other functions jump to.
    ///
    /// A small function that loops back into its first bytes is moved whole.
    pub fn plan(code: &[u8], address: usize, size: usize, outside_targets: &[usize]) -> Result<Self, Refusal> {
        let kept = endbr_bytes(code);
        let start = address + kept;
        let replaced = overlapped(&code[kept..], start, size.saturating_sub(kept))?;
        let whole = &code[..size.min(code.len())];
        // From elsewhere, a jump to the very start is a new call. One to just after the `endbr64` is not.
        let is_entered = |end: usize| outside_targets.iter().any(|target| (address + 1..end).contains(target));
        let mut loops = false;
        let mut reenters = false;
        each_jump(whole, address, |jump| {
            loops |= (address + 1..start + JUMP_BYTES).contains(&jump.target);
            reenters |= jump.target == address;
        });
        let moves_whole = (loops || reenters)
            && size <= MAX_MOVED_BYTES
            && !is_entered(address + size)
            && is_self_contained(&whole[kept..], start);
        if loops && !moves_whole || is_entered(start + JUMP_BYTES) {
            return Err(Refusal::JumpedInto);
        }
        let moved_bytes = if moves_whole { whole.len() - kept } else { replaced.iter().map(Instruction::len).sum() };
        Ok(Self {
            is_one_instruction: !moves_whole && replaced.len() == 1,
            reenters: reenters && !moves_whole,
            ..Self::for_one_instruction(start, code[kept..][..moved_bytes].to_vec(), PatchPoint::at(start), Vec::new())
        })
    }

    /// A plan that replaces only the last instruction of `code`, which is at `point`.
    pub(super) fn for_one_instruction(start: usize, code: Vec<u8>, point: PatchPoint, preamble: Vec<u8>) -> Self {
        Self { start, code, point, preamble, is_one_instruction: true, reenters: false }
    }

    pub fn point(&self) -> PatchPoint {
        self.point
    }

    pub fn is_one_instruction(&self) -> bool {
        self.is_one_instruction
    }

    /// Position-independent code that undoes the instructions before the patch.
    pub fn preamble(&self) -> Result<Vec<u8>, Refusal> {
        Ok(self.preamble.clone())
    }

    /// Where the instructions after the patch's start are in a [trampoline](Self::trampoline) at `address`.
    pub fn moves(&self, address: usize) -> Result<Vec<Move>, Refusal> {
        let mut moves = Assembler::new(address).moves(&self.code, self.start)?;
        moves.retain(|each| each.old > self.point().address);
        Ok(moves)
    }

    /// Code for `address` that does what the unpatched function does.
    pub fn trampoline(&self, address: usize) -> Result<Vec<u8>, Refusal> {
        let mut out = Assembler::new(address);
        out.relocate(&self.code, self.start)?;
        emit!(out; jmp extern self.start + self.code.len());
        out.finish()
    }
}

#[cfg(test)]
mod tests;
