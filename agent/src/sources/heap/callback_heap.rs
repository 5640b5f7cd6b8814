//! Keeps callbacks out of the program's allocator, which they may have interrupted.
//!
//! What a thread allocates in a callback comes from the agent's memory, and may be freed by anyone. When it frees a
//! block of the program's, the call is deferred until it can be made safely.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use hook::Call;

use super::functions::{Shape, Size};
use super::target::Target;
use crate::subscribe::{self, deferred};
use crate::sys::memory::{self, Allocator};
use crate::sys::{fast_path, lock, thread};

/// Set once every heap function is hooked, so that no block of ours can reach the program's `free`.
static IS_ENABLED: AtomicBool = AtomicBool::new(false);

/// Just before each of our blocks: the layout of its memory, which starts one alignment before it.
type Header = Layout;

/// Call it before the first subscription, with the agent's lock held.
pub fn enable() {
    IS_ENABLED.store(true, SeqCst);
    fast_path::invalidate();
}

/// Whether the process has ever had a subscriber. Any block may be from the agent's memory from then on.
#[inline(always)]
pub fn is_enabled() -> bool {
    IS_ENABLED.load(SeqCst)
}

/// A zeroed block, or 0.
fn allocate(size: usize, alignment: usize) -> usize {
    let make = || {
        let alignment = alignment.max(size_of::<Header>()).checked_next_power_of_two()?;
        let layout = Layout::from_size_align(size.max(1).checked_add(alignment)?, alignment).ok()?;
        // SAFETY: the layout is not empty, and has room for a header before the block.
        unsafe {
            let block = std::ptr::NonNull::new(lock::hold(|| Allocator.alloc(layout)))?.add(alignment);
            block.cast::<Header>().sub(1).write(layout);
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
    unsafe { (block as *const Header).sub(1).read() }
}

/// Frees a block of ours at once, and one of the program's later, through `function`.
unsafe fn free(function: usize, arguments: [usize; 6]) {
    match arguments[0] {
        0 => {}
        // SAFETY: the block is ours, and the caller is done with it.
        block if memory::owns(block) => unsafe {
            let layout = header(block);
            lock::hold(|| Allocator.dealloc((block - layout.align()) as *mut u8, layout));
        },
        // SAFETY: the program has asked for this free, and `function` frees blocks of that allocator.
        _ if function != 0 => unsafe { deferred::push(function, arguments) },
        _ => {}
    }
}

/// Copies a block into a new one of `size` bytes.
unsafe fn copy(old: usize, new: usize, size: usize) {
    let length = if memory::owns(old) {
        // SAFETY: the block is ours.
        let layout = unsafe { header(old) };
        size.min(layout.size() - layout.align())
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
    let new = || allocate(target.size(call, 0), target.alignment(call));
    // SAFETY: the blocks and pointers are those that the program passed.
    unsafe {
        let failed = |result: usize| {
            thread::errno().set(libc::ENOMEM);
            result
        };
        Some(match target.shape {
            Shape::Allocate(Size::OfString) => return None,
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
                if block == 0 {
                    return Some(failed(0));
                }
                if old != 0 {
                    copy(old, block, size);
                }
                free(target.free.load(Relaxed), [old, 0, 0, 0, 0, 0]);
                block
            }
            Shape::Free => {
                free(target.free.load(Relaxed), call.arguments);
                0
            }
        })
    }
}
