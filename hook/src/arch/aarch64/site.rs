//! Finds `svc` instructions, and decides which instruction makes way for a jump.

use super::assemble::{Assembler, emit};
use super::entry;
use super::instruction::{INSTRUCTION_BYTES, Instruction, Kind, SVC, decode};
use super::prologue::each_jump;
use crate::code::PatchPoint;
use crate::{Module, Move, Refusal, Site, SyscallHook, SyscallSet};

pub const SYSTEM_CALL_BYTES: usize = INSTRUCTION_BYTES;
/// How far before an `svc` its number is looked for, at first.
const LOOK_BACK: usize = 512;

/// The address of everything in `code` that looks like an `svc`, and whether something shortly
/// before it looks like loading one of `numbers`. This spares decoding most functions.
pub fn possible_sites(code: &[u8], address: usize, numbers: &SyscallSet) -> impl Iterator<Item = (usize, bool)> {
    decode(code, address).filter(|instruction| instruction.word == SVC).map(move |site| {
        let at = site.address - address;
        (
            site.address,
            decode(&code[at.saturating_sub(LOOK_BACK)..at], 0)
                .filter_map(Instruction::constant)
                .any(|number| numbers.contains(number)),
        )
    })
}

/// The constant that the code before a site leaves in `x8`, perhaps by way of other registers. The number is checked
/// again at each call, so a wrong guess only costs time.
fn number(before: &[u8]) -> Option<i64> {
    let mut register = 8;
    for instruction in decode(before, 0).rev().filter(|instruction| instruction.writes_register()) {
        if instruction.destination() == register {
            let Some(source) = instruction.copied() else { return instruction.constant() };
            register = source;
        }
    }
    None
}

/// The sites of the function at `address`.
pub fn sites(code: &[u8], address: usize) -> Vec<Site> {
    let mut targets = Vec::new();
    each_jump(code, address, |jump| targets.push(jump.target));
    let site = |Instruction { address: site, .. }| {
        let before = &code[..site - address];
        let can_move = |last: &Instruction| matches!(last.kind(), Kind::Plain | Kind::Address(_)) && !last.is_trap();
        let replaced = decode(before, address).next_back().filter(|last| can_move(last) && !targets.contains(&site));
        Site { address: site, number: number(before), patch: Ok(SitePatch { site, replaced }) }
    };
    decode(code, address).filter(|instruction| instruction.word == SVC).map(site).collect()
}

/// The plan for a site's patch.
pub struct SitePatch {
    site: usize,
    /// The instruction before the `svc`, if every path goes through it. The call is then still made at the site,
    /// where there are unwind tables. Otherwise the `svc` itself is replaced.
    replaced: Option<Instruction>,
}

impl SitePatch {
    pub fn point(&self) -> PatchPoint {
        PatchPoint::at(self.replaced.map_or(self.site, |replaced| replaced.address))
    }

    /// The same plan, since it replaces only one instruction.
    pub fn for_running_threads(self, _module: &Module) -> Result<Self, Refusal> {
        Ok(self)
    }

    /// None, since no instruction starts within the patch.
    pub fn moves(&self, _address: usize) -> Result<Vec<Move>, Refusal> {
        Ok(Vec::new())
    }

    /// The stub, assembled for `address`. A system call keeps every register but its result.
    pub fn stub(&self, address: usize, hook: &'static SyscallHook) -> Result<Vec<u8>, Refusal> {
        let after_site = self.site + SYSTEM_CALL_BYTES;
        let mut out = Assembler::new(address);
        if let Some(replaced) = self.replaced {
            out.relocate(&replaced.word.to_le_bytes(), replaced.address, false)?;
        }
        emit!(out; stp x16, x17, [sp, -32]!);
        out.load_constant(16, after_site);
        emit!(out; stp x30, x16, [sp, 16]);
        out.load_constant(16, std::ptr::from_ref(hook) as usize);
        out.load_constant(17, entry::site_entry());
        emit!(out
            ; blr x17
            ; ldr x30, [sp, 16]
            ; cbz x16, >still_to_make
            ; ldp x16, x17, [sp], 32
        );
        out.jump(after_site)?;
        emit!(out
            ; still_to_make:
            ; ldp x16, x17, [sp], 32
        );
        if self.replaced.is_none() {
            emit!(out; svc 0);
        }
        out.jump(self.point().address + INSTRUCTION_BYTES)?;
        out.finish()
    }
}
