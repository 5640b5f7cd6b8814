//! Writes to memory that is not writable, and finds room for relays near the code that jumps to them.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::{Listener, Preserve, Refusal, Threads, arch, page_size};

const ARENA_BYTES: usize = 64 << 10;
/// How many listeners can be reached where no code may be written.
pub const FIXED_RELAYS: usize = 1024;
/// For each of those, the listener and its entry.
pub static FIXED: [[AtomicUsize; 2]; FIXED_RELAYS] = [const { [const { AtomicUsize::new(0) }; 2] }; _];
pub const CODE: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::EXEC);

/// Runs `write` while `range` is writable, and then gives its pages back their `protection`.
/// They stay readable and executable throughout.
///
/// # Safety
///
/// The pages must have that protection now, and nobody else may be changing it.
pub unsafe fn unprotected<T>(
    range: Range<usize>,
    protection: MprotectFlags,
    write: impl FnOnce() -> T,
) -> Result<T, Refusal> {
    if protection.contains(MprotectFlags::WRITE) {
        return Ok(write());
    }
    let start = range.start & !(page_size() - 1);
    // SAFETY: the pages gain a right and then lose it again.
    let protect = |flags| unsafe { mm::mprotect(start as *mut _, range.end - start, flags) }.map_err(Refusal::System);
    protect(protection | MprotectFlags::WRITE)?;
    let result = write();
    // By now the write has happened, and the caller must know that.
    let _ = protect(protection);
    Ok(result)
}

/// Puts a jump to `relay` at `address`.
///
/// # Safety
///
/// The relay must do what the replaced instructions did. With [`Threads::Running`], the jump must lie
/// within one instruction.
pub unsafe fn redirect(
    address: usize,
    protection: MprotectFlags,
    relay: usize,
    threads: Threads,
) -> Result<(), Refusal> {
    let jump = arch::jump(address, relay)?;
    let write = || match threads {
        Threads::Absent => {
            // SAFETY: the bytes are writable, and nothing is running them.
            unsafe {
                ptr::write_unaligned(address as *mut _, jump);
                arch::flush(address..address + jump.len());
            }
            Ok(())
        }
        Threads::Running => {
            membarrier(MembarrierCommand::RegisterPrivateExpeditedSyncCore).map_err(Refusal::System)?;
            let refetch = || _ = membarrier(MembarrierCommand::PrivateExpeditedSyncCore);
            // SAFETY: the bytes are writable, and lie within one instruction.
            unsafe { arch::write_live(address, jump, refetch) }
        }
    };
    // SAFETY: the caller knows the protection.
    unsafe { unprotected(address..address + jump.len(), protection, write)? }
}

/// Stores code on a page of its own, whose protection others may change.
pub fn own_page(code: &[u8]) -> rustix::io::Result<usize> {
    // SAFETY: a new mapping, with room for the code.
    unsafe {
        let page =
            mm::mmap_anonymous(ptr::null_mut(), code.len(), ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)?;
        ptr::copy_nonoverlapping(code.as_ptr(), page.cast(), code.len());
        arch::flush(page as usize..page as usize + code.len());
        mm::mprotect(page, code.len(), CODE).map(|()| page as usize)
    }
}

/// Executable memory for relays. It is never freed, since a thread may be in it at any time.
#[derive(Default)]
pub struct Relays {
    /// What is left of each arena.
    free: Vec<Range<usize>>,
}

impl Relays {
    pub const fn new() -> Self {
        Self { free: Vec::new() }
    }

    /// A relay to a listener, for a slot or a pointer. Unlike one for a patch, it can be had under any policy.
    pub fn add_for(
        &mut self,
        module: &Range<usize>,
        listener: &'static Listener,
        preserve: Preserve,
    ) -> Result<usize, Refusal> {
        self.add(&arch::must_reach(module.clone(), module.start), |_| Ok(arch::listener_relay(listener, preserve)))
            .or_else(|refusal| {
                let (index, [own, entry]) =
                    FIXED.iter().enumerate().find(|(_, [own, _])| own.load(Relaxed) == 0).ok_or(refusal)?;
                own.store(ptr::from_ref(listener) as usize, Release);
                entry.store(arch::entry_for(preserve), Release);
                Ok(arch::fixed_relays as *const () as usize + index * arch::FIXED_RELAY_BYTES)
            })
    }

    /// Stores the code that `assemble` makes for a given address, within reach of all of `module`, which may be a part of one.
    pub fn add(
        &mut self,
        module: &Range<usize>,
        assemble: impl FnOnce(usize) -> Result<Vec<u8>, Refusal>,
    ) -> Result<usize, Refusal> {
        let usable = |free: &Range<usize>| free.len() >= arch::MAX_RELAY_BYTES && reaches(free.start, module);
        let index = match self.free.iter().position(usable) {
            Some(index) => index,
            None => {
                let arena = map_near(module)?;
                self.free.push(arena..arena + ARENA_BYTES);
                self.free.len() - 1
            }
        };
        let address = self.free[index].start;
        let code =
            Some(assemble(address)?).filter(|code| code.len() <= arch::MAX_RELAY_BYTES).ok_or(Refusal::Unmovable)?;
        // SAFETY: the bytes are unused, in an arena of ours that has room for them.
        unsafe {
            let copy = || ptr::copy_nonoverlapping(code.as_ptr(), address as *mut u8, code.len());
            unprotected(address..address + code.len(), CODE, copy)?;
            arch::flush(address..address + code.len());
        }
        self.free[index].start += code.len().next_multiple_of(16);
        Ok(address)
    }
}

fn reaches(address: usize, module: &Range<usize>) -> bool {
    address.abs_diff(module.start).max(address.abs_diff(module.end)) < arch::JUMP_REACH - 2 * ARENA_BYTES
}

fn map_near(module: &Range<usize>) -> Result<usize, Refusal> {
    const STEP: usize = 1 << 20;
    let steps = 1..arch::JUMP_REACH / STEP;
    let below = steps.clone().map_while(|step| (module.start & !(STEP - 1)).checked_sub(step * STEP));
    // Just above a program is its heap, which must stay free to grow: go there last, and from afar.
    let above = steps.rev().map(|step| (module.start & !(STEP - 1)) + step * STEP);
    for hint in [0].into_iter().chain(below.chain(above).filter(|&hint| reaches(hint, module))) {
        let access = ProtFlags::READ | ProtFlags::EXEC;
        // SAFETY: without MAP_FIXED, the kernel takes only addresses that are free.
        match unsafe { mm::mmap_anonymous(hint as *mut _, ARENA_BYTES, access, MapFlags::PRIVATE) } {
            Ok(arena) if reaches(arena as usize, module) => return Ok(arena as usize),
            // SAFETY: it was mapped just now.
            Ok(arena) => _ = unsafe { mm::munmap(arena, ARENA_BYTES) },
            Err(Errno::NOMEM) => break,
            Err(error) => return Err(Refusal::System(error)),
        }
    }
    Err(Refusal::OutOfReach)
}
