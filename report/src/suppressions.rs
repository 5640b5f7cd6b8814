//! LeakSanitizer's lists of leaks to ignore.

use wildmatch::WildMatchPattern;

use crate::symbols::Frame;

/// Patterns for a frame's function, source file or module.
#[derive(Default)]
pub struct Suppressions(Vec<WildMatchPattern<'*', '\0'>>);

impl Suppressions {
    /// Adds the `leak:PATTERN` lines of a file, or says which line is none.
    pub fn add(&mut self, text: &str) -> Result<(), String> {
        let lines =
            text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')).map(str::trim).zip(1..);
        for (line, number) in lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')) {
            let parts = line.split_once(':').filter(|(kind, _)| kind.trim().eq_ignore_ascii_case("leak"));
            let pattern = parts
                .map(|(_, rest)| rest.split(" #").next().unwrap_or(rest).split("\t#").next().unwrap_or(rest).trim());
            let shown = crate::words::shortened(line, 60);
            let pattern = pattern
                .filter(|pattern| !pattern.is_empty())
                .ok_or_else(|| format!("line {number} is not leak:PATTERN: {shown}"))?;
            let from_start = pattern.strip_prefix('^').map_or_else(|| format!("*{pattern}"), Into::into);
            self.0.push(WildMatchPattern::new(
                &from_start.strip_suffix('$').map_or_else(|| format!("{from_start}*"), Into::into),
            ));
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn matches(&self, frame: &Frame) -> bool {
        let names = [Some(&frame.function), frame.file.as_ref(), frame.module.as_ref(), frame.module_path.as_ref()];
        names.into_iter().flatten().any(|name| self.0.iter().any(|pattern| pattern.matches(name)))
    }
}
