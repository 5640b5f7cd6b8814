//! Patches the instructions that make system calls, and so catches those that libc makes for itself.
//!
//! The patch replaces an instruction shortly before the system call. Its stub runs the instructions
//! from there on, asks a [`SyscallHook`], and goes back to the system call or to just after it.

use std::ops::Range;

use crate::arch::{self, SystemCall};
use crate::frames::Entry;
use crate::undo::Patch;
use crate::{Module, Patcher, Refusal, Threads};

/// A set of system-call numbers.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SyscallSet([u64; Self::LIMIT / 64]);

impl SyscallSet {
    pub(crate) const LIMIT: usize = 512;

    /// This set, with `numbers` added.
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
    /// The system calls that go to the handler. Others are made at once.
    pub numbers: SyscallSet,
    /// Either makes the call, [finishes](SystemCall::finish) it and returns true, or returns false to
    /// have the site make it. The general and 128-bit registers are saved around it.
    pub handler: unsafe extern "C-unwind" fn(&mut SystemCall) -> bool,
}

/// A system-call instruction.
pub struct Site {
    /// The instruction's address.
    pub address: usize,
    /// The number of the system call, unless that is computed at run time.
    pub number: Option<i64>,
    pub(crate) patch: Result<arch::SitePatch, Refusal>,
}

impl Module {
    /// The sites that make one of `numbers`, and those within `anywhere` that could make any call.
    ///
    /// Bytes count as a site only if decoding from the start of their function arrives at them, so code
    /// without unwind tables is left out.
    pub fn sites(&self, numbers: &SyscallSet, anywhere: &Range<usize>) -> Vec<Site> {
        let mut sites = Vec::new();
        let mut decoded_to = 0;
        for code in self.code() {
            for (address, likely) in arch::possible_sites(code, code.as_ptr() as usize, numbers) {
                if address < decoded_to || !(likely || anywhere.contains(&address)) {
                    continue;
                }
                // The unwind entry of libc's `clone` ends just before its system call.
                let Some(entry) = Entry::at(self, address).or_else(|| Entry::at(self, address - 1)) else { continue };
                let function = entry.function().start..entry.function().end.max(address + arch::SYSTEM_CALL_BYTES);
                sites.extend(arch::sites(self.bytes(&function), function.start));
                decoded_to = function.end;
            }
        }
        sites.retain(|site| site.number.map_or(anywhere.contains(&site.address), |number| numbers.contains(number)));
        sites
    }
}

impl Patcher {
    /// Sends the system calls of `site` to `hook`.
    ///
    /// # Safety
    ///
    /// The site must be in `module` and not yet patched, and `threads` must be true.
    pub unsafe fn hook_site(
        &mut self,
        module: &Module,
        site: Site,
        hook: &'static SyscallHook,
        threads: Threads,
    ) -> Result<(), Refusal> {
        let patch = site.patch?;
        let threads = patch.point().mode_for(threads);
        let patch = if threads == Threads::Running { patch.for_running_threads(module)? } else { patch };
        let stub =
            self.stubs.add(&arch::must_reach(module.range(), site.address), |address| patch.stub(address, hook))?;
        if threads == Threads::Stopped {
            self.batch.moves.extend(patch.moves(stub)?);
        }
        // SAFETY: the stub runs the replaced instructions. Threads are moved out of them, or there is only one.
        let write = unsafe { self.redirect(module, patch.point(), stub, threads)? };
        self.journal.patches.push(Patch { write, wrapped: None });
        Ok(())
    }
}
