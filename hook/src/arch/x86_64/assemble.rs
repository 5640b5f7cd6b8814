//! Assembles the small pieces of code that patches lead to, and moves existing instructions to another address.

use dynasmrt::x64::X64Relocation;
use dynasmrt::{DynasmApi, VecAssembler};
use iced_x86::{Code, ConditionCode, Decoder, DecoderOptions, FlowControl, Instruction, Register};

use super::entry;
use crate::{Listener, Move, Preserve, Refusal};

/// Appends assembly to an [`Assembler`]. `extern ADDRESS` names an absolute address, to be reached by a relative operand.
macro_rules! emit {
    ($out:ident $($assembly:tt)*) => {{
        #[allow(unused_imports)]
        use dynasmrt::{DynasmApi, DynasmLabelApi};
        // `dynasm` converts every register number, even one that has the right type.
        #[allow(clippy::useless_conversion)]
        let () = dynasmrt::dynasm!($out.code ; .arch x64 $($assembly)*);
    }};
}
pub(super) use emit;

pub fn decoder(code: &[u8], address: usize) -> Decoder<'_> {
    Decoder::with_ip(64, code, address as u64, DecoderOptions::NONE)
}

/// A five-byte jump from one address to another.
pub fn jump(from: usize, to: usize) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(from);
    emit!(out; jmp extern to);
    out.finish()
}

/// A two-byte jump from one address to another.
pub fn short_jump(from: usize, to: usize) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(from);
    emit!(out; jmp BYTE extern to);
    out.finish()
}

