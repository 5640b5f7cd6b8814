//! Reads the interpreter's structures.
//!
//! A running thread's frames and their code stay mapped. But a thread that is left by `pthread_exit` or `longjmp` keeps
//! pointers to frames on its dead stack, and those lead anywhere. So a page is read only once the kernel has found it readable.

use crate::record::own_stack::PAGE_BYTES;
use crate::sys::program_memory::Integers;

const SLOTS: usize = 1024;
/// A page's number has fewer bits than this.
const ROUND_SHIFT: u32 = 45;

/// The pages that were found readable. All zeros is none.
#[repr(C)]
pub struct Memory {
    /// Added to each page's number, so that [`Memory::forget_pages`] need not clear the slots.
    round: usize,
    pages: [usize; SLOTS],
}

impl Memory {
    /// Asks the kernel again about each page.
    pub fn forget_pages(&mut self) {
        self.round = self.round.wrapping_add(1 << ROUND_SHIFT);
    }

    /// Changes whenever it forgets them.
    pub fn round(&self) -> usize {
        self.round
    }

    #[inline(always)]
    fn has_page(&mut self, address: usize) -> bool {
        let page = address / PAGE_BYTES;
        // The complement keeps an empty slot from matching the page of a null pointer.
        let tag = !page.wrapping_add(self.round);
        let slot = &mut self.pages[page % SLOTS];
        *slot == tag || {
            hook::cold_path();
            hook::is_readable(address) && {
                *slot = tag;
                true
            }
        }
    }

    /// A structure of at most a page.
    #[inline(always)]
    pub fn structure(&mut self, address: usize, bytes: usize) -> Option<Structure> {
        let is_in_one_page = address % PAGE_BYTES + bytes <= PAGE_BYTES;
        (self.has_page(address) && (is_in_one_page || self.has_page(address + bytes)))
            .then_some(Structure { address, bytes })
    }

    #[inline(always)]
    pub fn read<T: Integers>(&mut self, address: usize) -> Option<T> {
        self.structure(address, size_of::<T>()).map(|structure| structure.field(0))
    }

    /// The contents of an immutable object.
    ///
    /// # Safety
    ///
    /// The object must stay alive during `'a`.
    pub unsafe fn bytes<'a>(&mut self, address: usize, length: usize) -> Option<&'a [u8]> {
        let end = address.checked_add(length)?;
        let is_readable = (address..end).step_by(PAGE_BYTES).chain([end.checked_sub(1)?]).all(|at| self.has_page(at));
        // SAFETY: each of its pages is readable, and the caller keeps it alive.
        is_readable.then(|| unsafe { std::slice::from_raw_parts(address as *const u8, length) })
    }
}

/// Bytes that were found readable.
#[derive(Clone, Copy)]
pub struct Structure {
    address: usize,
    bytes: usize,
}

impl Structure {
    /// # Safety
    ///
    /// The bytes must be readable.
    #[inline(always)]
    pub unsafe fn at(address: usize, bytes: usize) -> Self {
        Self { address, bytes }
    }

    /// The field at an offset, which is one of the layout's and so within the structure.
    #[inline(always)]
    pub fn field<T: Integers>(self, offset: usize) -> T {
        debug_assert!(offset + size_of::<T>() <= self.bytes);
        // SAFETY: the field is within readable pages, and any bytes are a valid `T`.
        unsafe { ((self.address + offset) as *const T).read_unaligned() }
    }
}
