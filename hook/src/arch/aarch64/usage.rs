//! Finds out what code does with its return address and with the slots of its imports.

use gimli::{AArch64, CfaRule, RegisterRule, UnwindContext};

use super::instruction::{Instruction, Kind, decode};
use crate::Refusal;
use crate::frames::Entry;

/// Why the function at `address`, whose unwind entry this is, must keep its return address.
pub fn frame_obstacle(entry: &Entry<'_>, code: &[u8], address: usize) -> Option<Refusal> {
    let mut context = UnwindContext::new();
    let mut rows = entry.description.rows(&entry.section, &entry.bases, &mut context).ok()?;
    let first = std::iter::from_fn(|| {
        rows.next_row().ok()?.map(|row| (row.end_address(), row.cfa().clone(), row.register(AArch64::X30)))
    });
    let (_, cfa, return_address) = first.into_iter().find(|&(end, ..)| end > address as u64)?;
    if cfa != (CfaRule::RegisterAndOffset { register: AArch64::SP, offset: 0 })
        || !matches!(return_address, None | Some(RegisterRule::SameValue))
    {
        return Some(Refusal::NotCalled);
    }
    // Compilers strip its signature with `xpaclri` first, and older ones just copy it. After a call, x30 is a spare.
    let before_calls = decode(code, address)
        .take_while(|instruction| !matches!(instruction.kind(), Kind::Call(_) | Kind::CallRegister));
    let looks = before_calls.filter_map(Instruction::copied).any(|source| source == 30)
        || decode(code, address).any(|instruction| instruction.word == 0xd503_20ff);
    looks.then_some(Refusal::LooksAtCaller)
}

/// Shows `note` each address that `code` loads a word from by way of `adrp`, and whether it then only calls or jumps there.
pub fn addresses_loaded(code: &[u8], address: usize, mut note: impl FnMut(usize, bool)) {
    let (mut pages, mut all) = ([0; 32], decode(code, address).peekable());
    while let Some(instruction) = all.next() {
        if let Kind::Address(page) = instruction.kind() {
            pages[instruction.destination() as usize] = page;
        } else if instruction.word & 0xffc0_0000 == 0xf940_0000 {
            let is_call = all
                .peek()
                .is_some_and(|next| next.word & 0xffdf_fc1f == 0xd61f_0000 && next.base() == instruction.destination());
            note(
                pages[instruction.base() as usize] + 8 * (instruction.word as usize >> 10 & 0xfff),
                is_call && (16..=17).contains(&instruction.destination()),
            );
        }
    }
}

/// The stack pointer that a `longjmp` to this buffer goes on with.
///
/// # Safety
///
/// glibc's `setjmp` must have filled it.
pub unsafe fn jump_buffer_stack_pointer(buffer: usize) -> usize {
    // SAFETY: glibc hides saved pointers with the second of the random words that the kernel passes.
    unsafe {
        *(buffer as *const usize).add(13) ^ (libc::getauxval(libc::AT_RANDOM) as *const usize).add(1).read_unaligned()
    }
}

/// The entries here always go to the handler.
///
/// # Safety
///
/// It asks for nothing.
pub unsafe fn can_be_shortcut(_address: usize) -> bool {
    false
}
