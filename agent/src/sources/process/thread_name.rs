//! Notices when a thread is given a name.

use hook::{Call, SystemCall};

use crate::record::thread_names;
use crate::sys::{foreign, fork, lock, thread};

/// # Safety
///
/// The kernel must just have read the name at `address`.
unsafe fn record(tid: u32, address: usize) {
    // SAFETY: the kernel has read these bytes, up to a NUL or 15 of them.
    let bytes = (0..15).map(|index| unsafe { *(address as *const u8).add(index) }).take_while(|&byte| byte != 0);
    if !fork::shares_memory() {
        lock::with(|held| thread_names::record(held, tid, &Vec::from_iter(bytes)));
    }
}

/// Makes a `prctl(PR_SET_NAME)`.
///
/// # Safety
///
/// The program must be about to make the call.
pub unsafe fn on_set_name(call: &SystemCall) -> Option<isize> {
    foreign::is_native().then_some(())?;
    // SAFETY: it is the program's own call, and if it succeeds the kernel has read the name.
    unsafe {
        let result = hook::system_call(libc::SYS_prctl, call.arguments);
        if result == 0 {
            record(thread::tid(), call.arguments[1]);
        }
        Some(result)
    }
}

/// The handler of `pthread_setname_np`, which names another thread through `/proc`, and the calling one with `prctl`.
pub unsafe extern "C-unwind" fn on_pthread_setname(call: &Call) -> usize {
    let [target, name, ..] = call.arguments;
    let mut clock = 0;
    // A thread's clock is numbered by its ID. It is asked first, since the thread may end once it has its name.
    // SAFETY: the program vouches for the thread.
    let is_other = foreign::is_native()
        && unsafe {
            target != libc::pthread_self() as usize && libc::pthread_getcpuclockid(target as _, &mut clock) == 0
        };
    // SAFETY: the program made this call.
    let result = unsafe { call.forward() };
    if is_other && result as i32 == 0 {
        // SAFETY: the call has succeeded, so the kernel has read the name.
        unsafe { record(!(clock >> 3) as u32, name) };
    }
    result
}
