//! Writes jumps into code, and finds room for stubs near the code that jumps to them.

use std::ops::Range;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::batch::{Write, can_write_at_once};
use crate::protection::{CODE, unprotected_within};
use crate::{Listener, Module, Patcher, Preserve, Refusal, Threads, arch};

const ARENA_BYTES: usize = 64 << 10;
/// How many stubs are compiled in, for a process that may not make executable memory.
pub const FIXED_STUBS: usize = 1024;
/// For each compiled-in stub, the address of its listener and that of the entry code. Zero while it is unused.
pub static FIXED_STUB_ROWS: [[AtomicUsize; 2]; FIXED_STUBS] = [const { [const { AtomicUsize::new(0) }; 2] }; _];

/// Where a patch's jump is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatchPoint {
    pub address: usize,
    /// Unused padding nearby, if there is room only for a short jump. That leads to a full one in the padding.
    pub padding: Option<usize>,
}

impl PatchPoint {
    /// A point with room for a full jump.
    pub fn at(address: usize) -> Self {
        Self { address, padding: None }
    }

    /// How a patch here is made in a process with these threads. A debugger cannot make every one.
    pub fn mode_for(self, threads: Threads) -> Threads {
        if threads == Threads::Stopped && !can_write_at_once(self.address) { Threads::Running } else { threads }
    }
}

impl Patcher {
    /// Makes the module's code jump from `point` to `target`, and returns that change for the journal.
    ///
    /// # Safety
    ///
    /// The code at `target` must do what the replaced instructions did. With [`Threads::Running`], the jump must lie
    /// within one instruction. With [`Threads::Stopped`], the batch must get a move for each further one.
    pub(crate) unsafe fn redirect(
        &mut self,
        module: &Module,
        PatchPoint { address, padding }: PatchPoint,
        target: usize,
        threads: Threads,
    ) -> Result<Write, Refusal> {
        let jump = match padding {
            None => arch::jump(address, target)?,
            Some(padding) => {
                // SAFETY: no thread runs the padding until the short jump leads there.
                unsafe { write_jump(module, padding, &arch::jump(padding, target)?, Threads::Absent)? };
                arch::short_jump(address, padding)?
            }
        };
        let before = self.batch.preview(module, &(address..address + jump.len())).into_owned();
        let write = Write { address, before, after: jump };
        if threads == Threads::Stopped {
            self.batch.add(write.clone());
        } else {
            // SAFETY: the jump leads to `target`, and the caller has checked what it replaces.
            unsafe { write_jump(module, address, &write.after, threads)? };
        }
        Ok(write)
    }
}

/// Writes `jump` over a module's code at `address`.
///
/// # Safety
///
/// The jump must lead to code that does what the replaced instructions did. With [`Threads::Running`], it must lie
/// within one instruction.
unsafe fn write_jump(module: &Module, address: usize, jump: &[u8], threads: Threads) -> Result<(), Refusal> {
    let range = address..address + jump.len();
    let write = || match threads {
        Threads::Absent => {
            // SAFETY: the bytes are writable, and nothing is running them.
            unsafe {
                for (address, &byte) in range.clone().zip(jump) {
                    // A call to `memcpy` might run the very code that is half written.
                    (address as *mut u8).write_volatile(byte);
                }
                arch::flush(range.clone());
            }
            Ok(())
        }
        Threads::Running | Threads::Stopped => {
            membarrier(MembarrierCommand::RegisterPrivateExpeditedSyncCore).map_err(Refusal::System)?;
            let refetch = || _ = membarrier(MembarrierCommand::PrivateExpeditedSyncCore);
            // SAFETY: the bytes are writable, and no thread can be stopped within them.
            unsafe { arch::write_live(address, jump, refetch) }
        }
    };
    // SAFETY: the pages have the protection that the loader gave them, and a process has only one patcher.
    unsafe { unprotected_within(module.segment_at(address), range.clone(), module.protection(address), write)? }
}

/// Stores code on a page of its own, whose protection others may change.
pub fn on_own_page(code: &[u8]) -> rustix::io::Result<usize> {
    // SAFETY: a new mapping, with room for the code.
    unsafe {
        let page =
            mm::mmap_anonymous(ptr::null_mut(), code.len(), ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)?;
        ptr::copy_nonoverlapping(code.as_ptr(), page.cast(), code.len());
        arch::flush(page as usize..page as usize + code.len());
        mm::mprotect(page, code.len(), CODE).map(|()| page as usize)
    }
}

