//! Finds out what code does with its return address and with the slots of its imports.

use gimli::{AArch64, CfaRule, RegisterRule, UnwindContext};

use super::instruction::{Instruction, Kind, XPACLRI, decode};
use crate::Refusal;
use crate::frames::Entry;

/// Why the return address of the function at `address` must not be replaced. `entry` is its unwind entry.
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
    // To read the return address, compilers strip its signature with `xpaclri`, and older ones just copy x30. After a
    // call, x30 is an ordinary scratch register.
    let before_calls = decode(code, address)
        .take_while(|instruction| !matches!(instruction.kind(), Kind::Call(_) | Kind::CallRegister));
    let looks = before_calls.filter_map(Instruction::copied).any(|source| source == 30)
        || decode(code, address).any(|instruction| instruction.word == XPACLRI);
    looks.then_some(Refusal::LooksAtCaller)
}

/// Calls `visit` with each address that `code` loads a word from by way of `adrp`, and whether it then only calls or jumps there.
pub fn addresses_loaded(code: &[u8], address: usize, mut visit: impl FnMut(usize, bool)) {
    let mut pages = [0; 32];
    let mut all = decode(code, address).peekable();
    while let Some(instruction) = all.next() {
        let register = instruction.destination();
        if let Kind::Address(page) = instruction.kind() {
            pages[usize::from(register)] = page;
        } else if let Some(offset) = instruction.load_offset() {
            let is_call = all.peek().is_some_and(|next| next.target_register() == Some(register));
            // Any other register could keep the address for a later use.
            visit(pages[usize::from(instruction.base())] + offset, is_call && (16..=17).contains(&register));
        }
    }
}

/// The stack pointer that a `longjmp` to this buffer restores.
///
/// # Safety
///
/// glibc's `setjmp` must have filled the buffer.
pub unsafe fn jump_buffer_stack_pointer(buffer: usize) -> usize {
    // SAFETY: glibc mangles saved pointers with the second of the random words that the kernel passes.
    unsafe {
        *(buffer as *const usize).add(13) ^ (libc::getauxval(libc::AT_RANDOM) as *const usize).add(1).read_unaligned()
    }
}

/// Always false: the entry code for this architecture runs no fast path.
///
/// # Safety
///
/// Always safe. It is `unsafe` to match x86-64.
pub unsafe fn can_be_fast_path(_address: usize) -> bool {
    false
}
