//! Keeps callbacks out of the program's allocator, which they may have interrupted.
//!
//! What a thread allocates in a callback comes from the agent's memory, and may be freed by anyone. When it frees a
//! block of the program's, the call is deferred until it can be made safely.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use hook::Call;

use super::align::USUAL_ALIGNMENT;
use super::functions::{Quirk, Shape, Size};
use super::target::Target;
use crate::subscribe::{self, deferred};
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::memory::{self, Allocator};
use crate::sys::{fast_path, thread};

/// Set once every heap function is hooked, so that no block of ours can reach the program's `free`.
static IS_ENABLED: AtomicBool = AtomicBool::new(false);

/// The first reason that a block of ours could reach the program's allocator, if there is one.
static OBSTACLE: Guarded<Option<String>> = Guarded::new(None);
/// Whether the modules that are being hooked have run already.
static IS_HOOKING_LATE: Guarded<bool> = Guarded::new(false);

/// What lies just before each of our blocks. It is aligned only if the block is.
#[derive(Clone, Copy)]
struct Header {
    /// The layout of the memory that holds both.
    layout: Layout,
    /// How far into that memory the block starts.
    lead: usize,
}

/// Notes that a function that frees or reallocates has no patch, and so is hooked only at its imports.
///
/// That is enough for a library that has not run yet, since every pointer to the function will come from an import. But
/// code that has run may hold the real address in a register, and a program calls its own functions directly.
pub fn note_unpatched_free(held: Held<'_>, is_in_program: bool, reason: impl FnOnce() -> String) {
    if is_in_program || *IS_HOOKING_LATE.borrow(held) {
        OBSTACLE.borrow_mut(held).get_or_insert_with(reason);
    }
}

/// Prepares for the first subscription, or says why that would not be safe. `hook_heap` must hook the heap functions of
/// the loaded modules, unless that was done at start.
pub fn enable(held: Held<'_>, hook_heap: impl FnOnce()) -> Result<(), String> {
    *IS_HOOKING_LATE.borrow_mut(held) = true;
    hook_heap();
    *IS_HOOKING_LATE.borrow_mut(held) = false;
    if let Some(obstacle) = &*OBSTACLE.borrow(held) {
        return Err(format!("{obstacle}, and it could be given a block that a callback has allocated"));
    }
    IS_ENABLED.store(true, SeqCst);
    fast_path::invalidate();
    Ok(())
}

/// Whether the process has ever had a subscriber. Any block may be from the agent's memory from then on.
#[inline(always)]
pub fn is_enabled() -> bool {
    IS_ENABLED.load(SeqCst)
}

/// A zeroed block whose byte at `offset` has that alignment, or 0.
fn allocate(size: usize, alignment: usize, offset: usize) -> usize {
    let make = || {
        let alignment = alignment.max(USUAL_ALIGNMENT).checked_next_power_of_two()?;
        let lead = size_of::<Header>().next_multiple_of(alignment).checked_add(offset.wrapping_neg() % alignment)?;
        let layout = Layout::from_size_align(size.max(1).checked_add(lead)?, alignment).ok()?;
        // SAFETY: the layout is not empty, and has room for a header before the block.
        unsafe {
            let block = std::ptr::NonNull::new(lock::hold(|| Allocator.alloc(layout)))?.add(lead);
            block.cast::<Header>().sub(1).write_unaligned(Header { layout, lead });
            block.write_bytes(0, size);
            Some(block.as_ptr() as usize)
        }
    };
    make().unwrap_or(0)
}

/// # Safety
///
/// The block must be from [`allocate`].
unsafe fn header(block: usize) -> Header {
    // SAFETY: `allocate` has written a header just before the block.
    unsafe { (block as *const Header).sub(1).read_unaligned() }
}

/// The size of a block, if it is one of ours.
///
/// # Safety
///
/// The block must be null, or allocated and not yet freed.
pub unsafe fn size_of_own(block: usize) -> Option<usize> {
    // SAFETY: a block in the agent's memory is from `allocate`.
    let Header { layout, lead } = memory::owns(block).then(|| unsafe { header(block) })?;
    Some(layout.size() - lead)
}

