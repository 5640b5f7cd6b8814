//! Makes the few instructions that relays consist of, and moves existing ones to another address.

use super::instruction::{Instruction, Kind, NOP, decode};
use super::{JUMP_BYTES, JUMP_REACH, entry};
use crate::{Listener, Preserve, Refusal};

const BR_X17: u32 = 0xd61f_0220;

/// `ldr` of a register from so many bytes on.
pub fn load_literal(register: u32, distance: usize) -> u32 {
    0x5800_0000 | (distance as u32 / 4) << 5 | register
}

/// A jump from one address to another.
pub fn jump(from: usize, to: usize) -> Result<[u8; JUMP_BYTES], Refusal> {
    let distance = Some(to.wrapping_sub(from) as isize)
        .filter(|distance| distance.unsigned_abs() < JUMP_REACH)
        .ok_or(Refusal::OutOfReach)?;
    Ok((0x1400_0000 | (distance >> 2) as u32 & 0x03ff_ffff).to_le_bytes())
}

/// Code, at any address, that enters `listener`'s handler.
pub fn listener_relay(listener: &'static Listener, preserve: Preserve) -> Vec<u8> {
    let mut out = Assembler::new(0);
    out.instructions(&[load_literal(16, 16), load_literal(17, 20), BR_X17, NOP]);
    out.word(std::ptr::from_ref(listener) as usize);
    out.word(entry::entry_for(preserve));
    out.code
}

/// Code, at any address, that goes on to `target`, after instructions that do nothing, and that a patcher without a decoder
/// can move.
pub fn pad(target: usize) -> Vec<u8> {
    let mut out = Assembler::new(0);
    out.instructions(&[0xd100_03ff; 8]); // sub sp, sp, 0
    out.instructions(&[load_literal(17, 8), BR_X17]);
    out.word(target);
    out.code
}

/// Code in the making, for a known address.
pub struct Assembler {
    start: usize,
    pub code: Vec<u8>,
}

impl Assembler {
    pub fn new(start: usize) -> Self {
        Self { start, code: Vec::new() }
    }

    pub fn instructions(&mut self, words: &[u32]) {
        self.code.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    }

    pub fn word(&mut self, word: usize) {
        self.code.extend(word.to_le_bytes());
    }

    pub fn jump(&mut self, target: usize) -> Result<(), Refusal> {
        jump(self.start + self.code.len(), target).map(|bytes| self.code.extend(bytes))
    }

    /// A conditional jump, of those that reach 1 MiB.
    pub fn branch(&mut self, opcode: u32, target: usize) {
        let words = target.wrapping_sub(self.start + self.code.len()) as isize / 4;
        self.instructions(&[opcode | (words as u32 & 0x7_ffff) << 5]);
    }

    /// Puts an address into a register, without touching a flag.
    pub fn constant(&mut self, register: u32, value: usize) {
        let part =
            |opcode: u32, index: u32| opcode | index << 21 | u32::from((value >> (16 * index)) as u16) << 5 | register;
        self.instructions(&[part(0xd280_0000, 0), part(0xf280_0000, 1), part(0xf280_0000, 2), part(0xf280_0000, 3)]); // movz, movk
    }

    /// Adds instructions that do here what `code` does at `address`. `x16` and `x17` may be lost if that is `at_entry`.
    ///
    /// A call must come last. It gets its old return address, so that the callee returns to code that has unwind
    /// tables. A jump within the code goes to the moved instruction.
    pub fn moved(&mut self, code: &[u8], address: usize, at_entry: bool) -> Result<(), Refusal> {
        // No length depends on a target, so a first pass finds where each instruction goes.
        let (mut trial, mut places) = (Self::new(self.start + self.code.len()), Vec::new());
        for instruction in decode(code, address) {
            places.push(trial.start + trial.code.len());
            trial.move_one(instruction, at_entry, |target| target)?;
        }
        let inner = |target: usize| places.get(target.wrapping_sub(address) / 4).copied().unwrap_or(target);
        decode(code, address).try_for_each(|instruction| self.move_one(instruction, at_entry, inner))
    }

    fn move_one(
        &mut self,
        instruction: Instruction,
        at_entry: bool,
        inner: impl Fn(usize) -> usize,
    ) -> Result<(), Refusal> {
        let (word, register) = (instruction.word, instruction.destination());
        match instruction.kind() {
            Kind::Address(value) => self.constant(register, value),
            Kind::Literal(address) => {
                // By their size and whether they are for a vector: the same loads, through a register.
                let load = [0xb940_0000, 0xf940_0000, 0xb980_0000, 0xf980_0000, 0xbd40_0000, 0xfd40_0000, 0x3dc0_0000]
                    .get((word >> 30 | word >> 24 & 4) as usize);
                let is_own_base = word >> 26 & 1 == 0 && word >> 30 != 3 && register != 31;
                let base = if is_own_base { register } else { at_entry.then_some(17).ok_or(Refusal::Unmovable)? };
                self.constant(base, address);
                self.instructions(&[load.ok_or(Refusal::Unmovable)? | base << 5 | register]);
            }
            Kind::Jump(target) => self.jump(inner(target))?,
            Kind::Branch(target, mask) => {
                self.instructions(&[word & !mask | 2 << 5, 0x1400_0002]); // taken, it skips the jump that skips the next
                self.jump(inner(target))?;
            }
            Kind::Call(target) if at_entry => {
                self.constant(30, instruction.address + 4);
                self.jump(target)?;
            }
            Kind::CallRegister if at_entry => {
                self.instructions(&[0xaa00_03f1 | instruction.base() << 16]); // mov x17
                self.constant(30, instruction.address + 4);
                self.instructions(&[BR_X17]);
            }
            // The other calls authenticate their target.
            Kind::Call(_) | Kind::CallRegister => return Err(Refusal::Unmovable),
            Kind::Away if word & 0xfee0_0000 == 0xd620_0000 => return Err(Refusal::Unmovable),
            Kind::Plain | Kind::Return | Kind::Away => self.instructions(&[word]),
        }
        Ok(())
    }
}
