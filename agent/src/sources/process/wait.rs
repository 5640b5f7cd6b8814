//! A process that is killed, or exits without libc, cannot say so. Its parent, told by `wait`, seals its image for it.

use hook::{SystemCall, system_call};
use trace::message::Ending;

use crate::record::ProcessRecorder;
use crate::sys::lock;

/// Makes a `wait4` or `waitid`, and returns its result.
///
/// # Safety
///
/// The program must be about to make it.
pub unsafe fn on_wait(call: &SystemCall) -> Option<isize> {
    let number = call.number();
    let mut arguments = call.arguments;
    let mut unwanted_status = 0i32;
    if number == libc::SYS_wait4 && arguments[1] == 0 {
        arguments[1] = &raw mut unwanted_status as usize;
    }
    // SAFETY: the program was about to make this call. A status that it did not ask for goes to a local variable.
    let result = unsafe { system_call(number, arguments) };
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
    Some(result)
}
