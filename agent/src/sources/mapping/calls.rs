//! The system calls that change the address space. Adding one is one row here, and its case in `effects`.

use std::ffi::CStr;

use crate::record::CallNames;

/// Each call's number and name.
pub const CALLS: &[(i64, &CStr)] = &[
    (libc::SYS_mmap, c"mmap"),
    (libc::SYS_munmap, c"munmap"),
    (libc::SYS_mremap, c"mremap"),
    (libc::SYS_brk, c"brk"),
    (libc::SYS_madvise, c"madvise"),
    (libc::SYS_mprotect, c"mprotect"),
    (libc::SYS_pkey_mprotect, c"pkey_mprotect"),
    (libc::SYS_shmat, c"shmat"),
    (libc::SYS_shmdt, c"shmdt"),
    (libc::SYS_remap_file_pages, c"remap_file_pages"),
    (libc::SYS_process_madvise, c"process_madvise"),
];

pub static CALL_NAMES: CallNames = CallNames::new(CALLS.len(), name_at);

#[inline(always)]
pub fn name_at(index: usize) -> &'static CStr {
    let (_, name) = CALLS[index];
    name
}

/// The row of a system call, if it is one of these.
#[inline(always)]
pub fn index_of(number: i64) -> Option<usize> {
    CALLS.iter().position(|&(known, _)| known == number)
}
