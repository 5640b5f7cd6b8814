//! LeakSanitizer's lists of leaks to ignore.

use glob::Pattern;

use crate::symbols::Frame;
use crate::words::shortened;

/// Patterns for the allocating function, or for any frame's function, source file or module.
#[derive(Default)]
pub struct Suppressions {
    patterns: Vec<Pattern>,
}

/// The pattern of a `leak:PATTERN` line, without a comment after it.
fn pattern_of(line: &str) -> Option<&str> {
    let (_, rest) = line.split_once(':').filter(|(kind, _)| kind.trim().eq_ignore_ascii_case("leak"))?;
    let comment = [" #", "\t#"].into_iter().filter_map(|start| rest.find(start)).min();
    Some(rest[..comment.unwrap_or(rest.len())].trim()).filter(|pattern| !pattern.is_empty())
}

/// Translates a pattern. In LeakSanitizer's syntax only `*` is special, and a pattern matches any part of a name unless
/// `^` or `$` ties it to an end.
fn compile(pattern: &str) -> Pattern {
    let text = pattern.strip_prefix('^').map_or_else(|| format!("*{pattern}"), String::from);
    let text = text.strip_suffix('$').map_or_else(|| format!("{text}*"), String::from);
    let mut characters = Vec::from_iter(text.chars());
    // To `glob`, two stars mean any number of folders.
    characters.dedup_by(|one, other| *one == '*' && *other == '*');
    let literals = Vec::from_iter(String::from_iter(characters).split('*').map(Pattern::escape));
    Pattern::new(&literals.join("*")).expect("all but single stars are escaped")
}

impl Suppressions {
    /// Adds the `leak:PATTERN` lines of a file, or says which line is something else.
    pub fn add(&mut self, text: &str) -> Result<(), String> {
        let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')).map(str::trim);
        for (line, number) in lines.zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#')) {
            let refusal = || format!("line {number} is not leak:PATTERN: {}", shortened(line, 60));
            self.patterns.push(compile(pattern_of(line).ok_or_else(refusal)?));
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    fn matches(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(name))
    }

    pub(crate) fn matches_frame(&self, frame: &Frame) -> bool {
        let names = [Some(&frame.function), frame.file.as_ref(), frame.module.as_ref(), frame.module_path.as_ref()];
        names.into_iter().flatten().any(|name| self.matches(name))
    }

    /// Whether a pattern matches the allocating function, which LeakSanitizer shows as a stack's first frame.
    pub(crate) fn matches_call(&self, call: &str) -> bool {
        // LeakSanitizer prints a C++ operator with its parameter, and patterns are copied from what it prints.
        self.matches(call) || call.starts_with("operator new") && self.matches(&format!("{call}(unsigned long)"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_stars_and_anchors_are_special() {
        for (pattern, name, is_match) in [
            ("new[]", "operator new[]", true),
            ("a[bc]", "ab", false),
            ("a?c", "abc", false),
            ("a?c", "xa?cx", true),
            ("f(char**)", "f(char const*)", true),
            ("^/usr/*.so$", "/usr/lib/.hidden/libx.so", true),
            ("^lib", "zlib", false),
            ("lib$", "libz", false),
            ("a^b$c", "a^b$c", true),
            ("Foo", "foo", false),
        ] {
            assert_eq!(compile(pattern).matches(name), is_match, "{pattern} and {name}");
        }
    }
}
