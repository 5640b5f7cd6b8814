//! pprof's `profile.proto`, compressed. Each sample is a stack, with a label for its kind of memory.

use std::io::{self, Write};

use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;

use super::Out;
use crate::sums::Sums;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<Pair>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "10")]
    duration_ns: u64,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

/// A type and its unit, a label's key and value, or a function and a line.
#[derive(Message)]
struct Pair(#[prost(uint64, tag = "1")] u64, #[prost(uint64, tag = "2")] u64);

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(message, required, tag = "3")]
    label: Pair,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, required, tag = "4")]
    line: Pair,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

const TYPES: [[&str; 2]; 6] = [
    ["alloc_objects", "count"],
    ["alloc_space", "bytes"],
    ["inuse_objects", "count"],
    ["inuse_space", "bytes"],
    ["peak_space", "bytes"],
    ["short_lived_objects", "count"],
];

pub fn write(sums: &Sums<'_>, out: &mut Out<'_>) -> io::Result<()> {
    let mut strings = IndexSet::from([String::new()]);
    let mut functions = IndexSet::new();
    let mut lines = IndexSet::new();
    let mut string = |text: &str| strings.insert_full(text.into()).0 as u64;
    let sample_types = TYPES.map(|[name, unit]| Pair(string(name), string(unit))).into();
    let mut profile = Profile {
        sample_types,
        default_sample_type: string("inuse_space"),
        duration_ns: sums.summary.duration_ns,
        ..Profile::default()
    };
    for (space, ledger) in sums.summed_spaces() {
        for (stack, totals) in ledger.stacks() {
            let mut locations = Vec::new();
            for frame in sums.frames(stack) {
                let function = functions
                    .insert_full((string(&frame.function), string(frame.file.as_deref().unwrap_or_default())))
                    .0;
                locations.push(lines.insert_full((function as u64 + 1, frame.line.unwrap_or(0))).0 as u64 + 1);
            }
            let values = vec![
                totals.allocations,
                totals.bytes_allocated,
                totals.leaked_blocks,
                totals.leaked_bytes,
                totals.peak_bytes,
                totals.short_lived,
            ];
            profile.samples.push(Sample { locations, values, label: Pair(string("space"), string(space)) });
        }
    }
    profile.functions = (1..).zip(functions).map(|(id, (name, file))| Function { id, name, file }).collect();
    profile.locations =
        (1..).zip(lines).map(|(id, (function, line))| Location { id, line: Pair(function, line.into()) }).collect();
    profile.strings = strings.into_iter().collect();
    let mut compressed = GzEncoder::new(out, flate2::Compression::fast());
    compressed.write_all(&profile.encode_to_vec()).and_then(|()| compressed.try_finish())
}
