//! An allocator for the commands, whose large tables are looked up at random.

use std::alloc::{GlobalAlloc, Layout, System};

const LEAST_BYTES: usize = 8 << 20;

/// The system's allocator, which asks for huge pages for large blocks. Many systems give those only on request.
pub struct HugePages;

fn advise(block: *mut u8, size: usize) -> *mut u8 {
    if size >= LEAST_BYTES && !block.is_null() {
        let before = block.addr() % hook::page_size();
        // SAFETY: this advice changes no contents.
        unsafe { libc::madvise(block.wrapping_sub(before).cast(), size + before, libc::MADV_HUGEPAGE) };
    }
    block
}

// SAFETY: each call is passed on unchanged to an allocator that keeps the same contract.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl GlobalAlloc for HugePages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        advise(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        advise(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        advise(unsafe { System.realloc(block, layout, size) }, size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { System.dealloc(block, layout) }
    }
}
