//! pprof's `profile.proto`, compressed. Each sample is a stack, with a label for its kind of memory, or a path of calls.

use std::io::{self, Write};

use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;

use super::Out;
use crate::model::calls::Measured;
use crate::stacks::Stack;
use crate::summary::Totals;
use crate::sums::Sums;
use crate::symbols::{ByFrame, Frame};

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
    #[prost(uint64, tag = "9")]
    time_ns: u64,
    #[prost(uint64, tag = "10")]
    duration_ns: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<Pair>,
    #[prost(uint64, tag = "12")]
    period: u64,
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
    #[prost(message, optional, tag = "3")]
    label: Option<Pair>,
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

/// This many of the types come first, and are those of a heap profile of Go's.
const GO_TYPES: usize = 4;
const TYPES: [[&str; 2]; 6] = [
    ["alloc_objects", "count"],
    ["alloc_space", "bytes"],
    ["inuse_objects", "count"],
    ["inuse_space", "bytes"],
    ["peak_space", "bytes"],
    ["short_lived_objects", "count"],
];

/// The types of a profile of calls. The last is there only if it was recorded.
const TIME_TYPES: [[&str; 2]; 3] = [["calls", "count"], ["time", "nanoseconds"], ["off_cpu", "nanoseconds"]];

fn write_compressed(parts: &[Vec<u8>], out: &mut Out<'_>) -> io::Result<()> {
    let mut compressed = GzEncoder::new(out, flate2::Compression::fast());
    parts.iter().try_for_each(|part| compressed.write_all(part)).and_then(|()| compressed.try_finish())
}

/// A sample for each path of calls.
fn write_time(sums: &Sums<'_>, out: &mut Out<'_>) -> io::Result<()> {
    let tree = sums.summary.call_tree();
    let types = TIME_TYPES.len() - usize::from(!Measured::of(&sums.summary.processes).has_off_cpu);
    let mut strings = IndexSet::from([""]);
    let mut functions = IndexSet::new();
    let mut string = |text| strings.insert_full(text).0 as u64;
    let mut profile = Profile { duration_ns: sums.summary.duration_ns, ..Profile::default() };
    profile.sample_types = TIME_TYPES[..types].iter().map(|[name, unit]| Pair(string(name), string(unit))).collect();
    profile.default_sample_type = string("time");
    for (node, names) in tree.stacks() {
        let locations = names.map(|name| functions.insert_full(string(name)).0 as u64 + 1).collect();
        let values = [node.calls, node.self_ns, node.off_cpu_ns][..types].into();
        profile.samples.push(Sample { locations, values, label: None });
    }
    profile.locations = (1..=functions.len() as u64).map(|id| Location { id, line: Pair(id, 0) }).collect();
    profile.functions = (1..).zip(functions).map(|(id, name)| Function { id, name, file: 0 }).collect();
    profile.strings = strings.into_iter().map(Into::into).collect();
    write_compressed(&[profile.encode_to_vec()], out)
}

pub fn write(sums: &Sums<'_>, out: &mut Out<'_>) -> io::Result<()> {
    if sums.shows_time() {
        return write_time(sums, out);
    }
    let rows = sums
        .summed_spaces()
        .flat_map(|(space, ledger)| ledger.stacks().map(move |(stack, totals)| (space, stack, totals)));
    let profile = Profile { duration_ns: sums.summary.duration_ns, ..Profile::default() };
    write_rows(sums, profile, rows, TYPES.len(), "inuse_space", out)
}

/// A profile as a Go program serves it, which is what scrapers expect: of this moment, and with only Go's types.
pub fn write_heap_profile<'a>(
    sums: &Sums<'_>,
    rows: impl Iterator<Item = (&'a str, Stack, Totals)>,
    default_type: &str,
    out: &mut Out<'_>,
) -> io::Result<()> {
    let time_ns = sums.summary.wall_ns.saturating_add(sums.summary.duration_ns);
    write_rows(sums, Profile { time_ns, ..Profile::default() }, rows, GO_TYPES, default_type, out)
}

fn write_rows<'a>(
    sums: &Sums<'_>,
    mut profile: Profile,
    rows: impl Iterator<Item = (&'a str, Stack, Totals)>,
    types: usize,
    default_type: &str,
    out: &mut Out<'_>,
) -> io::Result<()> {
    let mut strings = IndexSet::from([String::new()]);
    let mut functions = IndexSet::new();
    let mut lines = IndexSet::new();
    let mut string =
        |text: &str| strings.get_index_of(text).unwrap_or_else(|| strings.insert_full(text.into()).0) as u64;
    profile.sample_types = TYPES[..types].iter().map(|[name, unit]| Pair(string(name), string(unit))).collect();
    profile.default_sample_type = string(default_type);
    profile.period_type = Some(Pair(string("space"), string("bytes")));
    profile.period = sums.summary.sample_bytes().unwrap_or(1);
    let mut known = ByFrame::default();
    let mut samples = Vec::new();
    for (space, stack, totals) in rows {
        let mut locate = |frame: &Frame| {
            let function =
                functions.insert_full((string(&frame.function), string(frame.file.as_deref().unwrap_or_default()))).0;
            lines.insert_full((function as u64 + 1, frame.line.unwrap_or(0))).0 as u64 + 1
        };
        let locations = sums.frames_to_root(stack).iter().map(|frame| *known.get(frame, &mut locate)).collect();
        let values = [
            totals.allocations,
            totals.bytes_allocated,
            totals.leaked_blocks,
            totals.leaked_bytes,
            totals.peak_bytes,
            totals.short_lived,
        ];
        let label = Pair(string("space"), string(space));
        // Encoded at once, a sample takes a tenth of the memory. Messages that follow one another are read as one.
        let sample = Sample { locations, values: values[..types].into(), label: Some(label) };
        Profile { samples: vec![sample], ..Profile::default() }.encode(&mut samples)?;
    }
    profile.functions = (1..).zip(functions).map(|(id, (name, file))| Function { id, name, file }).collect();
    profile.locations =
        (1..).zip(lines).map(|(id, (function, line))| Location { id, line: Pair(function, line.into()) }).collect();
    profile.strings = strings.into_iter().collect();
    write_compressed(&[profile.encode_to_vec(), samples], out)
}
