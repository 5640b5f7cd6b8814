//! Decides which of a function's first instructions make way for a jump, or why none can.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic};

use super::JUMP_BYTES;
use super::assemble::{Assembler, decoder};
use crate::Refusal;

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
/// A patch ends within this many bytes of its function's start.
pub const MAX_PROLOGUE_BYTES: usize = ENDBR64.len() + JUMP_BYTES;
/// A function up to this long can be moved whole.
pub const MAX_MOVED_BYTES: usize = 256;
pub const SHORT_JUMP_REACH: usize = 128;

/// Shows `note` where each direct jump in a function is, and where it goes.
pub fn jump_targets(code: &[u8], address: usize, mut note: impl FnMut(usize, usize)) {
    let is_jump = |instruction: &Instruction| !instruction.is_call_near() && instruction.near_branch_target() != 0;
    let jumps = decoder(code, address).into_iter().filter(is_jump);
    jumps.for_each(|jump| note(jump.ip() as usize, jump.near_branch_target() as usize));
}

/// The same for everything that looks like a 32-bit jump in `code`. It is a superset of the real ones,
/// and needs no function boundaries.
pub fn far_jump_targets(code: &[u8], address: usize, mut note: impl FnMut(usize, usize)) {
    let mut look_at = |at: usize| {
        let end = match code[at..] {
            [0xe9, _, _, _, _, ..] => at + 5,
            [0x0f, 0x80..=0x8f, _, _, _, _, ..] => at + 6,
            _ => return,
        };
        let distance = i32::from_le_bytes([code[end - 4], code[end - 3], code[end - 2], code[end - 1]]);
        note(address + at, (address + end).wrapping_add_signed(distance as isize));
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

/// A bit for each of 64 bytes at which such a jump may begin. There is one in every few dozen, too many for `memchr`.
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

fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::*;
    !matches!(instruction.flow_control(), Return | UnconditionalBranch | IndirectBranch | Exception)
}

/// Whether a function leaves only by returning, so that it does the same wherever it lies.
fn is_closed(code: &[u8], address: usize) -> bool {
    decoder(code, address).into_iter().all(|instruction| match instruction.flow_control() {
        FlowControl::Next | FlowControl::Return => true,
        FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
            (address..address + code.len()).contains(&(instruction.near_branch_target() as usize))
        }
        _ => false,
    })
}

/// The instructions that a patch replaces.
#[derive(Debug, PartialEq)]
pub struct Prologue {
    address: usize,
    code: Vec<u8>,
    count: usize,
    /// Whether the function jumps to its own start, which then looks like a new call.
    pub reenters: bool,
}

impl Prologue {
    /// Plans for the function of `size` bytes at `address`. `code` starts there and may go on past its
    /// end; `landings` are addresses that other functions jump to. A small one that loops into its first
    /// bytes is moved whole.
    pub fn plan(code: &[u8], address: usize, size: usize, landings: &[usize]) -> Result<Self, Refusal> {
        // An indirect call must still land on the `endbr64`.
        let kept = if code.starts_with(&ENDBR64) { ENDBR64.len() } else { 0 };
        let mut instructions = decoder(&code[kept..], address + kept);
        let (mut moved_bytes, mut count, mut ended) = (0, 0, false);
        while instructions.position() < JUMP_BYTES {
            let instruction = instructions.decode();
            if ended {
                // Only padding may follow the last instruction, and a function may start at the next boundary.
                let padding = instruction.mnemonic() == Mnemonic::Nop || instruction.code() == Code::Int3;
                if !padding || instruction.ip().is_multiple_of(16) {
                    return Err(Refusal::TooShort);
                }
            } else if instruction.is_invalid() {
                return Err(Refusal::Unmovable);
            } else if kept + instructions.position() > size {
                return Err(Refusal::TooShort);
            } else {
                (moved_bytes, count, ended) = (instructions.position(), count + 1, !falls_through(&instruction));
            }
        }
        // From elsewhere, a jump to the very start is a new call. One to just after the `endbr64` is not.
        let (replaced, whole) = (address + 1..address + kept + JUMP_BYTES, &code[..size.min(code.len())]);
        let (mut loops, mut reenters) = (false, false);
        jump_targets(whole, address, |_, target| {
            (loops, reenters) = (loops | replaced.contains(&target), reenters | (target == address));
        });
        let is_entered = |bytes: usize| landings.iter().any(|landing| (address + 1..address + bytes).contains(landing));
        let can_move = || size <= MAX_MOVED_BYTES && !is_entered(size) && is_closed(&whole[kept..], address + kept);
        if (loops || reenters) && can_move() {
            (moved_bytes, count, loops, reenters) = (whole.len() - kept, usize::MAX, false, false);
        }
        if loops || is_entered(kept + JUMP_BYTES) {
            return Err(Refusal::JumpedInto);
        }
        Ok(Self { address: address + kept, code: code[kept..kept + moved_bytes].to_vec(), count, reenters })
    }

    /// Where the jump goes in.
    pub fn address(&self) -> usize {
        self.address
    }

    pub fn is_one_instruction(&self) -> bool {
        self.count == 1
    }

    /// Code that undoes what stays before the patch. An `endbr64` does nothing.
    pub fn preamble(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Code for `address` that does what the unpatched function does.
    pub fn trampoline(&self, address: usize) -> Result<Vec<u8>, Refusal> {
        let mut out = Assembler::new(address);
        out.moved(&self.code, self.address)?;
        out.jump(self.address + self.code.len())?;
        Ok(out.code)
    }
}

#[cfg(test)]
mod tests;
