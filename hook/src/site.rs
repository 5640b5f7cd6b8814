//! Patches the instructions that make system calls, and so catches those that libc makes for itself.
//!
//! The patch replaces an instruction shortly before the system call. Its relay runs the instructions
//! from there on, asks a [`SyscallHook`], and goes back to the system call or to just after it.

use std::ops::Range;

use crate::arch::{self, SystemCall};
use crate::frames::Entry;
use crate::inline::bytes;
use crate::{Module, Patcher, Refusal, Threads, code};

/// A set of system-call numbers.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SyscallSet([u64; Self::LIMIT / 64]);

impl SyscallSet {
    pub(crate) const LIMIT: usize = 512;

    /// The set with these too.
    pub fn with(mut self, numbers: &[i64]) -> Self {
        numbers.iter().for_each(|&number| self.0[number as usize / 64] |= 1 << (number % 64));
        self
    }

    /// Whether `number` is in the set.
    pub fn contains(&self, number: i64) -> bool {
        self.0.get(number as usize / 64).is_some_and(|bits| bits >> (number as usize % 64) & 1 == 1)
    }
}

/// What patched sites lead to.
#[repr(C)]
pub struct SyscallHook {
    /// The system calls to stop at. Others go on at once.
    pub numbers: SyscallSet,
    /// Either makes the call, [finishes](SystemCall::finish) it and returns true, or returns false to
    /// have it made in its own place. The general and 128-bit registers are saved around it.
    pub handler: unsafe extern "C-unwind" fn(&mut SystemCall) -> bool,
}

/// A system-call instruction.
pub struct Site {
    /// Where it is.
    pub address: usize,
    /// The call that it makes, unless that is worked out at run time.
    pub number: Option<i64>,
    pub(crate) approach: Result<arch::Approach, Refusal>,
}

impl Module {
    /// The sites that make one of `numbers`, and those within `anywhere` that could make any call.
    ///
    /// Bytes count as a site only if decoding from the start of their function arrives at them, so code
    /// without unwind tables is left out.
    pub fn sites(&self, numbers: &SyscallSet, anywhere: &Range<usize>) -> Vec<Site> {
        let (mut sites, mut decoded_to) = (Vec::new(), 0);
        for code in self.code() {
            for (address, likely) in arch::possible_sites(code, code.as_ptr() as usize, numbers) {
                if address < decoded_to || !(likely || anywhere.contains(&address)) {
                    continue;
                }
                // The entry of libc's `clone` ends just before its system call.
                let Some(entry) = Entry::at(self, address).or_else(|| Entry::at(self, address - 1)) else { continue };
                let function = entry.function().start..entry.function().end.max(address + arch::SYSTEM_CALL_BYTES);
                sites.extend(arch::sites(bytes(self, &function), function.start));
                decoded_to = function.end;
            }
        }
        sites.retain(|site| site.number.map_or(anywhere.contains(&site.address), |number| numbers.contains(number)));
        sites
    }
}

impl Patcher {
    /// Sends the system calls of `site` past `watch`.
    ///
    /// # Safety
    ///
    /// The site must be in `module` and not yet patched, and `threads` must be true.
    pub unsafe fn hook_site(
        &mut self,
        module: &Module,
        site: Site,
        watch: &'static SyscallHook,
        threads: Threads,
    ) -> Result<(), Refusal> {
        let approach = site.approach?;
        if threads == Threads::Running && !approach.is_one_instruction() {
            return Err(Refusal::Live);
        }
        let relay = self
            .relays
            .add(&arch::must_reach(module.range(), site.address), |address| approach.relay(address, watch))?;
        // SAFETY: the relay runs the replaced instructions, and live code loses one instruction only.
        unsafe { code::redirect(approach.address(), module.protection(site.address), relay, threads) }
    }
}
