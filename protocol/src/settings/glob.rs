//! The patterns that choose functions: `GLOB`, or `MODULE!GLOB`.

use std::fmt;

use glob::Pattern;

/// A pattern for function names, with an optional one for their module.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob {
    text: String,
    module: Option<Pattern>,
    name: Pattern,
}

/// Compiles a glob. `[]` and `**` are taken as parts of C++ names such as `operator[]` and `char**`, and not as syntax.
fn pattern(text: &str) -> Option<Pattern> {
    let mut letters: Vec<char> = text.trim().replace("[]", "[[][]]").chars().collect();
    letters.dedup_by(|one, other| (*one, *other) == ('*', '*'));
    Pattern::new(&String::from_iter(&letters)).ok().filter(|_| !letters.is_empty())
}

impl Glob {
    /// Reads a pattern, unless it is malformed.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let (module, name) = match text.split_once('!') {
            Some((module, name)) if !module.ends_with("operator") && !module.ends_with('[') => {
                (Some(pattern(module)?), name)
            }
            _ => (None, text),
        };
        Some(Self { text: text.into(), module, name: pattern(name)? })
    }

    /// Reads a list. A comma within brackets is part of a name; a semicolon or a line break never is.
    pub(super) fn parse_list(list: &[u8]) -> Option<Vec<Self>> {
        let mut depth = 0usize;
        let is_separator = |letter: char| {
            depth = match letter {
                '(' | '<' | '[' => depth + 1,
                ')' | '>' | ']' => depth.saturating_sub(1),
                ';' | '\n' => 0,
                _ => depth,
            };
            depth == 0 && matches!(letter, ',' | ';' | '\n')
        };
        str::from_utf8(list).ok()?.split(is_separator).filter(|item| !item.trim().is_empty()).map(Self::parse).collect()
    }

    /// Whether it names a module.
    pub fn has_module(&self) -> bool {
        self.module.is_some()
    }

    /// Whether it names the module with this path. `libm`, `libm.so` and `libm.so.6` all name `libm.so.6`.
    pub fn matches_module(&self, path: &str) -> bool {
        let file = path.rsplit('/').next().unwrap_or(path);
        let stems = file.match_indices('.').map(|(at, _)| &file[..at]);
        self.module.as_ref().is_some_and(|module| stems.chain([file, path]).any(|name| module.matches(name)))
    }

    /// Whether it matches a function's name.
    pub fn matches(&self, name: &str) -> bool {
        self.name.matches(name)
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cxx_names_are_not_taken_for_syntax() {
        let names = ["A::operator!=(A, int)", "V::operator[](long)", "run(int, char**)", "map<int, int>::at"];
        let globs = Glob::parse_list(format!(" {} ,\r\n", names.join(" , ")).as_bytes()).unwrap();
        assert_eq!(globs.len(), names.len());
        assert!(globs.iter().zip(names).all(|(glob, name)| glob.matches(name) && !glob.has_module()));
    }

    #[test]
    fn a_module_goes_by_any_part_of_its_name_up_to_a_dot() {
        let matches = |text| Glob::parse(text).unwrap().matches_module("/lib/libm.so.6");
        assert_eq!(["libm!*", "libm.so!*", "/lib/*!sin", "*!*"].map(matches), [true; 4]);
        assert_eq!(["lib!*", "libmvec!*", "libm"].map(matches), [false; 3]);
        assert_eq!(["libm!", "!sin", "[a-"].map(Glob::parse), [None, None, None]);
    }
}
