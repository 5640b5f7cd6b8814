//! How names, sizes and counts are shown to people.

use std::fmt::Write as _;
use std::path::Path;

use shell_quote::{Bash, QuoteRefExt};
use thousands::Separable as _;
use trace::message::Ending;

/// Whether a terminal would act on a character, or reorder the text around it.
pub(crate) fn is_active(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Any bytes as one line that is safe on a terminal.
pub fn printable(text: impl AsRef<[u8]>) -> String {
    let mut line = String::new();
    for chunk in text.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_active(character) { line.extend(character.escape_default()) } else { line.push(character) }
        }
        chunk.invalid().iter().for_each(|byte| _ = write!(line, "\\x{byte:02x}"));
    }
    line
}

/// [`printable`], and no longer than `most` characters.
pub(crate) fn shortened(text: impl AsRef<[u8]>, most: usize) -> String {
    let line = printable(text);
    if line.chars().count() <= most { line } else { line.chars().take(most - 3).chain("...".chars()).collect() }
}

/// A path as one word of a command.
pub(crate) fn quoted_path(path: &Path) -> String {
    let is_like_a_flag = path.as_os_str().as_encoded_bytes().starts_with(b"-");
    if is_like_a_flag { Path::new(".").join(path).quoted(Bash) } else { path.quoted(Bash) }
}

pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// "812 ns", "1.500 ms".
pub(crate) fn duration(ns: u64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "us")];
    match units.into_iter().find(|&(length, _)| ns as f64 >= length) {
        Some((length, unit)) => format!("{:.3} {unit}", ns as f64 / length),
        None => format!("{ns} ns"),
    }
}

/// How long a run has lasted: "0.25 s", "42 s", "3 min 07 s", "5 h 02 min", "12 d 03 h".
pub(crate) fn elapsed(ns: u64) -> String {
    match ns / 1_000_000_000 {
        _ if ns == 0 => "0".into(),
        0 => format!("{:.2} s", ns as f64 / 1e9),
        1..10 => format!("{:.1} s", ns as f64 / 1e9),
        seconds @ 10..60 => format!("{seconds} s"),
        seconds @ 60..3600 => format!("{} min {:02} s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{} h {:02} min", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} d {:02} h", seconds / 86_400, seconds / 3600 % 24),
    }
}

pub(crate) fn number(value: u64) -> String {
    value.separate_with_commas()
}

/// "1 block", "1,024 blocks".
pub(crate) fn count(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

pub(crate) fn ending(ending: Ending, sealed: bool) -> String {
    match ending {
        Ending::Exit(status) => format!("exit {status}"),
        Ending::Signal(signal) => match protocol::signal_name(signal.into()) {
            Some(name) => format!("killed by {name}"),
            None => format!("killed by signal {signal}"),
        },
        Ending::Exec => "exec, untraced".into(),
        Ending::LetGo => "let go".into(),
        Ending::Unknown if sealed => "killed".into(),
        Ending::Unknown => "running or killed".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_broken_bytes_become_text() {
        assert_eq!(printable(b"a\x1b[2J\n\xff"), r"a\u{1b}[2J\n\xff");
        assert_eq!(printable("é \u{9b}\u{202e}"), r"é \u{9b}\u{202e}");
    }
}
