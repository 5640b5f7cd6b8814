//! Knows which memory is the calling thread's own stack.
//!
//! That stays mapped for as long as the thread runs, so it can be read without asking. Any other stack, such as a
//! coroutine's, may have been unmapped since it was last seen, and by a system call that no hook saw.

use std::cell::Cell;
use std::ops::Range;

use crate::sys::arch::thread_pointer;
use crate::sys::environment::initial_stack_top;
use crate::sys::thread::{self, static_thread_local};

/// Protection is the same throughout an aligned block of this size.
pub const PAGE_BYTES: usize = 4096;
/// A stack pointer that is further than this below the known part is taken to be on another stack. The kernel leaves more
/// than this free below the first thread's stack.
const MAX_STEP_BYTES: usize = 64 << 20;

/// The part of its stack that a thread is known to have. All zeros is none yet.
struct Local {
    start: Cell<usize>,
    end: Cell<usize>,
    /// No address below this is on the stack: it is where the guard page was found, or what libc told the kernel. 0 if unknown.
    limit: Cell<usize>,
}

static_thread_local!(Local, "inject_stack_local");

/// Tells a thread that is about to start where its stack ends, since it may have no guard page.
///
/// # Safety
///
/// libc must have set up the storage at `pointer`, and no thread may be using it.
pub unsafe fn set_stack_limit(pointer: usize, lowest: usize) {
    let offset = (std::ptr::from_ref(Local::current()) as usize).wrapping_sub(thread_pointer());
    // SAFETY: static storage is at the same offset from every thread's pointer, and nothing else is using this thread's.
    unsafe { &*(pointer.wrapping_add(offset) as *const Local) }.limit.set(lowest);
}

/// The addresses of the thread's own stack that are known to be readable, if `stack_pointer` is on that stack.
#[inline(always)]
pub fn around(stack_pointer: usize) -> Option<Range<usize>> {
    let local = Local::current();
    let known = local.start.get()..local.end.get();
    if known.contains(&stack_pointer) { Some(known) } else { extend(local, stack_pointer) }
}

/// Follows the stack down from its top, page by page, until it comes to `stack_pointer` or to a page that cannot be read.
#[cold]
fn extend(local: &Local, stack_pointer: usize) -> Option<Range<usize>> {
    if local.end.get() == 0 {
        // libc puts a new thread's storage just above its stack, in the same mapping.
        let top = if thread::tid() == thread::pid() { initial_stack_top() } else { thread::key() };
        local.start.set(top);
        local.end.set(top);
    }
    let mut start = local.start.get();
    if stack_pointer < local.limit.get() || start.wrapping_sub(stack_pointer) > MAX_STEP_BYTES {
        return None;
    }
    while start > stack_pointer {
        if !hook::is_readable(start - 1) {
            local.limit.set(start);
            return None;
        }
        start = (start - 1) & !(PAGE_BYTES - 1);
        local.start.set(start);
    }
    Some(start..local.end.get())
}

/// Reads words of a stack without ever faulting, from a frame that is under way.
pub struct Reader {
    /// The thread's own stack if the frame is on that, and otherwise nothing.
    own: Range<usize>,
    /// The last other page that was found readable. A reader lasts for one walk, so this is not kept for long.
    page: usize,
}

impl Reader {
    pub fn from_frame(stack_pointer: usize) -> Self {
        Self { own: around(stack_pointer).unwrap_or(0..0), page: stack_pointer / PAGE_BYTES }
    }

    /// One that trusts nothing, for a stack pointer that may be wild.
    pub fn wary() -> Self {
        Self { own: 0..0, page: usize::MAX }
    }

    pub fn is_on_own_stack(&self) -> bool {
        !self.own.is_empty()
    }

    /// Whether an address is on the thread's own stack, and the reader started there.
    #[inline(always)]
    pub fn trusts(&self, address: usize) -> bool {
        self.own.contains(&address)
    }

    #[inline(always)]
    pub fn read(&mut self, address: usize) -> Option<usize> {
        address.is_multiple_of(size_of::<usize>()).then_some(())?;
        if !self.trusts(address) && address / PAGE_BYTES != self.page {
            hook::is_readable(address).then_some(())?;
            self.page = address / PAGE_BYTES;
        }
        // SAFETY: the word is aligned. It is on this thread's stack, or in a page that was found readable during this walk.
        Some(unsafe { (address as *const usize).read_volatile() })
    }
}
