//! The agent's lines on stderr.

use std::fmt::Arguments;

use protocol::settings::Level;

use crate::start::settings;

/// Writes whole lines.
pub fn write(mut lines: &[u8]) {
    while let written @ 1.. =
        // SAFETY: it only reads the lines.
        unsafe { hook::system_call(libc::SYS_write, [2, lines.as_ptr() as usize, lines.len(), 0, 0, 0]) }
    {
        lines = &lines[written as usize..];
    }
}

/// Says something at every level.
pub fn say(text: Arguments<'_>) {
    write(format!("inject: {text}\n").as_bytes());
}

/// Says something if `LOG_LEVEL` asks for it.
pub fn at(level: Level, text: Arguments<'_>) {
    if settings().is_some_and(|settings| settings.log_level >= level) {
        say(text);
    }
}
