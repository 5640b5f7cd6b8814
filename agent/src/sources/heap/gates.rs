//! Which heap functions get a gate when blocks are sampled.

use hook::gate::{Cost, Gate};

use super::local::Local;

/// The gate for a function of libc's, or of a module that leaves `malloc` to others.
///
/// A call that passes is not followed, so it must count no block twice, and its mappings must be known for the allocator's.
pub fn gate_for(symbol: &str, in_libc: bool) -> Option<Gate> {
    // SAFETY: the sampler is in the heap's static thread-local storage.
    let allowance = unsafe { Local::current().sampler.allowance() };
    match (symbol, in_libc) {
        ("malloc", true) => Some(Gate::Affordable(allowance, Cost::First)),
        ("calloc", true) => Some(Gate::Affordable(allowance, Cost::Product)),
        // It leaves a null block to `malloc`.
        ("realloc", true) => Some(Gate::Both(allowance)),
        ("free", true) => Some(Gate::Unmarked),
        _ => symbol.starts_with("_Zd").then_some(Gate::Unmarked),
    }
}
