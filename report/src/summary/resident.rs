//! Explains a reading of the kernel's with what the trace knows to be at each address.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;
use serde::{Deserialize, Serialize};
use trace::message::{Info, Module};
use trace::record::Owner;
use trace::residency::{Backing, Residency};

use super::adder::Holdings;
use crate::stacks::Stack;

/// Where a process's RSS was at one time. The parts add up to it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Resident {
    pub time_ns: u64,
    pub total: u64,
    pub live_heap: u64,
    /// With the allocator's own bookkeeping.
    pub free_heap: u64,
    /// The program's own mappings, largest first.
    pub mappings: Vec<(Stack, u64)>,
    /// With the data of programs and libraries.
    pub files: u64,
    pub stacks: u64,
    pub agent: u64,
    /// What a forked child has from its parent.
    pub inherited: u64,
    pub unexplained: u64,
    /// These two are not resident, and no part of the total.
    pub untouched_heap: u64,
    pub untouched: Vec<(Stack, u64)>,
}

/// Resident ranges in order, each with the share of it that counts, and what backs it.
struct Present(Vec<(Range<u64>, f64, Backing)>);

fn length(range: &Range<u64>) -> f64 {
    range.end.saturating_sub(range.start) as f64
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> f64 {
    length(&(one.start.max(other.start)..one.end.min(other.end)))
}

impl Present {
    fn of(reading: &Residency, page_size: u64) -> Self {
        let mut all = Vec::new();
        for area in &reading.areas {
            let ranges = area.present(page_size);
            // A page that has only been read is present, and not resident.
            let share = area.resident_bytes as f64 / ranges.iter().map(length).sum::<f64>();
            all.extend(ranges.into_iter().map(|range| (range, share, area.backing())));
        }
        Self(all)
    }

    fn bytes_in(&self, range: &Range<u64>) -> f64 {
        let from = &self.0[self.0.partition_point(|(present, ..)| present.end <= range.start)..];
        from.iter()
            .take_while(|(present, ..)| present.start < range.end)
            .map(|(present, share, _)| overlap(present, range) * share)
            .sum()
    }
}

fn largest_first(by_stack: BTreeMap<Stack, f64>) -> Vec<(Stack, u64)> {
    let mut rows = Vec::from_iter(
        by_stack.into_iter().map(|(stack, bytes)| (stack, bytes.round() as u64)).filter(|row| row.1 > 0),
    );
    rows.sort_by_key(|&(_, bytes)| Reverse(bytes));
    rows
}

impl Resident {
    pub fn of<'a>(
        reading: &Residency,
        info: &Info,
        held: &Holdings,
        modules: impl Iterator<Item = (Range<u64>, &'a Module)>,
        time_ns: u64,
    ) -> Self {
        let (present, page_size) = (Present::of(reading, info.page_size), info.page_size.max(1));
        let modules = modules.map(|(range, module)| {
            (
                range.start..range.end.saturating_add(page_size - 1) / page_size * page_size,
                module.path.ends_with(b"/libagent.so"),
            )
        });
        let modules = RangeMap::from_iter(modules.filter(|(range, _)| !range.is_empty()));
        let (mut mappings, mut untouched) = (BTreeMap::new(), BTreeMap::new());
        let [mut heap, mut files, mut stacks, mut agent, mut inherited] = [0.0; 5];
        for (range, share, backing) in &present.0 {
            let mut rest = length(range);
            for (part, piece) in held.ranges.within(range.clone()) {
                rest -= length(&part);
                *match (piece.owner, backing) {
                    (Owner::Program, _) => mappings.entry(piece.stack).or_default(),
                    (Owner::Allocator, _) => &mut heap,
                    (Owner::Libc, Backing::Anonymous) => &mut stacks,
                    (Owner::Libc | Owner::Loader, _) => &mut files,
                } += length(&part) * share;
            }
            for (module, &is_agent) in modules.overlapping(range).filter(|_| *backing == Backing::Anonymous) {
                let data = overlap(module, range).min(rest);
                *(if is_agent { &mut agent } else { &mut files }) += data * share;
                rest -= data;
            }
            *match backing {
                Backing::File => &mut files,
                Backing::Stack => &mut stacks,
                Backing::Agent => &mut agent,
                _ if info.forked => &mut inherited,
                Backing::Break => &mut heap,
                Backing::Anonymous => continue,
            } += rest * share;
        }
        for (range, piece) in held.ranges.own() {
            *untouched.entry(piece.stack).or_default() += length(range) - present.bytes_in(range);
        }
        let (mut live, mut all) = (0.0, 0.0);
        for (address, block) in held.blocks.all().filter(|(_, block)| block.size > 0) {
            let bytes = held.weights.bytes(block.size) as f64;
            (live, all) = (
                live + bytes * present.bytes_in(&(address..address.saturating_add(block.size))) / block.size as f64,
                all + bytes,
            );
        }
        let (untouched_heap, live) = (all - live, f64::min(live, heap + inherited));
        let parts = [live, heap - live, files, stacks, agent, inherited - (live - heap).max(0.0)];
        let parts @ [live_heap, free_heap, files, stacks, agent, inherited] = parts.map(|bytes| bytes.round() as u64);
        let (total, mappings, untouched) = (reading.resident_bytes, largest_first(mappings), largest_first(untouched));
        let unexplained = parts.into_iter().chain(mappings.iter().map(|row| row.1)).fold(total, u64::saturating_sub);
        Self {
            time_ns,
            total,
            live_heap,
            free_heap,
            mappings,
            files,
            stacks,
            agent,
            inherited,
            unexplained,
            untouched_heap: untouched_heap.round() as u64,
            untouched,
        }
    }

    /// Its parts, each with a heading and a key for JSON.
    pub fn parts(&self) -> [(&'static str, &'static str, u64); 8] {
        [
            ("live heap", "live_heap_bytes", self.live_heap),
            ("held free by the allocator", "free_heap_bytes", self.free_heap),
            (
                "the program's own mappings",
                "mapped_bytes",
                self.mappings.iter().fold(0, |sum, row| row.1.saturating_add(sum)),
            ),
            ("files, with code and static data", "file_bytes", self.files),
            ("thread stacks", "stack_bytes", self.stacks),
            ("inherited from the parent", "inherited_bytes", self.inherited),
            ("inject itself", "agent_bytes", self.agent),
            ("unexplained", "unexplained_bytes", self.unexplained),
        ]
    }
}
