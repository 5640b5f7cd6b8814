//! Stops the process, so that a debugger can be attached.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use hook::system_call;
use rustix::process::{PTracer, set_ptracer};

use super::print::print_line;
use super::signals;
use crate::sys::thread;

static CONTINUED: AtomicBool = AtomicBool::new(false);

/// Notes a `SIGCONT`.
pub fn thaw() {
    CONTINUED.store(true, Release);
}

/// Says how to attach a debugger, and stops the process until it is continued.
pub fn freeze() {
    let pid = thread::pid() as usize;
    let _ = set_ptracer(PTracer::Any);
    CONTINUED.store(false, Release);
    // Whoever reads the line may be quicker than this thread, and stopping would discard their signal.
    signals::catching(libc::SIGCONT, || {
        print_line(|| format!("frozen. On this host, attach with: gdb -p {pid}  and go on with: kill -CONT {pid}"));
        let mut pending = 0u64;
        // SAFETY: the first writes one word, and the second only sends a signal.
        unsafe {
            system_call(libc::SYS_rt_sigpending, [&raw mut pending as usize, 8, 0, 0, 0, 0]);
            if pending >> (libc::SIGCONT - 1) & 1 == 0 && !CONTINUED.load(Acquire) {
                system_call(libc::SYS_tgkill, [pid, thread::tid() as usize, libc::SIGSTOP as usize, 0, 0, 0]);
            }
        }
    });
    let _ = set_ptracer(PTracer::None);
}
