//! The agent's lines on stderr.
//!
//! A hook must not enter libc, whose `write` is a cancellation point and may be another library's, so it uses the raw
//! system call. Code that the program has called, and that may use libc, uses [`print`].

use std::fmt::Arguments;

use protocol::settings::Level;

use super::settings::settings;

/// Writes whole lines with the raw system call.
pub fn write_raw(mut lines: &[u8]) {
    while let written @ 1.. =
        // SAFETY: the kernel only reads the slice.
        unsafe { hook::system_call(libc::SYS_write, [2, lines.as_ptr() as usize, lines.len(), 0, 0, 0]) }
    {
        lines = &lines[written as usize..];
    }
}

/// A line is put together before it is written, so that those of several processes do not mix.
fn line(text: Arguments<'_>) -> String {
    format!("inject: {text}\n")
}

/// Prints a line through libc. Not for hooks.
pub fn print(text: Arguments<'_>) {
    libc_print::libc_eprint!("{}", line(text));
}

/// Prints a line from a hook, or before libc is ready.
pub fn print_raw(text: Arguments<'_>) {
    write_raw(line(text).as_bytes());
}

/// Prints a line from a hook, if `LOG_LEVEL` asks for lines of that level.
pub fn at(level: Level, text: Arguments<'_>) {
    if settings().is_some_and(|settings| settings.log_level >= level) {
        print_raw(text);
    }
}
