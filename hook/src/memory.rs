//! Reads this process's memory at addresses that may be bad.
//!
//! The kernel is asked about each page before it is touched, through a system call that sandboxes allow. Only a thread
//! that unmaps the page between the question and the read can still cause a fault.

use crate::system_call;

/// Protection is the same throughout an aligned block of this size, whatever the size of a page.
const SMALLEST_PAGE_BYTES: usize = 4096;

/// Whether the aligned word that holds `address` can be read, and so its whole page. The memory is not touched.
pub fn is_readable(address: usize) -> bool {
    // SAFETY: the kernel reads the new signal mask, then rejects the invalid `how`, so the call changes nothing.
    let result = unsafe { system_call(libc::SYS_rt_sigprocmask, [usize::MAX, address & !7, 0, 8, 0, 0]) };
    address >= 8 && result == -(libc::EINVAL as isize)
}

/// The bytes from `start` up to the first that cannot be read.
fn readable_bytes(start: usize) -> impl Iterator<Item = u8> {
    (start..usize::MAX).map_while(move |address| {
        let is_new_page = address == start || address.is_multiple_of(SMALLEST_PAGE_BYTES);
        // SAFETY: the kernel has just read from this page. A volatile read never becomes a call to `memcpy` or
        // `strlen`, which a sanitizer may have replaced.
        (!is_new_page || is_readable(address)).then(|| unsafe { (address as *const u8).read_volatile() })
    })
}

/// Copies from `address` until `buffer` is full or a byte cannot be read. Returns how many bytes it has copied.
pub fn read_memory(address: usize, buffer: &mut [u8]) -> usize {
    buffer.iter_mut().zip(readable_bytes(address)).map(|(place, byte)| *place = byte).count()
}

/// The length of the C string at `address`, if its NUL is within the first `limit` bytes and all up to it can be read.
pub fn c_string_length(address: usize, limit: usize) -> Option<usize> {
    readable_bytes(address).take(limit).position(|byte| byte == 0)
}

#[cfg(test)]
mod tests {
    use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

    use super::*;

    /// The end of two readable pages, which are full of `x` but for `last_byte`. An unreadable page follows.
    fn end_of_readable_pages(last_byte: u8) -> usize {
        let page = crate::page_size();
        // SAFETY: every access is within the new mapping, which is never unmapped.
        unsafe {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let start = mm::mmap_anonymous(std::ptr::null_mut(), 3 * page, access, MapFlags::PRIVATE).unwrap();
            let end = start.cast::<u8>().add(2 * page);
            start.write_bytes(b'x', 2 * page);
            end.sub(1).write(last_byte);
            mm::mprotect(end.cast(), page, MprotectFlags::empty()).unwrap();
            end as usize
        }
    }

    #[test]
    fn a_copy_stops_at_the_first_unreadable_byte() {
        let end = end_of_readable_pages(b'y');
        let mut buffer = vec![0; 2 * crate::page_size()];
        assert_eq!(read_memory(end - 3, &mut buffer), 3);
        assert_eq!(&buffer[..4], b"xxy\0");
        assert_eq!(read_memory(end - 3, &mut buffer[..2]), 2);
        assert_eq!(read_memory(end - crate::page_size() - 5, &mut buffer), crate::page_size() + 5);
        for bad in [0, 1, 8, end, usize::MAX - 1, usize::MAX] {
            assert_eq!(read_memory(bad, &mut buffer), 0, "{bad:#x}");
        }
    }

    #[test]
    fn a_string_has_a_length_only_if_it_ends_within_readable_memory_and_the_limit() {
        let end = end_of_readable_pages(0);
        assert_eq!(c_string_length(end - 4100, usize::MAX), Some(4099));
        assert_eq!(c_string_length(end - 4, 4), Some(3));
        assert_eq!(c_string_length(end - 4, 3), None);
        assert_eq!(c_string_length(end_of_readable_pages(b'x') - 4, 100), None);
        assert_eq!(c_string_length(0, 100), None);
    }
}
