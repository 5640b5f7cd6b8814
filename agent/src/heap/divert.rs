//! Keeps callbacks out of the program's allocator, which they may have interrupted.
//!
//! What a sheltered thread allocates comes from the agent's memory, and may be freed by anyone. When it
//! frees a block of the program's, the call is put off until it can be made safely.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hook::Call;

use super::functions::{Shape, Size};
use super::scope::in_allocator;
use super::target::Target;
use crate::memory::{self, Allocator};
use crate::queue::Queue;
use crate::state;
use crate::thread::Thread;

/// Set once every heap function is hooked, so that no block of ours can reach the program's `free`.
static ARMED: AtomicBool = AtomicBool::new(false);
/// The frees that any thread may make now. Theirs may never make another heap call.
static DUE: PutOff = Queue::new();

/// Functions to call, and their arguments.
pub type PutOff = Queue<(usize, [usize; 6])>;

/// Just before each of our blocks: the layout of its memory, which starts one alignment before it.
type Header = Layout;

pub fn arm() {
    if super::is_gated() {
        hook::gate::close();
    }
    ARMED.store(true, Relaxed);
}

#[inline(always)]
pub fn is_armed() -> bool {
    ARMED.load(Relaxed)
}

fn is_sheltered(thread: &Thread) -> bool {
    thread.has_state.get() || thread.hub.is_sheltered()
}

/// A zeroed block, or 0.
fn allocate(size: usize, alignment: usize) -> usize {
    let make = || {
        let alignment = alignment.max(size_of::<Header>()).checked_next_power_of_two()?;
        let layout = Layout::from_size_align(size.max(1).checked_add(alignment)?, alignment).ok()?;
        // SAFETY: the layout is not empty, and has room for a header before the block.
        unsafe {
            let block = std::ptr::NonNull::new(state::exclusive(|| Allocator.alloc(layout)))?.add(alignment);
            block.cast::<Header>().sub(1).write(layout);
            block.write_bytes(0, size);
            Some(block.as_ptr() as usize)
        }
    };
    make().unwrap_or(0)
}

/// # Safety
///
/// The block must be one of ours.
unsafe fn header(block: usize) -> Header {
    // SAFETY: the caller's promise.
    unsafe { (block as *const Header).sub(1).read() }
}

/// Frees a block of ours at once, and one of the program's later, through `function`.
unsafe fn free(function: usize, arguments: [usize; 6]) {
    match arguments[0] {
        0 => {}
        // SAFETY: the block is ours, and the caller is done with it.
        block if memory::owns(block) => unsafe {
            let layout = header(block);
            state::exclusive(|| Allocator.dealloc((block - layout.align()) as *mut u8, layout));
        },
        _ if function != 0 => Thread::current().put_off.push((function, arguments)),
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
        let ([to, from], process) = ([[new, size], [old, size]], crate::thread::pid() as usize);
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

/// Serves a call from the agent's memory, if it is a sheltered thread's or is about a block from there.
///
/// # Safety
///
/// The program must have made the call.
#[inline(never)]
pub unsafe fn serve(thread: &Thread, call: &Call) -> Option<usize> {
    let (target, sheltered) = (Target::of(call), is_sheltered(thread));
    let old = target.old_block(call);
    if !sheltered && !memory::owns(old) {
        return None;
    }
    let new = || allocate(target.size(call, 0), target.alignment(call));
    // SAFETY: the blocks and pointers are those that the program passed, and `errno` is this thread's.
    unsafe {
        let failed = |result: usize| {
            *libc::__errno_location() = libc::ENOMEM;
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
                let (size, block) = (target.size(call, 0), new());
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

/// Lets any thread make this one's frees, if it has left its last callback and is in no heap call.
#[inline(always)]
pub fn hand_over(thread: &Thread) {
    #[cold]
    fn move_all(thread: &Thread) {
        if !is_sheltered(thread) && !in_allocator(thread, &raw const thread as usize) {
            std::iter::from_fn(|| thread.put_off.pop()).for_each(|call| DUE.push(call));
        }
    }
    if !thread.put_off.is_empty() {
        move_all(thread);
    }
}

/// Makes the frees that were put off. The thread must be outside the allocator, as it is when its
/// outermost call returns; the end of a mapping call is no such sign.
#[inline(always)]
pub fn catch_up(thread: &Thread) {
    hand_over(thread);
    if !DUE.is_empty() && !is_sheltered(thread) && !thread.catching_up.replace(true) {
        // SAFETY: each is a call that the program has made, and `errno` is this thread's.
        unsafe {
            let saved = *libc::__errno_location();
            while let Some((function, [a, b, c, ..])) = DUE.pop() {
                std::mem::transmute::<usize, extern "C" fn(usize, usize, usize)>(function)(a, b, c);
            }
            *libc::__errno_location() = saved;
        }
        thread.catching_up.set(false);
    }
}
