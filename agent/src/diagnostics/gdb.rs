//! Has gdb print the stacks of all threads.

use std::ffi::{CString, c_char};

use hook::system_call;
use protocol::notice::Notice;
use rustix::fd::{AsFd, AsRawFd, IntoRawFd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{PTracer, getpid, set_ptracer};

use super::print::print;
use crate::sys::environment::Environment;
use crate::sys::lock;

/// Runs gdb with its output in a file. A pipe would fill while this process is stopped.
fn run(output: i32) {
    let pid = getpid().to_string();
    let words = [
        "/usr/bin/env",
        "gdb",
        "-nx",
        "-batch",
        "-iex",
        "set debuginfod enabled off",
        "-p",
        &pid,
        "-ex",
        "thread apply all backtrace 64",
    ];
    let words = words.map(|word| CString::new(word).unwrap_or_default());
    let is_kept = |entry: &&[u8]| entry.starts_with(b"PATH=") || entry.starts_with(b"LD_LIBRARY_PATH=");
    let end = [std::ptr::null::<c_char>()];
    let arguments = Vec::from_iter(words.iter().map(|word| word.as_ptr()).chain(end));
    let variables =
        Vec::from_iter(Environment::initial().entries().filter(is_kept).map(|entry| entry.as_ptr().cast()).chain(end));
    // This lets the process's descendants attach to it.
    let _ = set_ptracer(PTracer::ProcessID(getpid()));
    let no_signals = 0u64;
    // SAFETY: the child is a copy that only makes these system calls, on arrays that are null-terminated.
    unsafe {
        let child = system_call(libc::SYS_clone, [libc::SIGCHLD as usize, 0, 0, 0, 0, 0]);
        if child == 0 {
            system_call(
                libc::SYS_rt_sigprocmask,
                [libc::SIG_SETMASK as usize, &raw const no_signals as usize, 0, 8, 0, 0],
            );
            (1..=2).for_each(|stream| _ = system_call(libc::SYS_dup3, [output as usize, stream, 0, 0, 0, 0]));
            system_call(
                libc::SYS_execve,
                [arguments[0] as usize, arguments.as_ptr() as usize, variables.as_ptr() as usize, 0, 0, 0],
            );
            system_call(libc::SYS_exit_group, [127, 0, 0, 0, 0, 0]);
        }
        while child > 0 && system_call(libc::SYS_wait4, [child as usize, 0, 0, 0, 0, 0]) == -(libc::EINTR as isize) {}
    }
    let _ = set_ptracer(PTracer::None);
}

/// Prints every thread's stack as gdb gives it. Returns whether that has worked.
pub fn show_all_threads() -> bool {
    let ask = || {
        let file = memfd_create(c"inject-gdb", MemfdFlags::CLOEXEC).ok()?;
        let mut lines = Vec::new();
        run(file.as_fd().as_raw_fd());
        let is_wanted = |line: &[u8]| line.starts_with(b"#") || line.starts_with(b"Thread ");
        let keep = |line: &[u8]| lines.extend(is_wanted(line).then(|| String::from_utf8_lossy(line).into_owned()));
        let _ = trace::file::each_line(format!("/proc/thread-self/fd/{}", file.as_raw_fd()), keep);
        // SAFETY: the descriptor is ours. A drop would enter libc.
        unsafe { rustix::io::close(file.into_raw_fd()) };
        (!lines.is_empty()).then_some(lines)
    };
    // The thread waits on its own stack, from which gdb finds its way back to the program's frames.
    lock::hold(ask).map(|before| print(|_| Notice { before, ..Notice::default() })).is_some()
}
