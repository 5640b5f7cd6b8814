//! A process that is killed, or exits without libc, cannot say so. Its parent, told by `wait`, seals its image for it.

use hook::{Call, SystemCall, system_call};
use trace::message::Ending;

use crate::record::ProcessRecorder;
use crate::sys::{foreign, lock};

/// Makes a `wait4` or `waitid`, and returns its result.
///
/// # Safety
///
/// The program must be about to make it.
pub unsafe fn on_wait(call: &SystemCall) -> Option<isize> {
    let number = call.number();
    // SAFETY: the program was about to make this call.
    Some(unsafe { wait(number, call.arguments, |arguments| system_call(number, arguments)) })
}

/// The handler of libc's `wait4` and `waitid`, whose first arguments are those of their system calls. The context is
/// the system call's number.
pub unsafe extern "C-unwind" fn on_function(call: &Call) -> usize {
    // SAFETY: the program made this call, which returns an `int`.
    let forward = |arguments| unsafe { call.forward_with(arguments) } as i32 as isize;
    if !foreign::is_native() {
        return forward(call.arguments) as usize;
    }
    // SAFETY: the program made this call.
    unsafe { wait(call.context() as i64, call.arguments, forward) as usize }
}

/// Waits by way of `make`, and seals the image of a child that has died. A cancellation may unwind through it.
///
/// # Safety
///
/// `make` must make that system call with the arguments that it is given, and return its result.
unsafe fn wait(number: i64, mut arguments: [usize; 6], make: impl FnOnce([usize; 6]) -> isize) -> isize {
    let mut unwanted_status = 0i32;
    if number == libc::SYS_wait4 && arguments[1] == 0 {
        arguments[1] = &raw mut unwanted_status as usize;
    }
    let result = make(arguments);
    let death = match number {
        libc::SYS_wait4 if result > 0 => {
            // SAFETY: the kernel has just written the status.
            let status = unsafe { (arguments[1] as *const i32).read_unaligned() };
            Ending::from_wait_status(status).map(|ending| (result as u32, ending))
        }
        // SAFETY: the kernel has just written the description of a child, or zeros.
        libc::SYS_waitid if result == 0 && arguments[2] != 0 => unsafe {
            let info = &*(arguments[2] as *const libc::siginfo_t);
            match info.si_code {
                libc::CLD_EXITED => Some((info.si_pid() as u32, Ending::Exit(info.si_status() as u8))),
                libc::CLD_KILLED | libc::CLD_DUMPED => {
                    Some((info.si_pid() as u32, Ending::Signal(info.si_status() as u8)))
                }
                _ => None,
            }
        },
        _ => None,
    };
    if let Some((pid, ending)) = death {
        lock::with(|held| ProcessRecorder::get(held).map(|mut recorder| recorder.seal_child(pid, ending)));
    }
    result
}
