//! Finds `syscall` instructions, and decides which instruction before one makes way for a jump.

use iced_x86::{Code, FlowControl, Instruction, OpKind, Register};

use super::assemble::{Assembler, decoder, emit};
use super::live::patch_point;
use super::padding::unused_padding;
use super::prologue::{SHORT_JUMP_REACH, each_far_jump, each_jump};
use super::{JUMP_BYTES, entry};
use crate::code::PatchPoint;
use crate::{Module, Move, Refusal, Site, SyscallHook, SyscallSet};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
pub const SYSTEM_CALL_BYTES: usize = SYSCALL.len();
/// How far before a `syscall` its number is looked for.
const LOOK_BACK: usize = 96;

/// The address of everything in `code` that looks like a `syscall`, and whether something shortly
/// before it looks like loading one of `numbers`. This spares decoding most functions.
pub fn possible_sites(code: &[u8], address: usize, numbers: &SyscallSet) -> impl Iterator<Item = (usize, bool)> {
    memchr::memmem::find_iter(code, &SYSCALL).map(move |at| {
        let before = &code[at.saturating_sub(LOOK_BACK)..at];
        let loads_number = |opcode: usize| match before[opcode..] {
            [_, low, high, 0, 0, ..] => numbers.contains(u16::from_le_bytes([low, high]).into()),
            _ => false,
        };
        (address + at, memchr::memchr2_iter(0xb8, 0xc0, before).any(loads_number))
    })
}

/// The sites of the function at `address`.
pub fn sites(code: &[u8], address: usize) -> Vec<Site> {
    let mut targets = Vec::new();
    each_jump(code, address, |jump| targets.push(jump.target));
    targets.sort_unstable();
    let mut sites = Vec::new();
    // The instructions that every path to the current one runs, in order. The last of them falls through to it.
    let mut path = Vec::new();
    // The instructions since the last branch, whether or not something jumps between them.
    let mut straight = Vec::new();
    for instruction in decoder(code, address) {
        let here = instruction.ip() as usize;
        if targets.binary_search(&here).is_ok() {
            path.clear();
        }
        if instruction.code() == Code::Syscall {
            let patch = SitePatch::plan(&path, &code[..here - address], here);
            sites.push(Site { address: here, number: number(&straight), patch });
        }
        let falls_through = instruction.flow_control() == FlowControl::Next;
        if falls_through || instruction.is_jcc_short_or_near() {
            path.push(instruction)
        } else {
            path.clear()
        }
        if falls_through { straight.push(instruction) } else { straight.clear() }
    }
    sites
}

/// The constant that straight-line code leaves in `rax`.
fn number(straight: &[Instruction]) -> Option<i64> {
    let writes_rax = |instruction: &&Instruction| {
        instruction.op0_kind() == OpKind::Register && instruction.op0_register().full_register() == Register::RAX
    };
    let last = straight.iter().rfind(writes_rax)?;
    match last.code() {
        Code::Mov_r32_imm32 | Code::Mov_rm32_imm32 | Code::Mov_rm64_imm32 | Code::Mov_r64_imm64 => {
            Some(last.immediate(1) as i64)
        }
        Code::Xor_rm32_r32 | Code::Xor_r32_rm32 if last.op1_register() == Register::EAX => Some(0),
        _ => None,
    }
}

/// The plan for a site's patch.
pub struct SitePatch {
    point: PatchPoint,
    /// The instructions before the `syscall`, from the earliest that a patch could replace.
    code: Vec<u8>,
    /// The address of the `syscall`.
    site: usize,
}

impl SitePatch {
    /// `path` is what every way to the `syscall` at `site` goes through, and `before` ends there.
    fn plan(path: &[Instruction], before: &[u8], site: usize) -> Result<Self, Refusal> {
        let distance = |instruction: &Instruction| site - instruction.ip() as usize;
        let near = || path.iter().rev().take_while(|instruction| distance(instruction) <= LOOK_BACK);
        // A patch before a conditional jump also slows the calls that take that jump, so only running threads justify it.
        let straight = || near().take_while(|instruction| instruction.flow_control() == FlowControl::Next);
        let first = straight()
            .find(|instruction| instruction.len() >= JUMP_BYTES)
            .or_else(|| straight().find(|instruction| distance(instruction) >= JUMP_BYTES))
            .filter(|instruction| instruction.code() != Code::Endbr64)
            .ok_or(Refusal::TooShort)?;
        let code = before[before.len() - near().last().map_or(0, distance)..].to_vec();
        Ok(Self { point: PatchPoint::at(first.ip() as usize), code, site })
    }

    /// The nearest instruction that can be replaced on its own, given the unused padding nearby.
    fn live_point(&self, padding: &[usize]) -> Option<PatchPoint> {
        let instructions = decoder(&self.code, self.site - self.code.len()).into_iter();
        instructions.filter_map(|instruction| patch_point(&instruction, || padding)).last()
    }