/// Frees a block of ours at once, and one of the program's later, through `function`.
unsafe fn free(function: usize, arguments: [usize; 6]) {
    match arguments[0] {
        0 => {}
        // SAFETY: the block is ours, and the caller is done with it.
        block if memory::owns(block) => unsafe {
            let Header { layout, lead } = header(block);
            lock::hold(|| Allocator.dealloc((block - lead) as *mut u8, layout));
        },
        // SAFETY: the program has asked for this free, and `function` frees blocks of that allocator.
        _ if function != 0 => unsafe { deferred::push(function, arguments) },
        _ => {}
    }
}

/// Copies a block into a new one of `size` bytes.
unsafe fn copy(old: usize, new: usize, size: usize) {
    // SAFETY: the caller has not freed the old block.
    let length = if let Some(old_size) = unsafe { size_of_own(old) } {
        size.min(old_size)
    } else {
        // Not every allocator tells a block's length. The kernel copies as far as it can, and does not fault.
        let to = [new, size];
        let from = [old, size];
        let process = thread::pid() as usize;
        // SAFETY: it writes only within the new block.
        if unsafe {
            hook::system_call(
                libc::SYS_process_vm_readv,
                [process, to.as_ptr() as usize, 1, from.as_ptr() as usize, 1, 0],
            )
        } > 0
        {
            return;
        }
        // A sandbox has forbidden that.
        let mut pages = (old.next_multiple_of(4096)..old.saturating_add(size)).step_by(4096);
        pages.find(|&page| !hook::is_readable(page)).map_or(size, |end| end - old)
    };
    // SAFETY: both have that many bytes.
    unsafe { std::ptr::copy_nonoverlapping(old as *const u8, new as *mut u8, length) };
}

/// Serves a call from the agent's memory, if it is a callback's or is about a block from there.
///
/// # Safety
///
/// The program must have made the call.
#[inline(never)]
pub unsafe fn serve(call: &Call) -> Option<usize> {
    let target = Target::of(call);
    let old = target.old_block(call);
    if !deferred::must_avoid_allocator(subscribe::Local::current()) && !memory::owns(old) {
        return None;
    }
    let new = || allocate(target.size(call, 0), target.alignment(call), target.aligned_offset(call));
    // SAFETY: the blocks and pointers are those that the program passed.
    unsafe {
        let failed = |result: usize| {
            thread::errno().set(libc::ENOMEM);
            result
        };
        Some(match target.shape {
            // The size is not known yet. The function allocates by a call of its own, which is served from here.
            shape if matches!(shape.size(), Some(Size::OfString | Size::OfWideString)) => return None,
            Shape::Reallocate(..) if target.returns_error() && call.arguments[0] == 0 => libc::EINVAL as usize,
            // Only the allocator can throw.
            Shape::Allocate(_) if target.may_throw => Some(new()).filter(|&block| block != 0)?,
            Shape::Allocate(_) => Some(new()).filter(|&block| block != 0).unwrap_or_else(|| failed(0)),
            Shape::AllocateInto(_) => match new() {
                0 => libc::ENOMEM as usize,
                block => {
                    *(call.arguments[0] as *mut usize) = block;
                    0
                }
            },
            Shape::Reallocate(..) => {
                let size = target.size(call, 0);
                let block = new();
                if block != 0 && old != 0 {
                    copy(old, block, size);
                }
                if block != 0 || target.quirk == Quirk::FreesOnFailure {
                    free(target.free.load(Relaxed), [old, 0, 0, 0, 0, 0]);
                }
                match (block, target.returns_error()) {
                    (0, true) => failed(libc::ENOMEM as usize),
                    (0, false) => failed(0),
                    (_, true) => {
                        *(call.arguments[0] as *mut usize) = block;
                        0
                    }
                    (_, false) => block,
                }
            }
            Shape::Free => {
                free(target.free.load(Relaxed), call.arguments);
                0
            }
        })
    }
}