/// Executable memory for stubs. It is never freed, since a thread may be in it at any time.
#[derive(Default)]
pub struct StubArenas {
    /// The unused part of each arena.
    free: Vec<Range<usize>>,
}

impl StubArenas {
    pub const fn new() -> Self {
        Self { free: Vec::new() }
    }

    /// A stub that leads to `listener`, for a GOT slot or a function pointer. If a security policy forbids new
    /// executable memory, it is a compiled-in one.
    pub fn add_for(
        &mut self,
        module: &Range<usize>,
        listener: &'static Listener,
        preserve: Preserve,
    ) -> Result<usize, Refusal> {
        self.add(&arch::must_reach(module.clone(), module.start), |_| arch::listener_stub(listener, preserve)).or_else(
            |refusal| {
                let (index, [row_listener, row_entry]) = FIXED_STUB_ROWS
                    .iter()
                    .enumerate()
                    .find(|(_, [row_listener, _])| row_listener.load(Relaxed) == 0)
                    .ok_or(refusal)?;
                row_listener.store(ptr::from_ref(listener) as usize, Release);
                row_entry.store(arch::entry_for(preserve), Release);
                Ok(arch::fixed_stubs as *const () as usize + index * arch::FIXED_STUB_BYTES)
            },
        )
    }

    /// Stores the code that `assemble` makes for a given address, within a jump's reach of every address in `module`.
    pub fn add(
        &mut self,
        module: &Range<usize>,
        assemble: impl FnOnce(usize) -> Result<Vec<u8>, Refusal>,
    ) -> Result<usize, Refusal> {
        let usable = |free: &Range<usize>| free.len() >= arch::MAX_STUB_BYTES && reaches(free.start, module);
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
            Some(assemble(address)?).filter(|code| code.len() <= arch::MAX_STUB_BYTES).ok_or(Refusal::Unmovable)?;
        // SAFETY: the bytes are unused, in an arena of ours that has room for them.
        unsafe {
            let copy = || ptr::copy_nonoverlapping(code.as_ptr(), address as *mut u8, code.len());
            let end = self.free[index].end;
            unprotected_within(end - ARENA_BYTES..end, address..address + code.len(), CODE, copy)?;
            arch::flush(address..address + code.len());
        }
        self.free[index].start += code.len().next_multiple_of(16);
        Ok(address)
    }
}

fn reaches(address: usize, module: &Range<usize>) -> bool {
    address.abs_diff(module.start).max(address.abs_diff(module.end)) < arch::JUMP_REACH - 2 * ARENA_BYTES
}

static ON_STUB_MEMORY: OnceLock<fn(usize, usize)> = OnceLock::new();

/// Has `notify` told the address and size of each mapping that is made for stubs. Only the first call counts.
pub fn on_stub_memory(notify: fn(usize, usize)) {
    let _ = ON_STUB_MEMORY.set(notify);
}

fn map_near(module: &Range<usize>) -> Result<usize, Refusal> {
    const STEP: usize = 1 << 20;
    let steps = 1..arch::JUMP_REACH / STEP;
    let below = steps.clone().map_while(|step| (module.start & !(STEP - 1)).checked_sub(step * STEP));
    // Just above a program is its heap, which must stay free to grow. So higher addresses come last, the farthest first.
    let above = steps.rev().map(|step| (module.start & !(STEP - 1)) + step * STEP);
    for hint in [0].into_iter().chain(below.chain(above).filter(|&hint| reaches(hint, module))) {
        let access = ProtFlags::READ | ProtFlags::EXEC;
        // SAFETY: without MAP_FIXED, the kernel takes only addresses that are free.
        match unsafe { mm::mmap_anonymous(hint as *mut _, ARENA_BYTES, access, MapFlags::PRIVATE) } {
            Ok(arena) if reaches(arena as usize, module) => {
                ON_STUB_MEMORY.get().inspect(|notify| notify(arena as usize, ARENA_BYTES));
                return Ok(arena as usize);
            }
            // SAFETY: the arena was mapped just now, and nothing refers to it.
            Ok(arena) => _ = unsafe { mm::munmap(arena, ARENA_BYTES) },
            Err(Errno::NOMEM) => break,
            Err(error) => return Err(Refusal::System(error)),
        }
    }
    Err(Refusal::OutOfReach)
}