/// Position-independent code that enters `listener`'s handler and changes no register on the way.
pub fn listener_stub(listener: &'static Listener, preserve: Preserve) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(0);
    emit!(out
        ; push QWORD [>listener]
        ; jmp QWORD [>entry]
        ; .align 8, 0xcc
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
    emit!(out
        ; sub rsp, DWORD 0
        ; sub rsp, DWORD 0
        ; sub rsp, DWORD 0
        ; jmp QWORD [>target]
        ; .align 8, 0xcc
        ; target:
        ; .u64 target as u64
    );
    out.finish()
}

/// Code that is being assembled for a known address.
pub struct Assembler {
    start: usize,
    pub code: VecAssembler<X64Relocation>,
}

impl Assembler {
    pub fn new(start: usize) -> Self {
        Self { start, code: VecAssembler::new(start) }
    }

    /// The address of the next instruction.
    fn here(&self) -> usize {
        self.start + self.code.offset().0
    }

    /// The code, unless an operand is too far from what it names.
    pub fn finish(self) -> Result<Vec<u8>, Refusal> {
        self.code.finalize().map_err(|_| Refusal::OutOfReach)
    }

    /// Pushes a constant without changing a register or a flag.
    pub fn push_constant(&mut self, value: usize) {
        emit!(self
            ; push DWORD value as i32
            ; mov DWORD [rsp + 4], (value >> 32) as i32
        );
    }

    fn jump_if(&mut self, condition: ConditionCode, target: usize) {
        match condition {
            ConditionCode::None => emit!(self; jmp extern target),
            ConditionCode::o => emit!(self; jo extern target),
            ConditionCode::no => emit!(self; jno extern target),
            ConditionCode::b => emit!(self; jb extern target),
            ConditionCode::ae => emit!(self; jae extern target),
            ConditionCode::e => emit!(self; je extern target),
            ConditionCode::ne => emit!(self; jne extern target),
            ConditionCode::be => emit!(self; jbe extern target),
            ConditionCode::a => emit!(self; ja extern target),
            ConditionCode::s => emit!(self; js extern target),
            ConditionCode::ns => emit!(self; jns extern target),
            ConditionCode::p => emit!(self; jp extern target),
            ConditionCode::np => emit!(self; jnp extern target),
            ConditionCode::l => emit!(self; jl extern target),
            ConditionCode::ge => emit!(self; jge extern target),
            ConditionCode::le => emit!(self; jle extern target),
            ConditionCode::g => emit!(self; jg extern target),
        }
    }

    /// Appends instructions that do here what `code` does at `address`.
    ///
    /// A call must come last. It becomes a push of its old return address and a jump, so that the
    /// callee returns to code that has unwind tables. A jump within the code goes to the moved instruction.
    pub fn relocate(&mut self, code: &[u8], address: usize) -> Result<(), Refusal> {
        // No instruction's length depends on its target, so a trial run finds where each one goes.
        let moves = self.moves(code, address)?;
        let new_address = |target: usize| moves.iter().find(|each| each.old == target).map(|each| each.new);
        self.relocate_with(code, address, new_address).map(drop)
    }

    /// Where [`Self::relocate`] would put each instruction.
    pub fn moves(&self, code: &[u8], address: usize) -> Result<Vec<Move>, Refusal> {
        Self::new(self.here()).relocate_with(code, address, Some)
    }

    /// `new_address` translates the target of a jump within `code`.
    fn relocate_with(
        &mut self,
        code: &[u8],
        address: usize,
        new_address: impl Fn(usize) -> Option<usize>,
    ) -> Result<Vec<Move>, Refusal> {
        let mut decoder = decoder(code, address);
        let mut moves = Vec::new();
        while decoder.can_decode() {
            let offset = decoder.position();
            moves.push(Move { old: address + offset, new: self.here() });
            let instruction = decoder.decode();
            let is_last = !decoder.can_decode();
            let mut target = instruction.near_branch_target() as usize;
            if !instruction.is_call_near() && (address..address + code.len()).contains(&target) {
                target = new_address(target).ok_or(Refusal::Unmovable)?;
            }
            match instruction.flow_control() {
                _ if instruction.is_invalid() || instruction.memory_base() == Register::EIP => {
                    return Err(Refusal::Unmovable);
                }
                _ if instruction.is_jmp_short_or_near() || instruction.is_jcc_short_or_near() => {
                    self.jump_if(instruction.condition_code(), target);
                }
                _ if instruction.is_call_near() && is_last => {
                    self.push_constant(instruction.next_ip() as usize);
                    emit!(self; jmp extern target);
                }
                _ if is_call_through_slot(&instruction) && is_last => {
                    self.push_constant(instruction.next_ip() as usize);
                    emit!(self; jmp QWORD [extern instruction.ip_rel_memory_address() as usize]);
                }
                FlowControl::Next | FlowControl::Return | FlowControl::IndirectBranch | FlowControl::Exception => {
                    let displacement_offset = decoder.get_constant_offsets(&instruction).displacement_offset();
                    self.copy(&instruction, &code[offset..decoder.position()], displacement_offset)?;
                }
                _ => return Err(Refusal::Unmovable),
            }
        }
        Ok(moves)
    }

    /// Appends an instruction as it is, except that a `rip`-relative operand is adjusted to name the same address.
    fn copy(&mut self, instruction: &Instruction, bytes: &[u8], displacement_offset: usize) -> Result<(), Refusal> {
        if instruction.memory_base() != Register::RIP {
            self.code.extend(bytes);
            return Ok(());
        }
        let distance = (instruction.ip_rel_memory_address() as usize).wrapping_sub(self.here() + bytes.len());
        let displacement = i32::try_from(distance as isize).map_err(|_| Refusal::OutOfReach)?;
        self.code.extend(&bytes[..displacement_offset]);
        self.code.push_i32(displacement);
        self.code.extend(&bytes[displacement_offset + size_of::<i32>()..]);
        Ok(())
    }
}

/// Whether an instruction is `call [rip + ...]`.
fn is_call_through_slot(instruction: &Instruction) -> bool {
    instruction.code() == Code::Call_rm64
        && instruction.is_ip_rel_memory_operand()
        && !matches!(instruction.segment_prefix(), Register::FS | Register::GS)
}
