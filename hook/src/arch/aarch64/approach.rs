//! Finds `svc` instructions, and decides which instruction makes way for a jump.

use super::assemble::Assembler;
use super::entry;
use super::instruction::{Instruction, Kind, SVC, decode};
use super::prologue::jump_targets;
use crate::{Refusal, Site, SyscallHook, SyscallSet};

pub const SYSTEM_CALL_BYTES: usize = 4;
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
    // Data processing, and loads.
    let writes = |instruction: &Instruction| {
        matches!(instruction.word >> 25 & 15, 8 | 9 | 5 | 13) || instruction.word & 0x0e40_0000 == 0x0840_0000
    };
    for instruction in decode(before, 0).rev().filter(writes) {
        if instruction.destination() == register {
            let Some(source) = instruction.copied() else { return instruction.constant() };
            register = source;
        }
    }
    None
}

/// The sites of the function at `address`.
pub fn sites(code: &[u8], address: usize) -> Vec<Site> {
    let mut landings = Vec::new();
    jump_targets(code, address, |_, target| landings.push(target));
    let site = |Instruction { address: site, .. }| {
        let before = &code[..site - address];
        let is_fit = |last: &Instruction| {
            matches!(last.kind(), Kind::Plain | Kind::Address(_)) && last.word >> 24 & 0xfe != 0xd4
        };
        let replaced = decode(before, address).next_back().filter(|last| is_fit(last) && !landings.contains(&site));
        Site { address: site, number: number(before), approach: Ok(Approach { site, replaced }) }
    };
    decode(code, address).filter(|instruction| instruction.word == SVC).map(site).collect()
}

/// How a site is patched.
pub struct Approach {
    site: usize,
    /// The instruction before the `svc`, if every path goes through it. The call is then still made in its own place,
    /// where there are unwind tables. Otherwise the `svc` itself is replaced.
    replaced: Option<Instruction>,
}

impl Approach {
    /// Where the jump goes in.
    pub fn address(&self) -> usize {
        self.replaced.map_or(self.site, |replaced| replaced.address)
    }

    pub fn is_one_instruction(&self) -> bool {
        true
    }

    /// The relay, for `address`. A system call keeps every register but its result.
    pub fn relay(&self, address: usize, watch: &'static SyscallHook) -> Result<Vec<u8>, Refusal> {
        const RESTORE: u32 = 0xa8c2_47f0; // ldp x16, x17, [sp], 32
        let mut out = Assembler::new(address);
        self.replaced.map_or(Ok(()), |replaced| out.moved(&replaced.word.to_le_bytes(), replaced.address, false))?;
        out.instructions(&[0xa9be_47f0]); // stp x16, x17, [sp, -32]!
        out.constant(16, self.site + SYSTEM_CALL_BYTES);
        out.instructions(&[0xa901_43fe]); // stp x30, x16, [sp, 16]
        out.constant(16, std::ptr::from_ref(watch) as usize);
        out.constant(17, entry::site_entry());
        out.instructions(&[0xd63f_0220, 0xf940_0bfe, 0xb400_0070, RESTORE]); // blr x17; ldr x30, [sp, 16]; cbz x16, past the jump
        out.jump(self.site + SYSTEM_CALL_BYTES)?;
        out.instructions(&[RESTORE]);
        out.instructions(self.replaced.map_or(&[SVC], |_| &[]));
        out.jump(self.address() + 4)?;
        Ok(out.code)
    }
}
