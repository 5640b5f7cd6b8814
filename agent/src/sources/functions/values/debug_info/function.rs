//! The plan for one function.
//!
//! The calling convention says where the arguments are, unless the compiler has changed the function's signature, as it may
//! if it knows every caller. Then only its own locations count, and a parameter without one has no value.

use gimli::*;

use super::super::placement::{self, Shape};
use super::super::plan::{Place, Plan, unnamed};
use super::locations::{Start, is_located};
use super::types::shape_of;
use protocol::symbols::dwarf::Entry;

/// The suffixes that only make a symbol unique.
const HARMLESS_SUFFIXES: [&str; 4] = ["lto_priv", "llvm", "__uniq", "localalias"];

struct Parameter {
    name: String,
    shape: Shape,
    /// Where the compiler says that it is.
    stated: Option<Vec<Place>>,
    is_located: bool,
}

/// A function's parameters, with each pack of a variadic template spread out.
fn parameter_entries<'u, 'a>(function: &Entry<'u, 'a>) -> Vec<Entry<'u, 'a>> {
    let spread = |child: Entry<'u, 'a>| {
        if child.tag() == DW_TAG_GNU_formal_parameter_pack { child.children() } else { vec![child] }
    };
    let all = function.children().into_iter().flat_map(spread);
    let mut all = Vec::from_iter(all.filter(|child| child.tag() == DW_TAG_formal_parameter));
    // A changed copy lists first those that it has kept.
    if all.iter().all(|parameter| parameter.has(DW_AT_abstract_origin)) {
        all.sort_by_cached_key(|parameter| parameter.origins().last().map(|origin| origin.position()));
    }
    all
}

/// The words after the dots in a symbol that say how the compiler has changed the function, such as `isra`.
fn changes(symbol: &str) -> impl Iterator<Item = &str> {
    // Rust's older mangling has dots of its own, up to the `E` that ends it.
    let suffixes = symbol.rsplit_once("E.").map_or(symbol.split_once('.').filter(|_| !symbol.ends_with('E')), Some);
    let is_change = |word: &&str| !word.bytes().all(|byte| byte.is_ascii_digit()) && !HARMLESS_SUFFIXES.contains(word);
    suffixes.into_iter().flat_map(|(_, suffixes)| suffixes.split('.')).filter(is_change)
}

pub fn plan(function: &Entry<'_, '_>, symbol: &[u8], address: u64, bias: u64) -> Plan {
    let symbol = String::from_utf8_lossy(symbol);
    let root = function.root();
    let is_by_gcc =
        root.as_ref().and_then(|root| root.text(DW_AT_producer)).is_some_and(|name| name.starts_with(b"GNU "));
    let is_rust = root.and_then(|root| root.number(DW_AT_language)) == Some(DW_LANG_Rust.0.into());
    let has_rust_convention = is_rust && (symbol.starts_with("_ZN") || symbol.starts_with("_R"));
    let start = Start::of(function, address, bias);
    let entries = parameter_entries(function);
    let describe = |(index, entry): (usize, &Entry<'_, '_>)| {
        let name = entry.holder_of(DW_AT_name).and_then(|holder| holder.text(DW_AT_name));
        let shape = shape_of(entry, has_rust_convention);
        Parameter {
            name: name.map_or_else(|| unnamed(index), |name| String::from_utf8_lossy(name).into()),
            stated: start.places(entry, shape == Shape::Indirect),
            is_located: is_located(entry) || shape == Shape::Empty,
            shape,
        }
    };
    let parameters = Vec::from_iter(entries.iter().enumerate().map(describe));
    let result = shape_of(function, has_rust_convention);
    let mut usual = placement::places(parameters.iter().map(|parameter| &parameter.shape), &result);

    // LLVM marks a function whose signature it has changed as one that a debugger must not call.
    let is_callable = function
        .origins()
        .filter_map(|entry| entry.number(DW_AT_calling_convention))
        .all(|convention| convention == DW_CC_normal.0.into());
    let written =
        |origin: Entry<'_, '_>| parameter_entries(&origin).iter().filter(|one| !one.has(DW_AT_artificial)).count();
    let is_complete = function.origins().all(|origin| written(origin) <= entries.len());
    // gcc gives a changed function another symbol, and no compiler changes one that other files can call.
    let is_unchanged = is_by_gcc || function.holder_of(DW_AT_external).is_some();
    let is_plain = |shape: &Shape| matches!(shape, Shape::Scalar(..) | Shape::Empty);
    let is_certain = is_unchanged && is_plain(&result) && parameters.iter().all(|one| is_plain(&one.shape));
    let agrees = |(one, usual): (&Parameter, &Vec<Place>)| {
        usual.is_empty() || one.stated.as_ref().is_none_or(|stated| stated == usual)
    };
    let is_plausible =
        (is_unchanged || parameters.iter().all(|one| one.is_located)) && parameters.iter().zip(&usual).all(agrees);
    if !(is_callable && is_complete && changes(&symbol).next().is_none() && (is_certain || is_plausible)) {
        usual.clear();
    }

    let slot = |(index, Parameter { name, shape, stated, is_located }): (usize, Parameter)| {
        // LLVM lets callers skip an argument that the function never uses.
        let usual = usual.get(index).filter(|_| is_by_gcc || is_located);
        shape.slot(name, usual.or(stated.as_ref()).map_or(&[], Vec::as_slice))
    };
    // Any other change may drop a result that no caller uses.
    let has_result = is_callable && changes(&symbol).all(|change| change == "constprop");
    Plan::new(parameters.into_iter().enumerate().map(slot).collect(), has_result.then(|| result.result_slot()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_compilers_suffix_tells_of_a_change() {
        for (symbol, expected) in [
            ("step", &[][..]),
            ("step.lto_priv.0", &[]),
            ("_ZN2ns4stepEi.constprop.0.isra.0", &["constprop", "isra"]),
            ("_ZN3app13core..fmt..Ab17h0123456789abcdefE", &[]),
            ("_ZN3app13core..fmt..Ab17h0123456789abcdefE.llvm.123", &[]),
            ("_ZN3app4step17h0123456789abcdefE.specialized.1", &["specialized"]),
        ] {
            assert_eq!(Vec::from_iter(super::changes(symbol)), expected, "{symbol}");
        }
    }
}
