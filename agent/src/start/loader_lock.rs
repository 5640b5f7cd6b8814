//! Runs code while no other thread is in `dlopen` or `dlclose`, so that every module in the loader's list is relocated.
//!
//! glibc has no call for taking that lock. But `dlsym` holds it while it runs the resolver of an indirect function, and
//! `libagent.so` exports one whose resolver is [`run_pending`].

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use protocol::attach::UNDER_LOADER_LOCK;

/// Null, or a pointer to the `&mut dyn FnMut()` of a thread that is in [`with`].
static PENDING: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// Runs the work that is waiting for the loader's lock, and resolves to no function.
pub extern "C" fn run_pending() -> usize {
    // SAFETY: the swap makes this the only reference. Its owner waits in `dlsym`, for the lock that this thread holds.
    if let Some(work) = unsafe { PENDING.swap(ptr::null_mut(), Acquire).cast::<&mut dyn FnMut()>().as_mut() } {
        work();
    }
    0
}

/// Runs `work`, which must not unwind, with the loader's lock. Only one thread at a time may call this.
pub fn with<T>(work: impl FnOnce() -> T) -> Option<T> {
    let mut work = Some(work);
    let mut result = None;
    let mut run: &mut dyn FnMut() = &mut || result = work.take().map(|work| work());
    // SAFETY: `dladdr` fills in the name when it succeeds, and opening a library that is loaded runs none of its code.
    // The closure outlives the pointer to it.
    unsafe {
        let mut own: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(run_pending as *const c_void, &mut own) != 0).then_some(())?;
        let library = ptr::NonNull::new(libc::dlopen(own.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        PENDING.store((&raw mut run).cast(), Release);
        libc::dlsym(library.as_ptr(), UNDER_LOADER_LOCK.as_ptr());
        PENDING.store(ptr::null_mut(), Release);
    }
    result
}
