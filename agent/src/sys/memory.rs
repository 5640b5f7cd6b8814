//! The agent's own memory, straight from the kernel. It never uses the program's allocator.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::UnsafeCell;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use dlmalloc::Dlmalloc;
use rustix::io::{self, Errno};
use rustix::mm::{self, MapFlags, ProtFlags};
use trace::live::map_despite_lock_limit;

use super::thread::sleep_us;
use super::{arena, own_pages, sandbox};

/// Maps zeroed pages for a `T`.
pub fn map<T>() -> io::Result<NonNull<T>> {
    map_bytes(size_of::<T>()).map(NonNull::cast)
}

/// Maps zeroed pages.
pub fn map_bytes(bytes: usize) -> io::Result<NonNull<u8>> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping, at an address that the kernel picks.
    let map = |bytes| unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
    // SAFETY: so it is a new one.
    let pages = if sandbox::is_confined() { map(bytes) } else { unsafe { map_despite_lock_limit(bytes, map) } }?;
    own_pages::add(pages as usize, bytes);
    // A reading of the RSS knows the agent's memory by this pair of flags, which also keeps it out of core dumps.
    for advice in [mm::Advice::Random, mm::Advice::LinuxDontDump] {
        // SAFETY: the advice changes no contents.
        let _ = sandbox::unless_confined(|| unsafe { mm::madvise(pages, bytes, advice) });
    }
    NonNull::new(pages.cast()).ok_or(Errno::NOMEM)
}

/// Gives back what [`map`] or [`map_bytes`] returned.
///
/// # Safety
///
/// `bytes` must be the size that was mapped, and nothing may use the memory afterwards.
pub unsafe fn unmap<T: ?Sized>(pages: NonNull<T>, bytes: usize) {
    own_pages::remove(pages.addr().get());
    // SAFETY: this module made a mapping of this size there, and nothing uses it any more.
    let _ = unsafe { mm::munmap(pages.as_ptr().cast(), bytes) };
}

/// A failed allocation would abort the program, so this much is set aside for when it has used up its
/// address space. It costs nothing until it is touched.
const RESERVE_BYTES: usize = 4 << 20;
const GROWTH_BYTES: usize = 1 << 20;

#[repr(C, align(4096))]
struct Reserve(UnsafeCell<[u8; RESERVE_BYTES]>);

// SAFETY: it is handed out once, to the one heap.
unsafe impl Sync for Reserve {}

static RESERVE: Reserve = Reserve(UnsafeCell::new([0; RESERVE_BYTES]));

/// The start and end of each range that the heap has been given. Each adds half to the total, so they are few.
static RANGES: [[AtomicUsize; 2]; 64] = [const { [const { AtomicUsize::new(0) }; 2] }; 64];

fn ranges() -> impl Iterator<Item = Range<usize>> {
    RANGES.iter().map(|[start, end]| start.load(Acquire)..end.load(Relaxed)).take_while(|range| range.start != 0)
}

/// Whether an address is in the agent's heap.
pub fn owns(address: usize) -> bool {
    ranges().any(|range| range.contains(&address))
}

/// How many of the ranges belong to a heap that has been given up. Their blocks stay valid, and are never freed.
static ABANDONED_RANGES: AtomicUsize = AtomicUsize::new(0);
static IS_RESERVE_USED: AtomicBool = AtomicBool::new(false);

/// Where the heap gets its memory.
struct Pages;

// SAFETY: `alloc` returns memory that nothing else uses, and none is ever taken back.
unsafe impl dlmalloc::Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let Some([start, end]) = RANGES.get(ranges().count()) else { return (ptr::null_mut(), 0, 0) };
        let half_again = ranges().map(|range| range.len()).sum::<usize>() / 2;
        let map = |size: usize| Some((map_bytes(size).ok()?.as_ptr(), size));
        let reserve = || {
            (size <= RESERVE_BYTES && !IS_RESERVE_USED.swap(true, Relaxed))
                .then(|| (RESERVE.0.get().cast(), RESERVE_BYTES))
        };
        let sizes = [size.max(half_again), size].map(|size| size.next_multiple_of(GROWTH_BYTES));
        let Some((pages, size)) = sizes.into_iter().find_map(map).or_else(reserve) else {
            return (ptr::null_mut(), 0, 0);
        };
        end.store(pages as usize + size, Relaxed);
        start.store(pages as usize, Release);
        (pages, size, 0)
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    fn free(&self, _: *mut u8, _: usize) -> bool {
        false
    }

    fn can_release_part(&self, _: u32) -> bool {
        false
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        hook::page_size()
    }
}

struct Heap {
    locked: AtomicBool,
    blocks: UnsafeCell<Dlmalloc<Pages>>,
}

// SAFETY: `blocks` is reached only through `with`.
unsafe impl Sync for Heap {}

static HEAP: Heap =
    Heap { locked: AtomicBool::new(false), blocks: UnsafeCell::new(Dlmalloc::new_with_allocator(Pages)) };

impl Heap {
    /// Hooks allocate only under the agent's lock, so nobody waits here for long.
    fn with<T>(&self, work: impl FnOnce(&mut Dlmalloc<Pages>) -> T) -> T {
        while self.locked.swap(true, Acquire) {
            sleep_us(1);
        }
        // SAFETY: the lock is held.
        let result = work(unsafe { &mut *self.blocks.get() });
        self.locked.store(false, Release);
        result
    }
}

/// Runs `fork`, which must not allocate, with no thread inside the heap. One that serves an attacher allocates without the agent's lock.
pub fn with_heap_at_rest<T>(fork: impl FnOnce() -> T) -> T {
    HEAP.with(|_| fork())
}

/// Begins a new heap if the holder of the agent's lock has died inside this one, or a fork has left it behind there. The caller must be the next holder.
pub(super) fn recover() {
    // A thread that allocates without the agent's lock may be inside for a moment.
    let is_stuck = HEAP.locked.load(Acquire)
        && (0..100).all(|_| {
            sleep_us(1000);
            HEAP.locked.load(Acquire)
        });
    if is_stuck {
        ABANDONED_RANGES.store(ranges().count(), Relaxed);
        // SAFETY: the task that locked the heap is gone, so nothing else refers to it.
        unsafe { HEAP.blocks.get().write(Dlmalloc::new_with_allocator(Pages)) };
        HEAP.locked.store(false, Release);
    }
}

/// The global allocator of `libagent.so`.
pub struct Allocator;

// SAFETY: dlmalloc returns unused blocks of the requested size and alignment, and does not unwind.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if arena::is_in_use() {
            return arena::allocate(layout);
        }
        // SAFETY: a `Layout` has a valid alignment, and `GlobalAlloc` forbids a size of 0.
        HEAP.with(|heap| unsafe { heap.malloc(layout.size(), layout.align()) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let is_abandoned = ranges().take(ABANDONED_RANGES.load(Relaxed)).any(|range| range.contains(&(block as usize)));
        if is_abandoned || arena::is_in_use() {
            return;
        }
        // SAFETY: `GlobalAlloc` requires that `alloc` returned the block for this layout.
        HEAP.with(|heap| unsafe { heap.free(block, layout.size(), layout.align()) });
    }
}
