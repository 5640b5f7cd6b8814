//! Finds out what code does with its return address and with the slots of its imports.

use gimli::{CfaRule, RegisterRule, UnwindContext, X86_64};
use iced_x86::{Mnemonic, Register};

use super::assemble::decoder;
use crate::Refusal;
use crate::frames::Entry;

/// Why the function at `address`, whose unwind entry this is, must keep its return address.
pub fn frame_obstacle(entry: &Entry<'_>, code: &[u8], address: usize) -> Option<Refusal> {
    let mut context = UnwindContext::new();
    let mut rows = entry.description.rows(&entry.section, &entry.bases, &mut context).ok()?;
    let (mut row_end, mut slot) = (0, None);
    for instruction in decoder(code, address) {
        while row_end <= instruction.ip() {
            let row = rows.next_row().ok()??;
            row_end = row.end_address();
            slot = match (row.cfa(), row.register(X86_64::RA)) {
                (&CfaRule::RegisterAndOffset { register, offset }, Some(RegisterRule::Offset(-8))) => {
                    let bases = [(X86_64::RSP, Register::RSP), (X86_64::RBP, Register::RBP)];
                    bases.into_iter().find(|&(known, _)| known == register).map(|(_, base)| (base, offset - 8))
                }
                _ => None,
            };
        }
        if instruction.ip() == address as u64 && slot != Some((Register::RSP, 0)) {
            return Some(Refusal::NotCalled);
        }
        // A fence is a locked change of nothing to the top of the stack.
        if slot == Some((instruction.memory_base(), instruction.memory_displacement64() as i64))
            && instruction.memory_index() == Register::None
            && instruction.mnemonic() != Mnemonic::Lea
            && !instruction.has_lock_prefix()
        {
            return Some(Refusal::LooksAtCaller);
        }
    }
    None
}

/// Shows `note` each address that some four bytes of `code` would name as an operand, and whether a call
/// or jump through it would be what they are part of.
pub fn addresses_loaded(code: &[u8], address: usize, mut note: impl FnMut(usize, bool)) {
    for (at, &[opcode, operands, distance @ ..]) in code.array_windows::<6>().enumerate() {
        if operands & 0xc7 == 5 {
            let slot = (address + at + 6).wrapping_add_signed(i32::from_le_bytes(distance) as isize);
            note(slot, opcode == 0xff && [0x15, 0x25].contains(&operands));
        }
    }
}

/// The stack pointer that a `longjmp` to this buffer goes on with.
///
/// # Safety
///
/// glibc's `setjmp` must have filled it.
pub unsafe fn jump_buffer_stack_pointer(buffer: usize) -> usize {
    let secret: usize;
    // SAFETY: glibc keeps the word that it hides saved pointers with in each thread's control block.
    unsafe {
        std::arch::asm!("mov {}, fs:[0x30]", out(reg) secret, options(nostack, readonly, pure));
        (*(buffer as *const usize).add(6)).rotate_right(17) ^ secret
    }
}