    /// A plan that replaces only one instruction.
    pub fn for_running_threads(self, module: &Module) -> Result<Self, Refusal> {
        let padding = || {
            let mut far_targets = Vec::new();
            for code in module.code() {
                each_far_jump(code, code.as_ptr() as usize, |jump| {
                    let is_near = jump.target.abs_diff(self.site) < LOOK_BACK + 2 * SHORT_JUMP_REACH;
                    far_targets.extend((is_near && jump.may_be_real(module)).then_some(jump.target));
                });
            }
            unused_padding(module, &(self.site - self.code.len()..self.site), &far_targets)
        };
        let point = self.live_point(&[]).or_else(|| self.live_point(&padding())).ok_or(Refusal::Live)?;
        Ok(Self { point, ..self })
    }

    pub fn point(&self) -> PatchPoint {
        self.point
    }

    /// The instructions that the stub runs: from the patch up to the `syscall`.
    fn replaced(&self) -> &[u8] {
        &self.code[self.code.len() - (self.site - self.point.address)..]
    }

    /// Where the instructions that start within the patch are in a [stub](Self::stub) at `address`.
    pub fn moves(&self, address: usize) -> Result<Vec<Move>, Refusal> {
        let start = self.point.address;
        let mut moves = Assembler::new(address).moves(self.replaced(), start)?;
        moves.retain(|each| (start + 1..start + JUMP_BYTES).contains(&each.old));
        Ok(moves)
    }

    /// The stub, assembled for `address`. It may use `rcx` and `r11`, which a system call destroys anyway.
    pub fn stub(&self, address: usize, hook: &'static SyscallHook) -> Result<Vec<u8>, Refusal> {
        let site = self.site;
        let mut out = Assembler::new(address);
        out.relocate(self.replaced(), self.point.address)?;
        emit!(out; lea rsp, [rsp - 128]); // Steps over the red zone.
        out.push_constant(site + SYSTEM_CALL_BYTES);
        emit!(out
            ; mov r11, QWORD std::ptr::from_ref(hook) as i64
            ; mov rcx, QWORD entry::enter_site as *const () as i64
            ; call rcx
            ; lea rsp, [rsp + 136]
            ; jrcxz BYTE >already_made
            ; jmp extern site
            ; already_made:
            ; jmp extern site + SYSTEM_CALL_BYTES
        );
        out.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only_site(code: &[u8]) -> (Option<i64>, Result<(usize, bool), Refusal>) {
        let [site] = <[Site; 1]>::try_from(sites(code, 0x1000)).ok().unwrap();
        (
            site.number,
            site.patch.map(|patch| (patch.point.address - 0x1000, patch.live_point(&[]) == Some(patch.point))),
        )
    }

    #[test]
    fn instructions_may_lie_between_the_number_and_the_call() {
        // mov eax, 11; mov rdi, rbx; syscall; ret
        assert_eq!(only_site(&[0xb8, 11, 0, 0, 0, 0x48, 0x89, 0xdf, 0x0f, 0x05, 0xc3]), (Some(11), Ok((0, true))));
    }

    #[test]
    fn a_number_from_a_register_is_unknown_and_short_instructions_go_together() {
        // mov rax, rdi; mov rdi, rsi; syscall
        assert_eq!(only_site(&[0x48, 0x89, 0xf8, 0x48, 0x89, 0xf7, 0x0f, 0x05]), (None, Ok((0, false))));
    }

    #[test]
    fn under_running_threads_an_instruction_that_straddles_a_fetch_block_gives_way_to_an_earlier_one() {
        // mov ecx, 1; jz away; mov eax, 11; syscall
        let code = [0xb9, 1, 0, 0, 0, 0x74, 0x40, 0xb8, 11, 0, 0, 0, 0x0f, 0x05];
        let patch = sites(&code, 0x1008).remove(0).patch.unwrap();
        assert_eq!(patch.point, PatchPoint::at(0x100f));
        assert_eq!(patch.live_point(&[]), Some(PatchPoint::at(0x1008)));
    }

    #[test]
    fn under_running_threads_a_short_instruction_needs_padding_within_reach() {
        // mov rax, rdi; mov rdi, rsi; syscall
        let patch = sites(&[0x48, 0x89, 0xf8, 0x48, 0x89, 0xf7, 0x0f, 0x05], 0x1000).remove(0).patch.unwrap();
        assert_eq!(patch.live_point(&[0x1100]), None);
        assert_eq!(patch.live_point(&[0x1100, 0xff0]), Some(PatchPoint { address: 0x1003, padding: Some(0xff0) }));
    }

    #[test]
    fn a_site_that_a_jump_reaches_past_the_patch_is_refused() {
        // mov eax, 11; again: syscall; jmp again
        assert_eq!(only_site(&[0xb8, 11, 0, 0, 0, 0x0f, 0x05, 0xeb, 0xfc]), (Some(11), Err(Refusal::TooShort)));
    }

    #[test]
    fn the_bytes_of_a_syscall_inside_another_instruction_are_no_site() {
        // mov eax, 11; mov ecx, 0x50f
        assert!(sites(&[0xb8, 11, 0, 0, 0, 0xb9, 0x0f, 0x05, 0, 0], 0x1000).is_empty());
    }
}
