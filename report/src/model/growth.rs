//! The stacks that keep growing.

use serde_json::{Value, json};

use crate::summary::{Growing, Totals};
use crate::sums::{Measure, Sums};
use crate::words::size;

/// Those of the spaces that the user has chosen, fastest first.
fn chosen<'a>(sums: &Sums<'a>) -> impl Iterator<Item = &'a Growing> {
    let spaces = Vec::from_iter(sums.spaces().map(|(space, _)| space));
    sums.summary.growing.iter().filter(move |one| spaces.contains(&&*one.space))
}

/// The same, with the stacks of a space as one if they share `depth` call sites, as in [`Sums::groups`].
pub fn groups(sums: &Sums<'_>, depth: usize) -> Vec<Growing> {
    let mut all = Vec::new();
    for (space, _) in sums.spaces() {
        let totals = |one: &Growing| Totals {
            bytes_allocated: one.bytes_per_second,
            leaked_bytes: one.held_bytes,
            ..Totals::default()
        };
        let rows = chosen(sums).filter(|one| one.space == space).map(|one| (one.stack, totals(one)));
        all.extend(sums.groups(rows.collect(), Measure::Allocated, depth).into_iter().map(|group| Growing {
            space: space.into(),
            stack: group.example,
            bytes_per_second: group.totals.bytes_allocated,
            held_bytes: group.totals.leaked_bytes,
        }));
    }
    all.sort_by_key(|one| std::cmp::Reverse(one.bytes_per_second));
    all
}

pub fn rate(growing: &Growing) -> String {
    format!("{}/s", size(growing.bytes_per_second))
}

/// Where it grows, and how far it has come.
pub fn extent(Growing { space, held_bytes, .. }: &Growing) -> String {
    let place = match &**space {
        "mapped" => "of address space",
        "gpu" => "on the GPU",
        "python" => "of Python objects",
        "tensor" => "of tensors",
        _ => "of heap",
    };
    format!("to {} {place}", size(*held_bytes))
}

pub fn as_json(sums: &Sums<'_>) -> Value {
    let describe = |one: &Growing| {
        let object =
            json!({"space": one.space, "bytes_per_second": one.bytes_per_second, "held_bytes": one.held_bytes});
        sums.with_stack(one.stack, object)
    };
    chosen(sums).map(describe).collect()
}
