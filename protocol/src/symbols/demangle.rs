//! Demangles C++ and Rust symbols, within a bound: a symbol of 400 bytes can stand for terabytes.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

/// A longer name is cut short, so that it fits in a record.
pub const MAX_NAME_BYTES: usize = 8000;
/// A level of templates takes about five levels of recursion. The agent's stack has room for this many.
const MAX_RECURSION: u32 = if cfg!(debug_assertions) { 128 } else { 1024 };
/// The parser's time and memory grow with the symbol. `c++filt` gives up long before this length.
const MAX_SYMBOL_BYTES: usize = 64 << 10;
const ELLIPSIS: &str = "...";

/// Refuses what would not fit, which stops the demangler.
#[derive(Default)]
struct Bounded {
    text: String,
    is_full: bool,
}

impl Write for Bounded {
    fn write_str(&mut self, part: &str) -> fmt::Result {
        let fits = part.floor_char_boundary(MAX_NAME_BYTES - ELLIPSIS.len() - self.text.len());
        self.text += &part[..fits];
        self.is_full |= fits < part.len();
        if self.is_full { Err(fmt::Error) } else { Ok(()) }
    }
}

fn bounded(write: impl FnOnce(&mut Bounded) -> fmt::Result) -> Option<String> {
    let mut out = Bounded::default();
    let written = write(&mut out);
    if out.is_full { Some(out.text + ELLIPSIS) } else { written.ok().map(|()| out.text) }
}

fn with_options(symbol: &str, options: DemangleOptions) -> Option<String> {
    // The demanglers also take a bare type, such as `f` for `float`, and other systems' prefixes. Those are C names here.
    (symbol.len() <= MAX_SYMBOL_BYTES && (symbol.starts_with("_Z") || symbol.starts_with("_R"))).then_some(())?;
    // A C++ name of Rust's older form has parameters after it, and is refused.
    if let Ok(name) = rustc_demangle::try_demangle(symbol) {
        return bounded(|out| write!(out, "{name:#}"));
    }
    let unversioned = symbol.split('@').next().filter(|symbol| symbol.starts_with("_Z"))?;
    let parsed = Symbol::new_with_options(unversioned, &ParseOptions::default().recursion_limit(MAX_RECURSION)).ok()?;
    bounded(|out| parsed.structured_demangle(out, &options.recursion_limit(MAX_RECURSION)))
}

/// The whole name, unless the symbol is not mangled.
pub fn full(symbol: &str) -> Option<String> {
    with_options(symbol, DemangleOptions::new())
}

/// The name that people see for a symbol, mangled or not.
pub fn readable(symbol: &str) -> String {
    full(symbol).or_else(|| bounded(|out| out.write_str(symbol))).unwrap_or_default()
}

/// [`full`], without the parameters and the return type.
pub fn bare(symbol: &str) -> Option<String> {
    with_options(symbol, DemangleOptions::new().no_params().no_return_type())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn c_names_are_left_alone() {
        for name in ["f", "Pi", "i", "St", "ZN3fooE", "RNvC1a1b", "_Run", "_Zone", "main"] {
            assert_eq!(full(name), None, "{name}");
        }
        assert_eq!(full("_ZN2ns4stepEi@@V1").unwrap(), "ns::step(int)");
        assert_eq!(full("_RNvC3app4step").unwrap(), "app::step");
    }

    #[test]
    fn a_name_that_would_be_terabytes_is_cut_short() {
        let levels = (0..13).map(|level| format!("S_I{}E", format!("S{level:X}_").repeat(8)));
        let name = full(&format!("_Z4grow3RowIiiiiiiiiE{}", String::from_iter(levels))).unwrap();
        assert!(name.starts_with("grow(Row<int, ") && name.ends_with(ELLIPSIS) && name.len() == MAX_NAME_BYTES);
    }

    #[test]
    fn a_name_that_nests_without_end_stays_mangled() {
        assert_eq!(full(&format!("_Z1f{}i{}", "1aI".repeat(5000), "E".repeat(5000))), None);
    }
}
