//! Assembles the small pieces of code that patches lead to, and moves existing instructions to another address.

use dynasmrt::aarch64::Aarch64Relocation;
use dynasmrt::{DynasmApi, VecAssembler};

use super::instruction::{INSTRUCTION_BYTES, Instruction, Kind, Load, ZERO_REGISTER, decode};
use super::{JUMP_REACH, entry};
use crate::{Listener, Move, Preserve, Refusal};

/// Appends assembly to an [`Assembler`]. It panics if an operand that is computed at run time does not fit its field.
macro_rules! emit {
    ($out:ident $($assembly:tt)*) => {{
        #[allow(unused_imports)]
        use dynasmrt::{DynasmApi, DynasmLabelApi};
        // `dynasm` converts every register number, even one that has the right type.
        #[allow(clippy::useless_conversion)]
        let () = dynasmrt::dynasm!($out.code ; .arch aarch64 $($assembly)*);
    }};
}
pub(super) use emit;

/// A jump from one address to another.
pub fn jump(from: usize, to: usize) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(from);
    out.jump(to)?;
    out.finish()
}

/// Position-independent code that enters `listener`'s handler.
pub fn listener_stub(listener: &'static Listener, preserve: Preserve) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(0);
    emit!(out
        ; ldr x16, >listener
        ; ldr x17, >entry
        ; br x17
        ; .align 8
        ; listener:
        ; .u64 std::ptr::from_ref(listener) as u64
        ; entry:
        ; .u64 entry::entry_for(preserve) as u64
    );
    out.finish()
}

/// Position-independent code that jumps to `target`. It starts with instructions that do nothing, and that even a
/// patcher without a full decoder knows how to move.
pub fn patchable_stub(target: usize) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(0);
    for _ in 0..8 {
        emit!(out; sub sp, sp, 0);
    }
    emit!(out
        ; ldr x17, >target
        ; br x17
        ; target:
        ; .u64 target as u64
    );
    out.finish()
}

/// Code that is being assembled for a known address.
pub struct Assembler {
    start: usize,
    pub code: VecAssembler<Aarch64Relocation>,
}

impl Assembler {
    pub fn new(start: usize) -> Self {
        Self { start, code: VecAssembler::new(start) }
    }

    /// The address of the next instruction.
    fn here(&self) -> usize {
        self.start + self.code.offset().0
    }

    /// The operand with which the next instruction would jump to `target`.
    pub fn distance_to(&self, target: usize) -> isize {
        target.wrapping_sub(self.here()) as isize
    }

    /// The code, unless an operand is too far from what it names.
    pub fn finish(self) -> Result<Vec<u8>, Refusal> {
        self.code.finalize().map_err(|_| Refusal::OutOfReach)
    }

    pub fn jump(&mut self, target: usize) -> Result<(), Refusal> {
        let distance = self.distance_to(target);
        if distance.unsigned_abs() >= JUMP_REACH || !distance.unsigned_abs().is_multiple_of(INSTRUCTION_BYTES) {
            return Err(Refusal::OutOfReach);
        }
        emit!(self; b distance as i32);
        Ok(())
    }

    /// Puts a constant into a register, without changing a flag.
    pub fn load_constant(&mut self, register: u8, value: usize) {
        let part = |shift: u32| u32::from((value >> shift) as u16);
        emit!(self; movz X(register), part(0));
        for shift in [16, 32, 48].into_iter().filter(|&shift| part(shift) != 0) {
            emit!(self; movk X(register), part(shift), lsl shift);
        }
    }

    /// Appends instructions that do here what `code` does at `address`. If `code` is `at_entry` of a function, they may
    /// overwrite `x17`.
    ///
    /// A call must come last. It gets its old return address, so that the callee returns to code that has unwind
    /// tables. A jump within the code goes to the moved instruction.
    pub fn relocate(&mut self, code: &[u8], address: usize, at_entry: bool) -> Result<(), Refusal> {
        // No instruction's length depends on its target, so a trial run finds where each one goes.
        let moves = self.moves(code, address, at_entry)?;
        let new_address =
            |target: usize| moves.get(target.wrapping_sub(address) / INSTRUCTION_BYTES).map_or(target, |each| each.new);
        decode(code, address).try_for_each(|instruction| self.relocate_one(instruction, at_entry, new_address))
    }

    /// Where [`Self::relocate`] would put each instruction.
    pub fn moves(&self, code: &[u8], address: usize, at_entry: bool) -> Result<Vec<Move>, Refusal> {
        let mut trial = Self::new(self.here());
        let mut moves = Vec::new();
        for instruction in decode(code, address) {
            moves.push(Move { old: instruction.address, new: trial.here() });
            trial.relocate_one(instruction, at_entry, |target| target)?;
        }
        Ok(moves)
    }

    fn relocate_one(
        &mut self,
        instruction: Instruction,
        at_entry: bool,
        new_address: impl Fn(usize) -> usize,
    ) -> Result<(), Refusal> {
        let return_address = instruction.address + INSTRUCTION_BYTES;
        match instruction.kind() {
            Kind::Address(value) => self.load_constant(instruction.destination(), value),
            Kind::Literal(address) => self.relocate_load(instruction, address, at_entry)?,
            Kind::Jump(target) => self.jump(new_address(target))?,
            Kind::Branch { target, distance_mask } => {
                // A conditional jump does not reach far. Taken, it now skips one instruction, to a jump that does.
                emit!(self
                    ; .u32 instruction.word & !distance_mask | 2 << distance_mask.trailing_zeros()
                    ; b 8
                );
                self.jump(new_address(target))?;
            }
            Kind::Call(target) if at_entry => {
                self.load_constant(30, return_address);
                self.jump(target)?;
            }
            Kind::CallRegister if at_entry => {
                emit!(self; mov x17, X(instruction.base()));
                self.load_constant(30, return_address);
                emit!(self; br x17);
            }
            Kind::Call(_) | Kind::CallRegister => return Err(Refusal::Unmovable),
            Kind::Indirect if instruction.is_indirect_call() => return Err(Refusal::Unmovable),
            Kind::Plain | Kind::Return | Kind::Indirect => emit!(self; .u32 instruction.word),
        }
        Ok(())
    }

    /// Turns a load from a nearby `address` into the same load through a register.
    fn relocate_load(&mut self, instruction: Instruction, address: usize, at_entry: bool) -> Result<(), Refusal> {
        let load = instruction.literal_load().ok_or(Refusal::Unmovable)?;
        let register = instruction.destination();
        let base = match load {
            // A prefetch is only a hint.
            Load::Prefetch => return Ok(()),
            Load::W | Load::X | Load::SignedW if register != ZERO_REGISTER => register,
            _ if at_entry => 17,
            _ => return Err(Refusal::Unmovable),
        };
        self.load_constant(base, address);
        match load {
            Load::W => emit!(self; ldr W(register), [XSP(base)]),
            Load::X => emit!(self; ldr X(register), [XSP(base)]),
            Load::SignedW => emit!(self; ldrsw X(register), [XSP(base)]),
            Load::S => emit!(self; ldr S(register), [XSP(base)]),
            Load::D => emit!(self; ldr D(register), [XSP(base)]),
            Load::Q => emit!(self; ldr Q(register), [XSP(base)]),
            Load::Prefetch => {}
        }
        Ok(())
    }
}
