//! Finds out what code does with its return address, its registers and the slots of its imports.

use std::collections::BTreeSet;

use gimli::{CfaRule, RegisterRule, UnwindContext, X86_64};
use iced_x86::{EncodingKind, FlowControl, Instruction, Mnemonic, Register};

use super::assemble::decoder;
use crate::Refusal;
use crate::frames::Entry;

/// Why the return address of the function at `address` must not be replaced. `entry` is its unwind entry.
pub fn frame_obstacle(entry: &Entry<'_>, code: &[u8], address: usize) -> Option<Refusal> {
    let mut context = UnwindContext::new();
    let mut rows = entry.description.rows(&entry.section, &entry.bases, &mut context).ok()?;
    let mut row_end = 0;
    // The base register and offset at which the return address is.
    let mut slot = None;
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
        // A locked access is only a memory fence, such as `lock or [rsp], 0`.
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

fn keeps_to_general_registers(instruction: &Instruction) -> bool {
    let is_general = |register: Register| register == Register::None || register.is_gpr();
    // Of what a compiler emits, only `vzeroupper` changes a vector register that it does not name.
    instruction.encoding() == EncodingKind::Legacy
        && (0..instruction.op_count()).all(|operand| is_general(instruction.op_register(operand)))
}

/// Whether every way through the function at `address` keeps to the general registers, and ends in a return
/// with no call on the way.
///
/// # Safety
///
/// A function must start at `address`.
pub unsafe fn can_be_fast_path(address: usize) -> bool {
    const MOST_INSTRUCTIONS: usize = 1024;
    let mut to_visit = vec![address];
    let mut seen = BTreeSet::new();
    while let Some(at) = to_visit.pop() {
        if !seen.insert(at) {
            continue;
        }
        // SAFETY: an instruction starts there, and the longest one's 15 bytes are readable.
        let bytes = crate::is_readable(at + 14).then(|| unsafe { std::slice::from_raw_parts(at as *const u8, 15) });
        let instruction = decoder(bytes.unwrap_or_default(), at).decode();
        let next = instruction.next_ip() as usize;
        let target = instruction.near_branch_target() as usize;
        match instruction.flow_control() {
            _ if !keeps_to_general_registers(&instruction) || seen.len() > MOST_INSTRUCTIONS => return false,
            FlowControl::Next => to_visit.push(next),
            FlowControl::ConditionalBranch => to_visit.extend([next, target]),
            FlowControl::UnconditionalBranch => to_visit.push(target),
            FlowControl::Return => {}
            _ => return false,
        }
    }
    true
}

/// Calls `visit` for all bytes in `code` that look like a `rip`-relative operand, with the address that they name and
/// whether their instruction calls or jumps through it.
pub fn addresses_loaded(code: &[u8], address: usize, mut visit: impl FnMut(usize, bool)) {
    for (at, &[opcode, operands, distance @ ..]) in code.array_windows::<6>().enumerate() {
        if operands & 0xc7 == 5 {
            let slot = (address + at + 6).wrapping_add_signed(i32::from_le_bytes(distance) as isize);
            visit(slot, opcode == 0xff && [0x15, 0x25].contains(&operands));
        }
    }
}

/// The stack pointer that a `longjmp` to this buffer restores.
///
/// # Safety
///
/// glibc's `setjmp` must have filled the buffer.
pub unsafe fn jump_buffer_stack_pointer(buffer: usize) -> usize {
    let secret: usize;
    // SAFETY: glibc keeps the guard that it mangles saved pointers with in each thread's control block.
    unsafe {
        std::arch::asm!("mov {}, fs:[0x30]", out(reg) secret, options(nostack, readonly, pure));
        (*(buffer as *const usize).add(6)).rotate_right(17) ^ secret
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_fast_path_has_no_way_to_a_vector_register_or_a_call() {
        // Each is what a `jz` over a `ret` leads to, and is followed by another `ret`.
        let rows: [(&str, &[u8], bool); 8] = [
            ("rdtsc; lock cmpxchg [rcx], edx", &[0x0f, 0x31, 0xf0, 0x0f, 0xb1, 0x11], true),
            ("a loop", &[0x75, 0xfe], true),
            ("xorps xmm0, xmm0", &[0x0f, 0x57, 0xc0], false),
            ("movups [rax], xmm1", &[0x0f, 0x11, 0x08], false),
            ("vzeroupper", &[0xc5, 0xf8, 0x77], false),
            ("call", &[0xe8, 0, 0, 0, 0], false),
            ("jmp rax", &[0xff, 0xe0], false),
            ("a debugger's int3", &[0xcc], false),
        ];
        for (name, middle, expected) in rows {
            let code = [&[0x74, 1, 0xc3], middle, &[0xc3; 16]].concat();
            // SAFETY: `code` is a whole function.
            assert_eq!(unsafe { super::can_be_fast_path(code.as_ptr() as usize) }, expected, "{name}");
        }
    }
}
