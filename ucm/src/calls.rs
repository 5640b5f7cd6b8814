//! The mapping calls: as `ucm_NAME`, which raises its events with or without hooks, and as `ucm_orig_NAME`,
//! which raises none.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::abi;

unsafe extern "C" {
    /// libc's copy of the program break.
    static mut __curbrk: usize;
}

thread_local! {
    static IN_OWN_SBRK: Cell<bool> = const { Cell::new(false) };
}

type Make = unsafe fn(c_long, [usize; 6]) -> isize;

unsafe fn quietly(number: c_long, arguments: [usize; 6]) -> isize {
    // SAFETY: the client has asked for this system call, and answers for its arguments.
    unsafe { (agent::internal::dispatcher().unhooked)(number, &arguments) }
}

unsafe fn with_events(number: c_long, arguments: [usize; 6]) -> isize {
    // SAFETY: the client has asked for this system call, and answers for its arguments.
    unsafe { (agent::internal::dispatcher().published)(number, &arguments) }
}

fn fail(errno: c_int) -> isize {
    // SAFETY: it points to this thread's `errno`.
    unsafe { *libc::__errno_location() = errno };
    -1
}

fn as_libc(result: isize) -> isize {
    if (-4095..0).contains(&result) { fail(-result as c_int) } else { result }
}

macro_rules! both_forms {
    ($($loud:ident, $quiet:ident: $body:ident($($name:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $loud($($name: $type),*) -> isize {
            // SAFETY: the client has asked for this system call, and answers for its arguments.
            unsafe { $body(with_events, &[$($name as usize),*]) }
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $quiet($($name: $type),*) -> isize {
            // SAFETY: the client has asked for this system call, and answers for its arguments.
            unsafe { $body(quietly, &[$($name as usize),*]) }
        }
    )*};
}

unsafe fn plain<const NUMBER: c_long>(make: Make, arguments: &[usize]) -> isize {
    // SAFETY: the client has asked for this system call, and answers for its arguments.
    as_libc(unsafe { make(NUMBER, std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0))) })
}

type Body = unsafe fn(Make, &[usize]) -> isize;
const MMAP: Body = plain::<{ libc::SYS_mmap }>;
const MUNMAP: Body = plain::<{ libc::SYS_munmap }>;
const SHMAT: Body = plain::<{ libc::SYS_shmat }>;
const SHMDT: Body = plain::<{ libc::SYS_shmdt }>;
const MADVISE: Body = plain::<{ libc::SYS_madvise }>;

both_forms! {
    ucm_mmap, ucm_orig_mmap: MMAP(address: usize, size: usize, prot: c_int, flags: c_int, file: c_int, offset: i64);
    ucm_munmap, ucm_orig_munmap: MUNMAP(address: usize, size: usize);
    ucm_mremap, ucm_orig_mremap: remap(address: usize, old_size: usize, new_size: usize, flags: c_int, new_address: usize);
    ucm_shmat, ucm_orig_shmat: SHMAT(segment: c_int, address: usize, flags: c_int);
    ucm_shmdt, ucm_orig_shmdt: SHMDT(address: usize);
    ucm_madvise, ucm_orig_madvise: MADVISE(address: usize, size: usize, advice: c_int);
    ucm_brk, ucm_orig_brk: set_break(address: usize);
    ucm_sbrk, ucm_orig_sbrk: move_break(distance: isize);
}

unsafe fn remap(make: Make, arguments: &[usize]) -> isize {
    let &[address, old_size, new_size, flags, last] = arguments else { return fail(libc::EINVAL) };
    // SAFETY: the client has asked for this system call, and answers for its arguments.
    unsafe { plain::<{ libc::SYS_mremap }>(make, &[address, old_size, new_size, flags, abi::new_address(flags, last)]) }
}

pub fn break_in_libc() -> usize {
    // SAFETY: a word that libc keeps for the life of the process.
    unsafe { __curbrk }
}

unsafe fn set_break(make: Make, arguments: &[usize]) -> isize {
    // SAFETY: the client has asked for this break, and libc's copy of it must be kept up to date.
    unsafe { __curbrk = make(libc::SYS_brk, [arguments[0], 0, 0, 0, 0, 0]) as usize };
    if break_in_libc() < arguments[0] { fail(libc::ENOMEM) } else { 0 }
}

unsafe fn move_break(make: Make, arguments: &[usize]) -> isize {
    // SAFETY: the first call only asks where the break is; the client has asked for the second.
    unsafe {
        set_break(quietly, &[0]);
        let old = break_in_libc();
        let outer = IN_OWN_SBRK.replace(true);
        let failed = set_break(make, &[old.wrapping_add(arguments[0])]) != 0;
        IN_OWN_SBRK.set(outer);
        if failed { -1 } else { old as isize }
    }
}

/// The addresses of a global function or variable. The range is empty if no module has it.
pub fn symbol_range(name: &CStr) -> Range<usize> {
    const RTLD_DL_SYMENT: c_int = 1;
    // SAFETY: `dladdr1` fills in both when it succeeds.
    unsafe {
        let start = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        let mut symbol = null_mut();
        libc::dladdr1(start, &mut std::mem::zeroed(), &mut symbol, RTLD_DL_SYMENT);
        let size = symbol.cast::<libc::Elf64_Sym>().as_ref().map_or(0, |symbol| symbol.st_size as usize);
        start as usize..start as usize + size
    }
}

/// Whether the `brk` system call that is under way was made for `sbrk`.
pub fn is_in_sbrk() -> bool {
    static SBRK: OnceLock<Range<usize>> = OnceLock::new();
    let sbrk = SBRK.get_or_init(|| symbol_range(c"__sbrk"));
    let mut frames = [null_mut(); 24];
    // SAFETY: it writes at most that many frames.
    unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as c_int) };
    IN_OWN_SBRK.get() || frames.iter().any(|frame| sbrk.contains(&frame.addr()))
}

/// Makes one of each call, through libc.
pub fn make_each() {
    const BYTES: usize = 64 << 10;
    // SAFETY: each call is on memory that an earlier one here has made, or fails.
    unsafe {
        let range = libc::mmap(null_mut(), BYTES, libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        libc::madvise(range, BYTES, libc::MADV_DONTNEED);
        libc::munmap(libc::mremap(range, BYTES, BYTES, 0), BYTES);
        let segment = libc::shmget(libc::IPC_PRIVATE, BYTES, 0o600);
        libc::shmdt(libc::shmat(segment, null_mut(), 0));
        libc::shmctl(segment, libc::IPC_RMID, null_mut());
        // The kernel refuses both, so another thread's heap is safe.
        libc::sbrk(isize::MAX / 2);
        libc::brk(std::ptr::without_provenance_mut(isize::MAX as usize));
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucm_vm_mmap(address: usize, size: usize) {
    agent::report_map(address, size);
}

#[unsafe(no_mangle)]
pub extern "C" fn ucm_vm_munmap(address: usize, size: usize) {
    agent::report_unmap(address, size);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucm_dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
    // SAFETY: the client answers for the path and for the library's constructors. New libraries are hooked however they are opened.
    unsafe { libc::dlopen(path, flags) }
}
