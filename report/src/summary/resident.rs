//! Breaks a process's RSS down, by matching the kernel's resident pages with what the trace has at each address.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;
use serde::{Deserialize, Serialize};
use trace::message::{Info, Module};
use trace::record::Owner;
use trace::residency::{Backing, Residency};

use super::holdings::Holdings;
use crate::stacks::Stack;

/// Where a process's RSS was at one time. The parts add up to it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Resident {
    pub time_ns: u64,
    pub total: u64,
    pub live_heap: u64,
    /// What the allocator holds free, and its own bookkeeping.
    pub free_heap: u64,
    /// The program's own mappings, largest first.
    pub mappings: Vec<(Stack, u64)>,
    /// Mapped files, and the static data of programs and libraries.
    pub files: u64,
    pub stacks: u64,
    pub agent: u64,
    /// What a forked child has from its parent, or a process had when it was attached to.
    pub inherited: u64,
    pub is_attached: bool,
    pub unexplained: u64,
    /// Live heap that is not resident, and so no part of the total.
    pub untouched_heap: u64,
    /// The parts of the program's own mappings that are not resident, largest first.
    pub untouched: Vec<(Stack, u64)>,
}

/// A range of pages that are present.
struct Run {
    range: Range<u64>,
    /// The share of it that counts as resident.
    share: f64,
    backing: Backing,
}

/// All present pages, in the order of their addresses.
struct Present {
    runs: Vec<Run>,
}

fn length(range: &Range<u64>) -> f64 {
    range.end.saturating_sub(range.start) as f64
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> f64 {
    length(&(one.start.max(other.start)..one.end.min(other.end)))
}

impl Present {
    fn of(reading: &Residency, page_size: u64) -> Self {
        let mut runs = Vec::new();
        for area in &reading.areas {
            let ranges = area.present(page_size);
            // A page that has only been read maps the shared zero page: it is present, and not counted as resident.
            let share = area.resident_bytes as f64 / ranges.iter().map(length).sum::<f64>();
            runs.extend(ranges.into_iter().map(|range| Run { range, share, backing: area.backing() }));
        }
        Self { runs }
    }

    fn bytes_in(&self, range: &Range<u64>) -> f64 {
        let from = &self.runs[self.runs.partition_point(|run| run.range.end <= range.start)..];
        from.iter()
            .take_while(|run| run.range.start < range.end)
            .map(|run| overlap(&run.range, range) * run.share)
            .sum()
    }
}

fn largest_first(by_stack: BTreeMap<Stack, f64>) -> Vec<(Stack, u64)> {
    let mut rows = Vec::from_iter(
        by_stack.into_iter().map(|(stack, bytes)| (stack, bytes.round() as u64)).filter(|&(_, bytes)| bytes > 0),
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
        let present = Present::of(reading, info.page_size);
        let page_size = info.page_size.max(1);
        let modules = modules.map(|(range, module)| {
            (
                range.start..range.end.saturating_add(page_size - 1) / page_size * page_size,
                module.path.ends_with(b"/libagent.so"),
            )
        });
        let modules = RangeMap::from_iter(modules.filter(|(range, _)| !range.is_empty()));
        let mut mappings = BTreeMap::new();
        let mut untouched = BTreeMap::new();
        let [mut heap, mut files, mut stacks, mut agent, mut inherited] = [0.0; 5];
        for Run { range, share, backing } in &present.runs {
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
                _ if info.forked || info.attached => &mut inherited,
                Backing::Break => &mut heap,
                Backing::Anonymous => continue,
            } += rest * share;
        }
        for (range, piece) in held.ranges.own() {
            *untouched.entry(piece.stack).or_default() += length(range) - present.bytes_in(range);
        }
        let mut live = 0.0;
        let mut all = 0.0;
        for (address, block) in held.blocks.all().filter(|(_, block)| block.size > 0) {
            let bytes = held.weights.bytes(block.size) as f64;
            live += bytes * present.bytes_in(&(address..address.saturating_add(block.size))) / block.size as f64;
            all += bytes;
        }
        let untouched_heap = all - live;
        let live = f64::min(live, heap + inherited);
        let parts = [live, heap - live, files, stacks, agent, inherited - (live - heap).max(0.0)];
        let parts @ [live_heap, free_heap, files, stacks, agent, inherited] = parts.map(|bytes| bytes.round() as u64);
        let total = reading.resident_bytes;
        let mappings = largest_first(mappings);
        let untouched = largest_first(untouched);
        let unexplained =
            parts.into_iter().chain(mappings.iter().map(|&(_, bytes)| bytes)).fold(total, u64::saturating_sub);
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
            is_attached: info.attached,
            unexplained,
            untouched_heap: untouched_heap.round() as u64,
            untouched,
        }
    }

    /// The part that is in the program's own mappings.
    pub fn mapped_bytes(&self) -> u64 {
        self.mappings.iter().fold(0, |sum, (_, bytes)| bytes.saturating_add(sum))
    }

    /// Its parts, each with a heading and a key for JSON.
    pub fn parts(&self) -> [(&'static str, &'static str, u64); 8] {
        [
            ("live heap", "live_heap_bytes", self.live_heap),
            ("held free by the allocator", "free_heap_bytes", self.free_heap),
            ("the program's own mappings", "mapped_bytes", self.mapped_bytes()),
            ("files, with code and static data", "file_bytes", self.files),
            ("thread stacks", "stack_bytes", self.stacks),
            (
                if self.is_attached { "from before attaching" } else { "inherited from the parent" },
                "inherited_bytes",
                self.inherited,
            ),
            ("inject itself", "agent_bytes", self.agent),
            ("unexplained", "unexplained_bytes", self.unexplained),
        ]
    }
}
