//! Copies the program's strings. A `char *` may point anywhere, and another thread may unmap that at any moment.
//!
//! So the kernel does the copying, with `process_vm_readv`. A seccomp filter may kill for that call. Under one that does,
//! or that was inherited and so cannot be looked at, the kernel is only asked whether the page can be read.

use std::sync::Once;

use hook::system_call;

use crate::record::own_stack::PAGE_BYTES;
use crate::sys::{sandbox, thread};

/// Finds out whether the process has inherited a filter.
pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let mut buffer = vec![0; 64 << 10];
        let status = sandbox::unless_confined(|| trace::file::read_small(c"/proc/thread-self/status", &mut buffer));
        if !status.is_ok_and(|status| status.split(|&byte| byte == b'\n').any(|line| line == b"Seccomp:\t0")) {
            sandbox::KERNEL_COPY.withdraw();
        }
    });
}

/// Fills `into` from within one page, and returns whether that could be read.
fn copy_from_page(address: usize, into: &mut [u8]) -> bool {
    let local = [into.as_mut_ptr() as usize, into.len()];
    let remote = [address, into.len()];
    let by_kernel = sandbox::KERNEL_COPY.run(|| {
        let arguments = [thread::tid() as usize, &raw const local as usize, 1, &raw const remote as usize, 1, 0];
        // SAFETY: the kernel writes only to `into`.
        let result = unsafe { system_call(libc::SYS_process_vm_readv, arguments) };
        (result >= 0 || result == -(libc::EFAULT as isize)).then_some(result > 0)
    });
    by_kernel.flatten().unwrap_or_else(|| hook::read_memory(address, into) == into.len())
}

/// Copies until `into` is full or a page cannot be read, and returns the count. With `ends_at_nul`, no page after the one
/// with a NUL is touched.
pub fn copy(address: usize, into: &mut [u8], ends_at_nul: bool) -> usize {
    let mut copied = 0;
    while address != 0 && copied < into.len() {
        let from = address.wrapping_add(copied);
        let length = (PAGE_BYTES - from % PAGE_BYTES).min(into.len() - copied);
        let part = &mut into[copied..][..length];
        if !copy_from_page(from, part) {
            break;
        }
        copied += length;
        if ends_at_nul && part.contains(&0) {
            break;
        }
    }
    copied
}
