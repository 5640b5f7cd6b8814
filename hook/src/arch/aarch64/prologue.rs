//! Decides which of a function's first instructions makes way for a jump, or why none can.

use super::assemble::Assembler;
use super::instruction::{Kind, SIGNINGS, decode};
use crate::Refusal;

/// A patch ends within this many bytes of its function's start.
pub const MAX_PROLOGUE_BYTES: usize = 8;
/// A function up to this long can be moved whole.
pub const MAX_MOVED_BYTES: usize = 256;
/// Every jump can be told from other bytes.
pub const SHORT_JUMP_REACH: usize = 0;

/// Shows `note` where each direct jump in some code is, and where it goes.
pub fn jump_targets(code: &[u8], address: usize, mut note: impl FnMut(usize, usize)) {
    // These bits are those of all branches and system instructions.
    let branches = decode(code, address).filter(|instruction| instruction.word & 0x1c00_0000 == 0x1400_0000);
    branches.for_each(|instruction| _ = instruction.jump_target().map(|target| note(instruction.address, target)));
}

/// Where a function goes, if all that it does is a direct jump.
pub fn only_jump(code: &[u8], address: usize) -> Option<usize> {
    let first = decode(code, address).find(|instruction| !instruction.is_landing_pad())?;
    if let Kind::Jump(target) = first.kind() { Some(target) } else { None }
}

/// Whether a function leaves only by returning, so that it does the same wherever it lies.
fn is_closed(code: &[u8], address: usize) -> bool {
    decode(code, address).all(|instruction| match instruction.kind() {
        Kind::Jump(target) | Kind::Branch(target, _) => (address..address + code.len()).contains(&target),
        Kind::Call(_) | Kind::CallRegister | Kind::Away => false,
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
    /// Plans for the function of `size` bytes at `address`. `code` starts there and may go on past its
    /// end; `landings` are addresses that other functions jump to. A small one that loops into its first
    /// bytes is moved whole.
    pub fn plan(code: &[u8], address: usize, size: usize, landings: &[usize]) -> Result<Self, Refusal> {
        // An indirect call must still land on a `bti`, or on the signing that serves as one.
        let first = decode(code, address).next().filter(|_| address.is_multiple_of(4)).ok_or(Refusal::Unmovable)?;
        let kept = if first.is_landing_pad() || SIGNINGS.iter().any(|&(signs, _)| signs == first.word) { 4 } else { 0 };
        let whole = code.get(..size).filter(|whole| whole.len() >= kept + 4).ok_or(Refusal::TooShort)?;
        let (mut loops, mut reenters) = (false, false);
        jump_targets(whole, address, |_, target| {
            (loops, reenters) = (loops | (kept != 0 && target == address + kept), reenters | (target == address))
        });
        let is_entered = |bytes: usize| landings.iter().any(|landing| (address + 1..address + bytes).contains(landing));
        if (loops || reenters) && size <= MAX_MOVED_BYTES && !is_entered(size) && is_closed(whole, address) {
            return Ok(Self { start: address, kept, code: whole.into(), reenters: false });
        }
        if loops || is_entered(kept + 4) {
            return Err(Refusal::JumpedInto);
        }
        Ok(Self { start: address, kept, code: whole[..kept + 4].into(), reenters })
    }

    /// Where the jump goes in.
    pub fn address(&self) -> usize {
        self.start + self.kept
    }

    /// A thread that is in a function which is moved whole comes to the patch at its loop's next turn.
    pub fn is_one_instruction(&self) -> bool {
        self.code.len() == self.kept + 4
    }

    /// Code that undoes what stays before the patch: a listener must find the plain return address.
    pub fn preamble(&self) -> Vec<u8> {
        SIGNINGS
            .iter()
            .filter(|(signs, _)| self.code.starts_with(&signs.to_le_bytes()))
            .flat_map(|(_, undoes)| undoes.to_le_bytes())
            .collect()
    }

    /// Code for `address` that does what the unpatched function does.
    pub fn trampoline(&self, address: usize) -> Result<Vec<u8>, Refusal> {
        let mut out = Assembler::new(address);
        out.moved(&self.code, self.start, self.is_one_instruction())?;
        out.jump(self.start + self.code.len())?;
        Ok(out.code)
    }
}
