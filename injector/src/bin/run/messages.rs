//! The launcher's own lines, which all go to stderr.

use std::io::{self, Write};

use protocol::settings::{Level, Settings};
use report::words::printable;

/// A run with many processes can have a warning for each. The report lists them all.
const MAX_WARNINGS: usize = 10;

pub fn say(text: &str) {
    let _ = io::stderr().write_all(format!("inject: {}\n", printable(text)).as_bytes());
}

pub fn warn(settings: &Settings, warnings: &[String]) {
    if settings.log_level >= Level::Warn {
        warnings.iter().take(MAX_WARNINGS).for_each(|warning| say(&format!("warning: {warning}")));
        if warnings.len() > MAX_WARNINGS {
            say(&format!("warning: the report has {} more warnings", warnings.len() - MAX_WARNINGS));
        }
    }
}
