//! Finds `syscall` instructions, and decides which instruction before one makes way for a jump.

use iced_x86::{Code, FlowControl, Instruction, OpKind, Register};

use super::assemble::{Assembler, decoder};
use super::prologue::jump_targets;
use super::{JUMP_BYTES, entry};
use crate::{Refusal, Site, SyscallHook, SyscallSet};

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
    let mut landings = Vec::new();
    jump_targets(code, address, |_, target| landings.push(target));
    landings.sort_unstable();
    // The instructions since the last branch, and how many of them come before the last landing.
    let (mut sites, mut run, mut bypassed) = (Vec::new(), Vec::new(), 0);
    for instruction in decoder(code, address) {
        let here = instruction.ip() as usize;
        if landings.binary_search(&here).is_ok() {
            bypassed = run.len();
        }
        if instruction.code() == Code::Syscall {
            let approach = Approach::plan(&run[bypassed..], &code[..here - address], here);
            sites.push(Site { address: here, number: number(&run), approach });
        }
        if instruction.flow_control() == FlowControl::Next {
            run.push(instruction);
        } else {
            run.clear();
            bypassed = 0;
        }
    }
    sites
}

/// The constant that straight-line code leaves in `rax`.
fn number(run: &[Instruction]) -> Option<i64> {
    let writes_rax = |instruction: &&Instruction| {
        instruction.op0_kind() == OpKind::Register && instruction.op0_register().full_register() == Register::RAX
    };
    let last = run.iter().rfind(writes_rax)?;
    match last.code() {
        Code::Mov_r32_imm32 | Code::Mov_rm32_imm32 | Code::Mov_rm64_imm32 | Code::Mov_r64_imm64 => {
            Some(last.immediate(1) as i64)
        }
        Code::Xor_rm32_r32 | Code::Xor_r32_rm32 if last.op1_register() == Register::EAX => Some(0),
        _ => None,
    }
}

/// The instructions from the one that a patch replaces up to a `syscall`.
pub struct Approach {
    address: usize,
    code: Vec<u8>,
    one_instruction: bool,
}

impl Approach {
    /// `run` is what every path to the `syscall` at `site` goes through, and `before` ends there.
    fn plan(run: &[Instruction], before: &[u8], site: usize) -> Result<Self, Refusal> {
        let near = || run.iter().rev().take_while(|instruction| site - instruction.ip() as usize <= LOOK_BACK);
        let first = near()
            .find(|instruction| instruction.len() >= JUMP_BYTES)
            .or_else(|| near().find(|instruction| site - instruction.ip() as usize >= JUMP_BYTES))
            .filter(|instruction| instruction.code() != Code::Endbr64)
            .ok_or(Refusal::TooShort)?;
        let address = first.ip() as usize;
        let code = before[before.len() - (site - address)..].to_vec();
        Ok(Self { address, code, one_instruction: first.len() >= JUMP_BYTES })
    }

    /// Where the jump goes in.
    pub fn address(&self) -> usize {
        self.address
    }

    pub fn is_one_instruction(&self) -> bool {
        self.one_instruction
    }

    /// The relay, for `address`. It may use `rcx` and `r11`, which a system call destroys anyway.
    pub fn relay(&self, address: usize, watch: &'static SyscallHook) -> Result<Vec<u8>, Refusal> {
        let site = self.address + self.code.len();
        let mut out = Assembler::new(address);
        out.moved(&self.code, self.address)?;
        out.bytes(&[0x48, 0x8d, 0x64, 0x24, 0x80]); // lea rsp, [rsp-128], over the red zone
        out.push(site + SYSTEM_CALL_BYTES);
        out.bytes(&[0x49, 0xbb]); // mov r11, imm64
        out.word(std::ptr::from_ref(watch) as usize);
        out.bytes(&[0x48, 0xb9]); // mov rcx, imm64
        out.word(entry::enter_site as *const () as usize);
        out.bytes(&[0xff, 0xd1]); // call rcx
        out.bytes(&[0x48, 0x8d, 0xa4, 0x24, 136, 0, 0, 0]); // lea rsp, [rsp+136]
        out.bytes(&[0xe3, JUMP_BYTES as u8]); // jrcxz, over the next jump
        out.jump(site)?;
        out.jump(site + SYSTEM_CALL_BYTES)?;
        Ok(out.code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only_site(code: &[u8]) -> (Option<i64>, Result<(usize, bool), Refusal>) {
        let [site] = <[Site; 1]>::try_from(sites(code, 0x1000)).ok().unwrap();
        (site.number, site.approach.map(|approach| (approach.address - 0x1000, approach.one_instruction)))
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
