//! With `CALLBACK_TIMEOUT`, says which callback hangs and where. Each one then runs under a timer.

use std::ffi::{c_int, c_void};
use std::io::{Cursor, Write};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hook::system_call;

use super::abi::{Callback, Event};
use crate::sys::settings::settings;
use crate::sys::{log, thread};

static IS_ON: AtomicBool = AtomicBool::new(false);

fn timeout_s() -> usize {
    settings().map_or(0, |settings| settings.callback_timeout_s)
}

fn backtrace() -> ([*mut c_void; 32], c_int) {
    let mut frames = [ptr::null_mut(); 32];
    // SAFETY: it writes at most that many frames.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as c_int) };
    (frames, count)
}

extern "C" fn on_timeout(_signal: c_int, info: &libc::siginfo_t, _context: *mut c_void) {
    if info.si_code != libc::SI_TIMER {
        return;
    }
    // SAFETY: the timer is one of `run_timed`, whose frame is still there, and an event's name is a string.
    let name = unsafe { std::ffi::CStr::from_ptr(info.si_value().sival_ptr.cast()) };
    let mut line = Cursor::new([0; 512]);
    let (frames, count) = backtrace();
    let _ = writeln!(
        line,
        "inject: a callback for {name:?} has run for {} s in thread {}. It may take no lock but the agent's. It is at:",
        timeout_s(),
        thread::tid()
    );
    log::write_raw(&line.get_ref()[..line.position() as usize]);
    // SAFETY: it reads that many frames.
    unsafe { libc::backtrace_symbols_fd(frames.as_ptr(), count, libc::STDERR_FILENO) };
}

/// Installs the timer's signal handler, if the setting asks for it.
pub fn install() {
    if timeout_s() > 0 && !IS_ON.load(Relaxed) {
        // The first backtrace loads a library.
        backtrace();
        // SAFETY: zeros are a valid action, and the handler has the signature for SA_SIGINFO.
        unsafe {
            let sa_sigaction = on_timeout as *const () as usize;
            let sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
            libc::sigaction(
                libc::SIGRTMAX(),
                &libc::sigaction { sa_sigaction, sa_flags, ..std::mem::zeroed() },
                ptr::null_mut(),
            );
        }
        IS_ON.store(true, Relaxed);
    }
}

/// Calls a callback.
///
/// # Safety
///
/// The context must be the callback's.
#[inline(always)]
pub(super) unsafe fn run(callback: Callback, event: &mut Event, context: *mut c_void) -> c_int {
    // SAFETY: the context is the callback's own.
    unsafe { if IS_ON.load(Relaxed) { run_timed(callback, event, context) } else { callback(event, context) } }
}

#[cold]
unsafe fn run_timed(callback: Callback, event: &mut Event, context: *mut c_void) -> c_int {
    // SAFETY: zeros are a valid request, the kernel reads and writes only these locals, and the context is
    // the callback's own.
    unsafe {
        let mut request: libc::sigevent = std::mem::zeroed();
        request.sigev_notify = libc::SIGEV_THREAD_ID;
        request.sigev_notify_thread_id = thread::tid() as c_int;
        request.sigev_signo = libc::SIGRTMAX();
        request.sigev_value.sival_ptr = event.name.cast_mut().cast();
        let mut timer: c_int = -1;
        let once = [0, 0, timeout_s(), 0];
        system_call(
            libc::SYS_timer_create,
            [libc::CLOCK_MONOTONIC as usize, &raw const request as usize, &raw mut timer as usize, 0, 0, 0],
        );
        system_call(libc::SYS_timer_settime, [timer as usize, 0, once.as_ptr() as usize, 0, 0, 0]);
        let result = callback(event, context);
        system_call(libc::SYS_timer_delete, [timer as usize, 0, 0, 0, 0, 0]);
        result
    }
}
