//! Makes the few instructions that relays consist of, and moves existing ones to another address.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Register};

use super::{JUMP_BYTES, entry};
use crate::{Listener, Preserve, Refusal};

pub fn decoder(code: &[u8], address: usize) -> Decoder<'_> {
    Decoder::with_ip(64, code, address as u64, DecoderOptions::NONE)
}

fn displacement(next_instruction: usize, target: usize) -> Result<[u8; 4], Refusal> {
    i32::try_from(target.wrapping_sub(next_instruction) as isize).map(i32::to_le_bytes).map_err(|_| Refusal::OutOfReach)
}

/// A jump from one address to another.
pub fn jump(from: usize, to: usize) -> Result<[u8; JUMP_BYTES], Refusal> {
    let [a, b, c, d] = displacement(from + JUMP_BYTES, to)?;
    Ok([0xe9, a, b, c, d])
}

/// Code, at any address, that enters `listener`'s handler and disturbs no register on the way.
pub fn listener_relay(listener: &'static Listener, preserve: Preserve) -> Vec<u8> {
    let mut out = Assembler::new(0);
    out.bytes(&[0xff, 0x35, 10, 0, 0, 0]); // push [the first word]
    out.bytes(&[0xff, 0x25, 12, 0, 0, 0]); // jmp [the second]
    out.bytes(&[0xcc; 4]);
    out.word(std::ptr::from_ref(listener) as usize);
    out.word(entry::entry_for(preserve));
    out.code
}

/// Code, at any address, that goes on to `target`, after instructions that do nothing, and that a patcher without a decoder
/// can move.
pub fn pad(target: usize) -> Vec<u8> {
    let mut out = Assembler::new(0);
    out.bytes(&[0x48, 0x81, 0xec, 0, 0, 0, 0].repeat(3)); // sub rsp, 0
    out.bytes(&[0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc]); // jmp [the word]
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

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.code.extend(bytes);
    }

    pub fn word(&mut self, word: usize) {
        self.bytes(&word.to_le_bytes());
    }

    pub fn relative(&mut self, opcode: &[u8], target: usize) -> Result<(), Refusal> {
        self.bytes(opcode);
        self.bytes(&displacement(self.start + self.code.len() + 4, target)?);
        Ok(())
    }

    pub fn jump(&mut self, target: usize) -> Result<(), Refusal> {
        self.relative(&[0xe9], target)
    }

    /// Pushes a constant without touching a register or a flag.
    pub fn push(&mut self, value: usize) {
        let bytes = value.to_le_bytes();
        self.bytes(&[0x68]); // push imm32
        self.bytes(&bytes[..4]);
        self.bytes(&[0xc7, 0x44, 0x24, 4]); // mov dword [rsp+4], imm32
        self.bytes(&bytes[4..]);
    }

    /// Adds instructions that do here what `code` does at `address`.
    ///
    /// A call must come last. It becomes a push of its old return address and a jump, so that the
    /// callee returns to code that has unwind tables. A jump within the code goes to the moved instruction.
    pub fn moved(&mut self, code: &[u8], address: usize) -> Result<(), Refusal> {
        // No length depends on a target, so a first pass finds where each instruction goes.
        let places = Self::new(self.start + self.code.len()).moved_to(code, address, |_| Some(address))?;
        let inner = |target: usize| places.iter().find(|&&(old, _)| old == target).map(|&(_, new)| new);
        self.moved_to(code, address, inner).map(drop)
    }

    /// Returns each instruction's old and new address. `inner` redirects a jump within the code.
    fn moved_to(
        &mut self,
        code: &[u8],
        address: usize,
        inner: impl Fn(usize) -> Option<usize>,
    ) -> Result<Vec<(usize, usize)>, Refusal> {
        let (mut decoder, mut places) = (decoder(code, address), Vec::new());
        while decoder.can_decode() {
            let start = decoder.position();
            places.push((address + start, self.start + self.code.len()));
            let instruction = decoder.decode();
            let mut bytes = code[start..decoder.position()].to_vec();
            let offsets = decoder.get_constant_offsets(&instruction);
            let mut target = instruction.near_branch_target() as usize;
            if !instruction.is_call_near() && (address..address + code.len()).contains(&target) {
                target = inner(target).ok_or(Refusal::Unmovable)?;
            }
            match instruction.flow_control() {
                _ if instruction.is_invalid() => return Err(Refusal::Unmovable),
                _ if instruction.is_jmp_short_or_near() => self.jump(target)?,
                _ if instruction.is_jcc_short_or_near() => {
                    self.relative(&[0x0f, 0x80 | bytes[offsets.immediate_offset() - 1] & 15], target)?;
                }
                _ if instruction.is_call_near() && !decoder.can_decode() => {
                    self.push(instruction.next_ip() as usize);
                    self.jump(target)?;
                }
                _ if instruction.code() == Code::Call_rm64
                    && instruction.is_ip_rel_memory_operand()
                    && !decoder.can_decode() =>
                {
                    self.push(instruction.next_ip() as usize);
                    bytes[offsets.displacement_offset() - 1] = 0x25; // jmp [rip+...]
                    self.copied(&instruction, bytes, offsets.displacement_offset())?;
                }
                FlowControl::Next | FlowControl::Return | FlowControl::IndirectBranch | FlowControl::Exception => {
                    self.copied(&instruction, bytes, offsets.displacement_offset())?;
                }
                _ => return Err(Refusal::Unmovable),
            }
        }
        Ok(places)
    }

    fn copied(&mut self, instruction: &Instruction, mut bytes: Vec<u8>, displacement_at: usize) -> Result<(), Refusal> {
        match instruction.memory_base() {
            Register::RIP => {
                let next = self.start + self.code.len() + bytes.len();
                let moved = displacement(next, instruction.ip_rel_memory_address() as usize)?;
                bytes[displacement_at..][..4].copy_from_slice(&moved);
            }
            Register::EIP => return Err(Refusal::Unmovable),
            _ => {}
        }
        self.bytes(&bytes);
        Ok(())
    }
}
