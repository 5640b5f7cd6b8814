//! Clears new blocks for a scan. A pointer that a block's last owner has left in it would hide a leak.

use std::ops::Range;

use hook::symbols::Exports;
use hook::{Call, system_call};
use trace::record::Owner;

use super::functions::Size;
use super::target::Target;
use crate::record::modules::{LoadedModule, modules};
use crate::subscribe::{self, abi};
use crate::sys::lock::Held;
use crate::sys::sandbox;

/// From this size on, the kernel is asked which pages are in memory. The others have nothing to clear.
const LARGE_BYTES: usize = 64 << 10;
const PAGES_AT_ONCE: usize = 256;

/// `malloc_usable_size`.
pub type UsableSize = unsafe extern "C" fn(usize) -> usize;

/// The function that tells the size of the blocks that a module's `symbol` returns, if it is certain to know them.
pub fn usable_size_for(held: Held<'_>, symbol: &str, loaded: &LoadedModule) -> Option<UsableSize> {
    let replaces_realloc = |other: &LoadedModule| {
        !matches!(other.owner, Owner::Libc | Owner::Loader) && Exports::of(&other.module).function("realloc").is_some()
    };
    let has_other_realloc = || modules(held).iter().any(replaces_realloc);
    // An `operator new` may have a pool of its own, and libc's `reallocarray` calls whichever `realloc` the program has.
    let passes_on =
        symbol.starts_with("_Z") || symbol == "reallocarray" && loaded.owner == Owner::Libc && has_other_realloc();
    let function = Exports::of(&loaded.module).function("malloc_usable_size").filter(|_| !passes_on)?;
    // SAFETY: the function has that signature in every allocator.
    Some(unsafe { std::mem::transmute::<usize, UsableSize>(function.address) })
}

impl Target {
    /// How much of a block the program may use, if the allocator tells. A subscriber may have supplied the block itself.
    ///
    /// # Safety
    ///
    /// The block must be a live one of this function's allocator.
    pub unsafe fn usable_bytes(&self, block: usize) -> Option<usize> {
        let usable_size = self.usable_size.filter(|_| block != 0 && !subscribe::wants(abi::HEAP_CALL))?;
        // SAFETY: the caller answers for the block.
        Some(unsafe { usable_size(block) })
    }

    /// How many more words than it has asked for the program may keep pointers in.
    ///
    /// # Safety
    ///
    /// As for [`Target::usable_bytes`].
    #[inline(always)]
    pub unsafe fn slack_words(&self, block: usize, size: usize) -> u16 {
        // SAFETY: the caller answers for the block.
        let usable = unsafe { self.usable_bytes(block) }.unwrap_or(0);
        (usable / 8).saturating_sub(size / 8).min(u16::MAX.into()) as u16
    }
}

/// Writes only where there is something to clear, so that an untouched page stays out of memory.
///
/// # Safety
///
/// The range must be writable, and unused.
unsafe fn clear_words(range: Range<usize>) {
    for address in (range.start.next_multiple_of(8)..range.end & !7).step_by(8) {
        let word = address as *mut usize;
        // SAFETY: the word is aligned, and within the range.
        unsafe {
            if word.read_volatile() != 0 {
                word.write_volatile(0);
            }
        }
    }
}

/// # Safety
///
/// As for [`clear_words`].
#[inline(never)]
unsafe fn clear_resident(range: Range<usize>) {
    let page_bytes = hook::page_size();
    let mut resident = [0u8; PAGES_AT_ONCE];
    for first in (range.start & !(page_bytes - 1)..range.end).step_by(PAGES_AT_ONCE * page_bytes) {
        let length = (range.end - first).min(PAGES_AT_ONCE * page_bytes);
        let arguments = [first, length, resident.as_mut_ptr() as usize, 0, 0, 0];
        // SAFETY: the kernel writes one byte for each page, and there is room for them.
        if sandbox::RESIDENT_PAGES.run(|| unsafe { system_call(libc::SYS_mincore, arguments) }) != Some(0) {
            return;
        }
        for (page, _) in (first..first + length).step_by(page_bytes).zip(resident).filter(|(_, bits)| bits & 1 == 1) {
            // SAFETY: it is a part of the caller's range.
            unsafe { clear_words(page.max(range.start)..(page + page_bytes).min(range.end)) };
        }
    }
}

/// Clears the block that `call` has just returned, after the first `kept_bytes`.
///
/// # Safety
///
/// The program must not have been given the block yet.
#[inline(never)]
pub unsafe fn new_block(call: &Call, block: usize, kept_bytes: usize) {
    if block == 0 || subscribe::wants(abi::HEAP_CALL) {
        return;
    }
    let target = Target::of(call);
    let size = target.size(call, block);
    let is_filled = matches!(target.shape.size(), Some(Size::OfString | Size::OfWideString));
    // SAFETY: the block is live, and only the part of it that has no contents yet is changed.
    unsafe {
        let range =
            block + if is_filled { size } else { kept_bytes }..block + target.usable_bytes(block).unwrap_or(size);
        if range.len() < LARGE_BYTES { clear_words(range) } else { clear_resident(range) }
    }
}
