//! Lets a signal interrupt the system call that a borrowed thread is about to go back to.

use hook::system_call;
use protocol::attach::BlockedCall;

/// Whether a handler for `signal` would have made the call fail.
fn interrupts(signal: usize, call: &BlockedCall) -> bool {
    // The kernel's `struct sigaction` starts with the handler and the flags.
    let mut action = [0usize; 4];
    // SAFETY: the kernel only writes the action, which has that size.
    unsafe { system_call(libc::SYS_rt_sigaction, [signal, 0, &raw mut action as usize, 8, 0, 0]) };
    let [handler, flags, ..] = action;
    let is_restarted = call.can_restart && flags & libc::SA_RESTART as usize != 0;
    ![libc::SIG_DFL, libc::SIG_IGN].contains(&handler) && !is_restarted
}

/// Has the call fail if such a signal is waiting for the thread. All signals must be blocked.
///
/// # Safety
///
/// `frame` must be the signal frame that `call` describes.
pub unsafe fn fail_if_interrupted(call: &BlockedCall, frame: *mut u8) {
    let mut pending = 0u64;
    // SAFETY: the kernel writes eight bytes.
    unsafe { system_call(libc::SYS_rt_sigpending, [&raw mut pending as usize, 8, 0, 0, 0, 0]) };
    let deliverable = pending & !call.signal_mask;
    if (0..64).any(|bit| deliverable >> bit & 1 == 1 && interrupts(bit + 1, call)) {
        for (&offset, &value) in &call.failure {
            // SAFETY: the offset is that of a saved register, and the frame is not in use until this thread returns.
            unsafe { frame.add(offset as usize).cast::<u64>().write(value) };
        }
    }
}
