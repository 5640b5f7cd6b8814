//! Decides which of a function's first instructions makes way for a jump, or why none can.

use super::assemble::{Assembler, emit};
use super::instruction::{INSTRUCTION_BYTES, Kind, PACIASP, PACIBSP, decode};
use crate::code::PatchPoint;
use crate::jumps::Jump;
use crate::{Move, Refusal};

/// A patch starts within this many bytes of its function's start.
pub const MAX_PATCH_OFFSET: usize = INSTRUCTION_BYTES;
/// A function up to this long can be moved whole.
pub const MAX_MOVED_BYTES: usize = 256;
/// No jump is so short that it could be mistaken for other bytes.
pub const SHORT_JUMP_REACH: usize = 0;

/// Calls `visit` for each direct jump in `code`, which is at `address`.
pub fn each_jump(code: &[u8], address: usize, mut visit: impl FnMut(Jump)) {
    // A quick first test: all branches and system instructions have these bits.
    for instruction in decode(code, address).filter(|instruction| instruction.word & 0x1c00_0000 == 0x1400_0000) {
        if let Some(target) = instruction.jump_target() {
            visit(Jump { source: instruction.address, target });
        }
    }
}

/// Where a function goes, if all that it does is a direct jump.
pub fn only_jump(code: &[u8], address: usize) -> Option<usize> {
    let first = decode(code, address).find(|instruction| !instruction.is_landing_pad())?;
    if let Kind::Jump(target) = first.kind() { Some(target) } else { None }
}

/// Whether a function leaves only by returning, so that it does the same wherever it lies.
fn is_self_contained(code: &[u8], address: usize) -> bool {
    decode(code, address).all(|instruction| match instruction.kind() {
        Kind::Jump(target) | Kind::Branch { target, .. } => (address..address + code.len()).contains(&target),
        Kind::Call(_) | Kind::CallRegister | Kind::Indirect => false,
        _ => true,
    })
}

/// The instructions up to the one that a patch replaces.
#[derive(Debug, PartialEq)]
pub struct Prologue {
    start: usize,
    /// The length of what stays before the patch.
    kept: usize,
    code: Vec<u8>,
    /// Whether the function jumps to its own start, which then looks like a new call.
    pub reenters: bool,
}

impl Prologue {
    /// Plans for the function of `size` bytes at `address`. `code` starts there and may go on past its end.
    /// `outside_targets` are addresses that other functions jump to.
    ///
    /// A small function that loops back to the patch is moved whole.
    pub fn plan(code: &[u8], address: usize, size: usize, outside_targets: &[usize]) -> Result<Self, Refusal> {
        let is_aligned = address.is_multiple_of(INSTRUCTION_BYTES);
        let first = decode(code, address).next().filter(|_| is_aligned).ok_or(Refusal::Unmovable)?;
        // An indirect call must still land on a `bti`, or on the signing that serves as one.
        let must_stay = first.is_landing_pad() || matches!(first.word, PACIASP | PACIBSP);
        let kept = if must_stay { INSTRUCTION_BYTES } else { 0 };
        let patch_end = kept + INSTRUCTION_BYTES;
        let whole = code.get(..size).filter(|whole| whole.len() >= patch_end).ok_or(Refusal::TooShort)?;
        let mut loops = false;
        let mut reenters = false;
        each_jump(whole, address, |jump| {
            loops |= must_stay && jump.target == address + kept;
            reenters |= jump.target == address;
        });
        let is_entered =
            |end: usize| outside_targets.iter().any(|target| (address + 1..address + end).contains(target));
        if (loops || reenters) && size <= MAX_MOVED_BYTES && !is_entered(size) && is_self_contained(whole, address) {
            return Ok(Self { start: address, kept, code: whole.into(), reenters: false });
        }
        if loops || is_entered(patch_end) {
            return Err(Refusal::JumpedInto);
        }
        Ok(Self { start: address, kept, code: whole[..patch_end].into(), reenters })
    }

    pub fn point(&self) -> PatchPoint {
        PatchPoint::at(self.start + self.kept)
    }

    /// False for a function that is moved whole: a thread that is already in its loop would run into the patch.
    pub fn is_one_instruction(&self) -> bool {
        self.code.len() == self.kept + INSTRUCTION_BYTES
    }

    /// Position-independent code that undoes the instruction before the patch: a listener needs the unsigned return address.
    pub fn preamble(&self) -> Result<Vec<u8>, Refusal> {
        let mut out = Assembler::new(0);
        match decode(&self.code, self.start).next().map(|first| first.word) {
            Some(PACIASP) => emit!(out; autiasp),
            Some(PACIBSP) => emit!(out; autibsp),
            _ => {}
        }
        out.finish()
    }

    /// Where the instructions after the patch's start are in a [trampoline](Self::trampoline) at `address`.
    pub fn moves(&self, address: usize) -> Result<Vec<Move>, Refusal> {
        let mut moves = Assembler::new(address).moves(&self.code, self.start, self.is_one_instruction())?;
        moves.retain(|each| each.old > self.point().address);
        Ok(moves)
    }

    /// Code for `address` that does what the unpatched function does.
    pub fn trampoline(&self, address: usize) -> Result<Vec<u8>, Refusal> {
        let mut out = Assembler::new(address);
        out.relocate(&self.code, self.start, self.is_one_instruction())?;
        out.jump(self.start + self.code.len())?;
        out.finish()
    }
}
