//! Notices that the process is a forked child, however it was made.
//!
//! A few words lie in a page that the kernel fills with zeros in a child (`MADV_WIPEONFORK`). Each is defined so that
//! zero is what a child needs: the lock is free, no image is current, and no fast path is valid.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use hook::system_call;

use super::arch::MAX_PAGE_BYTES;
use super::thread;

/// The words that are zero in a forked child.
pub struct WipedPage {
    /// The futex of the agent's lock.
    pub(super) lock: AtomicU32,
    /// The complement of the current image's serial number, so that a thread whose own number is still 0 matches none.
    image: AtomicU32,
    /// The number of the current epoch of the fast paths.
    pub(super) epoch: AtomicU32,
}

const MIN_PAGE_BYTES: usize = 4096;
const ALIGNMENT_SLACK: usize = MAX_PAGE_BYTES - MIN_PAGE_BYTES;

/// Holds one whole page of any size. It is static so that a hook reaches it without loading a pointer; whole pages
/// of `.bss` are anonymous memory, which the advice needs.
#[repr(C, align(4096))]
struct Area([AtomicU32; (MAX_PAGE_BYTES + ALIGNMENT_SLACK) / 4]);

static AREA: Area = Area([const { AtomicU32::new(0) }; _]);
static KERNEL_WIPES: AtomicBool = AtomicBool::new(false);
/// How many images this memory has been part of.
static SERIAL: AtomicU32 = AtomicU32::new(0);
/// The process of the current image.
static PID: AtomicU32 = AtomicU32::new(0);

#[inline(always)]
pub(super) fn wiped_page() -> &'static WipedPage {
    let start = &raw const AREA;
    let padding = (start as usize).wrapping_neg() & ALIGNMENT_SLACK;
    // SAFETY: the area has room for a page after the padding, and any atomic words are a valid `WipedPage`.
    unsafe { &*start.byte_add(padding).cast() }
}

/// Asks the kernel to wipe the page in every child.
pub(super) fn watch() {
    let page = std::ptr::from_ref(wiped_page()) as usize;
    // SAFETY: the page holds nothing but the words above, and advice that does not exist does nothing.
    let accepts = |advice: i32| unsafe { system_call(libc::SYS_madvise, [page, 1, advice as usize, 0, 0, 0]) } == 0;
    // qemu-user accepts any advice, and follows none.
    KERNEL_WIPES.store(accepts(libc::MADV_WIPEONFORK) && !accepts(i32::MAX), Relaxed);
}

/// Gives the calling process a new image, and makes that the current one.
pub fn begin_image() {
    PID.store(thread::pid(), Relaxed);
    wiped_page().image.store(!(SERIAL.fetch_add(1, Relaxed) + 1), Relaxed);
}

/// The serial number of the latest image, from 1. A forked child's is one more than its parent's.
pub fn image_serial() -> u32 {
    SERIAL.load(Relaxed)
}

/// Whether the image with this serial number is the one that the process is running.
#[inline(always)]
pub fn is_current(serial: u32) -> bool {
    wiped_page().image.load(Relaxed) == !serial
}

/// Whether the caller is the current image's process, and not a child that shares its memory, as after `vfork`.
pub fn is_own_process() -> bool {
    PID.load(Relaxed) == thread::pid()
}

/// Whether the caller is a child that runs in the memory of the current image's process, as after `vfork`.
pub fn shares_memory() -> bool {
    !is_own_process() && !is_new_child()
}

/// Whether no image is current: the agent has not started, or the kernel has wiped the page.
#[inline(always)]
pub(super) fn lacks_image() -> bool {
    wiped_page().image.load(Relaxed) == 0
}

/// Whether the caller is a child with memory of its own, which has not begun an image yet.
pub(super) fn is_new_child() -> bool {
    const KCMP_VM: usize = 1;
    let has_own_memory = || {
        let arguments = [thread::pid() as usize, PID.load(Relaxed) as usize, KCMP_VM, 0, 0, 0];
        // SAFETY: the call only compares two processes.
        unsafe { system_call(libc::SYS_kcmp, arguments) > 0 }
    };
    lacks_image() || !KERNEL_WIPES.load(Relaxed) && !is_own_process() && has_own_memory()
}
