//! The names that a symbol goes by.

use std::borrow::Cow;
use std::cell::OnceCell;

use protocol::settings::Glob;
use protocol::symbols::demangle::{self, MAX_NAME_BYTES};

fn truncated(mut name: String) -> String {
    name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
    name
}

/// The name that people see for a symbol.
pub fn demangled_name(symbol: &[u8]) -> String {
    demangle::readable(&String::from_utf8_lossy(symbol))
}

/// The name that people see for a region, which is text and not a symbol.
pub fn region_name(text: &[u8]) -> String {
    truncated(String::from_utf8_lossy(text).into())
}

/// A symbol to match globs against. It is demangled only if need be.
pub struct Names<'a> {
    symbol: Cow<'a, str>,
    others: OnceCell<[Option<String>; 3]>,
}

impl<'a> Names<'a> {
    pub fn of(symbol: &'a [u8]) -> Self {
        Self { symbol: String::from_utf8_lossy(symbol), others: OnceCell::new() }
    }

    /// Whether a glob matches the symbol, its demangled form, or either without the parameters and the
    /// suffix that a compiler gives to a copy, such as `.constprop.0`.
    pub fn matches(&self, glob: &Glob) -> bool {
        let others = || {
            let stem = self.symbol.split_once(['.', '@']).map(|(stem, _)| stem);
            let bare = demangle::bare(stem.unwrap_or(&self.symbol));
            [stem.map(String::from), bare, demangle::full(&self.symbol)]
        };
        glob.matches(&self.symbol) || self.others.get_or_init(others).iter().flatten().any(|name| glob.matches(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_found_by_any_of_its_names() {
        for (symbol, globs) in [
            ("_ZN2ns4stepEi", &["_ZN2ns4stepEi", "ns::step", "ns::step(int)", "ns::*"][..]),
            ("_ZN2ns4stepEi.isra.0", &["ns::step"]),
            ("step.constprop.0", &["step", "step.*"]),
            ("_ZN3app4step17h0123456789abcdefE", &["app::step"]),
        ] {
            let matches = |glob: &&str| Names::of(symbol.as_bytes()).matches(&Glob::parse(glob).unwrap());
            assert!(globs.iter().all(matches) && !matches(&"ste"), "{symbol}");
        }
    }
}
