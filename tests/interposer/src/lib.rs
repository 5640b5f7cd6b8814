//! Prints a line on stderr for each `malloc` of 100,000 bytes and each `mmap` of 10 MiB.

use libc::{c_int, c_void, off_t, size_t};
use redhook::{hook, real};

fn tell(line: &str) {
    // SAFETY: `write` reads only the bytes of the slice.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

hook! {
    unsafe fn malloc(size: size_t) -> *mut c_void => on_malloc {
        if size == 100_000 {
            tell("malloc\n");
        }
        // SAFETY: the program's own arguments go unchanged to the function that it called.
        unsafe { real!(malloc)(size) }
    }
}

hook! {
    unsafe fn mmap(at: *mut c_void, size: size_t, prot: c_int, flags: c_int, file: c_int, offset: off_t) -> *mut c_void => on_mmap {
        if size == 10 << 20 {
            tell("mmap\n");
        }
        // SAFETY: the program's own arguments go unchanged to the function that it called.
        unsafe { real!(mmap)(at, size, prot, flags, file, offset) }
    }
}
