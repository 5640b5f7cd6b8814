//! Provokes each kind of event, and checks that it arrives.

use std::ffi::{CStr, c_void};
use std::hint::black_box;
use std::ptr::null_mut;
use std::sync::Arc;

use super::{Error, Event, Events, Lock, Subscriber};
use crate::sys::thread::tid;

/// A multiple of every page size.
const BYTES: usize = 64 << 10;

/// The kind of event, the call that it must name, a name for the test, and what provokes it.
type Probe = (Events, &'static str, &'static str, unsafe fn());

unsafe fn map() -> *mut c_void {
    // SAFETY: a new mapping.
    unsafe { libc::mmap(null_mut(), BYTES, libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) }
}

unsafe fn use_heap() {
    // SAFETY: each block is used once.
    unsafe {
        libc::free(black_box(libc::realloc(black_box(libc::malloc(1)), 100)));
        libc::free(black_box(libc::calloc(1, 1)));
    }
}

unsafe fn use_range() {
    // SAFETY: each call is on the range that the first has mapped, or fails.
    unsafe {
        let range = map();
        libc::mprotect(range, BYTES, libc::PROT_NONE);
        libc::madvise(range, BYTES, libc::MADV_DONTNEED);
        libc::munmap(libc::mremap(range, BYTES, BYTES, 0), BYTES);
    }
}

unsafe fn unmap_by_number() {
    // SAFETY: the range is new.
    unsafe { libc::syscall(libc::SYS_munmap, map(), BYTES) };
}

unsafe fn use_segment() {
    // SAFETY: each call is on the segment that the first has made, or fails.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, BYTES, 0o600);
        let range = libc::shmat(segment, null_mut(), 0);
        libc::shmctl(segment, libc::IPC_RMID, null_mut());
        libc::shmdt(range);
    }
}

unsafe fn use_library() {
    // Small parts of glibc that hardly a program has loaded.
    const LIBRARIES: [&CStr; 2] = [c"libanl.so.1", c"libBrokenLocale.so.1"];
    for name in LIBRARIES {
        // SAFETY: their constructors do nothing.
        unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY).as_mut().map(|library| libc::dlclose(library)) };
    }
}

/// A failure is an event too, and touches no device.
unsafe fn use_gpu() {
    type Allocate = unsafe extern "C" fn(*mut u64, usize) -> i32;
    // SAFETY: that is its signature, and it refuses a null pointer and a size of 0.
    unsafe {
        let allocate: Option<Allocate> = std::mem::transmute(libc::dlsym(driver(), c"cuMemAlloc_v2".as_ptr()));
        if let Some(allocate) = allocate {
            allocate(null_mut(), 0);
        }
    }
}

fn driver() -> *mut c_void {
    // SAFETY: it is only loaded.
    unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) }
}

const PROBES: &[Probe] = &[
    (Events::ALLOC, "malloc", "malloc", use_heap),
    (Events::ALLOC, "calloc", "calloc", use_heap),
    (Events::ALLOC, "realloc", "realloc", use_heap),
    (Events::FREE, "free", "free", use_heap),
    (Events::MAP, "mmap", "mmap", use_range),
    (Events::MAP, "shmat", "shmat", use_segment),
    (Events::PROTECT, "mprotect", "mprotect", use_range),
    (Events::UNMAP, "munmap", "munmap", use_range),
    (Events::UNMAP, "mremap", "mremap", use_range),
    (Events::UNMAP, "madvise", "madvise", use_range),
    (Events::UNMAP, "shmdt", "shmdt", use_segment),
    (Events::UNMAP, "munmap", "syscall", unmap_by_number),
    (Events::FUNCTIONS, "self-test", "region", || drop(super::region("self-test"))),
    (Events::GPU, "cuMemAlloc_v2", "cuMemAlloc_v2", use_gpu),
    (Events::MODULES, "dlopen", "dlopen", use_library),
    (Events::MODULES, "dlclose", "dlclose", use_library),
];

fn cause(event: &Event) -> &'static str {
    match *event {
        Event::Alloc { call, .. }
        | Event::AllocFailed { call, .. }
        | Event::Free { call, .. }
        | Event::Map { call, .. }
        | Event::Unmap { call, .. } => call,
        Event::Enter { function, .. } | Event::Exit { function, .. } => function,
        Event::Protect { .. } => "mprotect",
        Event::Load { .. } => "dlopen",
        Event::Unload { .. } => "dlclose",
        Event::GpuAlloc(memory)
        | Event::GpuFree(memory)
        | Event::GpuAllocFailed(memory, _)
        | Event::GpuMap(memory)
        | Event::GpuUnmap(memory) => memory.call,
    }
}

/// Makes calls that cause each of `events`. Fails with [`Error::Missing`], which names the calls, if
/// any event does not arrive. Where there is no CUDA driver, there is no GPU event to miss.
///
/// ```
/// use inject_agent::Events;
///
/// inject_agent::self_test(Events::HEAP | Events::MAPPINGS | Events::MODULES)?;
/// # Ok::<(), inject_agent::Error>(())
/// ```
pub fn self_test(events: Events) -> Result<(), Error> {
    let mut missing = Vec::new();
    let tester = tid();
    let applies = |&&(kind, ..): &&Probe| kind.intersects(events) && (kind != Events::GPU || !driver().is_null());
    for &(kind, call, name, provoke) in PROBES.iter().filter(applies) {
        let arrived = Arc::new(Lock::new(false));
        let note = move |arrived: &mut bool, event: &Event| *arrived |= cause(event) == call && tid() == tester;
        match Subscriber::new(kind).subscribe_with(arrived.clone(), note) {
            // SAFETY: each touches only what it makes itself.
            Ok(_subscription) => unsafe { provoke() },
            Err(Error::Unsupported) => {}
            Err(error) => return Err(error),
        }
        if !*arrived.lock() {
            missing.push(name);
        }
    }
    if missing.is_empty() { Ok(()) } else { Err(Error::Missing(missing)) }
}
