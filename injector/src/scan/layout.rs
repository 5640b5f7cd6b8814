//! Sorts a process's memory into nodes, which live only if something points to them, and the regions that are roots.
//!
//! Whatever is not known to be dead is a root, so that a mistake hides a leak and never invents one.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};
use trace::record::Owner;

use super::blocks::Block;
use super::census::{Holdings, Role};
use super::memory::Memory;
use super::nodes::{Kind, Node, Nodes};
use super::threads::Thread;
use super::{glibc, python};

/// How much of one of the agent's own stacks may have the registers of the thread that is on it.
const AGENTS_FRAMES_BYTES: u64 = 16 << 10;

/// What a region is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Region {
    /// The data of the module that starts at this address.
    Module(u64),
    /// The stack of the thread that has this index.
    Stack(usize),
    /// Its thread-local data, where that is not on its stack.
    ThreadData(usize),
    /// Memory from before the recording, or a mapping that an allocator of the program's carves up.
    Other,
}

/// What a layout is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Python's objects are only words in its mappings, as they are to Valgrind.
    Verdict,
    /// They are nodes.
    Holders,
}

pub struct Layout {
    pub nodes: Nodes,
    /// The nodes within these are no part of them.
    pub regions: RangeMap<u64, Region>,
}

fn remove(regions: &mut RangeMap<u64, Region>, range: Range<u64>) {
    if !range.is_empty() {
        regions.remove(range);
    }
}

fn label(regions: &mut RangeMap<u64, Region>, range: Range<u64>, region: Region) {
    if !range.is_empty() {
        regions.insert(range, region);
    }
}

/// The stack that libc or the kernel has made around an address, with the thread-local data at its top.
fn stack_around(address: u64, thread: &Thread, memory: &Memory<'_>, holdings: &Holdings) -> Option<Range<u64>> {
    let mapping = memory.mapping_at(address)?;
    if let Some((range, piece)) = holdings.mappings.get_key_value(&address) {
        return (piece.owner == Owner::Libc).then(|| range.clone());
    }
    let has_guard = memory.mapping_at(mapping.range.start.wrapping_sub(1)).is_some_and(|below| !below.is_readable);
    let is_threads = has_guard && (address..mapping.range.end).contains(&thread.thread_pointer);
    let top = mapping.range.end.min(thread.thread_pointer.saturating_add(hook::page_size() as u64));
    if mapping.name == "[stack]" {
        Some(mapping.range.clone())
    } else {
        (is_threads && holdings.has_earlier_heap).then_some(mapping.range.start..top)
    }
}

fn regions(memory: &Memory<'_>, threads: &[Thread], holdings: &Holdings) -> RangeMap<u64, Region> {
    let readable = memory.mappings.iter().filter(|mapping| mapping.is_readable);
    let mut regions = RangeMap::from_iter(readable.map(|mapping| (mapping.range.clone(), Region::Other)));
    for (range, piece) in holdings.mappings.iter() {
        // What libc maps without a file is a stack. That of a thread that is alive comes back below.
        let is_stack = piece.owner == Owner::Libc && memory.mapping_at(range.start).is_some_and(|one| one.inode == 0);
        if piece.owner == Owner::Allocator || is_stack {
            remove(&mut regions, range.clone());
        }
    }
    for (module, role) in holdings.modules.values() {
        match role {
            Role::Agent => remove(&mut regions, module.start..module.end),
            _ => label(&mut regions, module.start..module.end, Region::Module(module.start)),
        }
    }
    memory.agents.iter().for_each(|own| remove(&mut regions, own.clone()));
    for (index, thread) in threads.iter().enumerate() {
        match stack_around(thread.thread_pointer, thread, memory, holdings) {
            Some(own) => label(&mut regions, own, Region::Stack(index)),
            None => {
                let around =
                    regions.get_key_value(&thread.thread_pointer).filter(|(_, region)| **region == Region::Other);
                let near =
                    thread.thread_pointer.saturating_sub(64 << 10)..thread.thread_pointer.saturating_add(64 << 10);
                let part = around.map_or(0..0, |(range, _)| range.start.max(near.start)..range.end.min(near.end));
                label(&mut regions, part, Region::ThreadData(index));
            }
        }
    }
    for (index, thread) in threads.iter().enumerate() {
        let start = thread.stack_start;
        if let Some(own) = stack_around(start, thread, memory, holdings) {
            remove(&mut regions, own.start..start);
            label(&mut regions, start..own.end, Region::Stack(index));
        } else if let Some(own) = memory.agents.get(&start).cloned().or_else(|| {
            holdings
                .module_at(start)
                .filter(|(_, role)| *role == Role::Agent)
                .map(|(module, _)| module.start..module.end)
        }) {
            label(&mut regions, start..own.end.min(start + AGENTS_FRAMES_BYTES), Region::Stack(index));
        }
    }
    regions
}

impl Layout {
    pub fn of(memory: &mut Memory<'_>, threads: &[Thread], holdings: &Holdings, purpose: Purpose) -> Self {
        let mut regions = regions(memory, threads, holdings);
        let node = |kind: Kind, Block { start, size, slack_words, site }: Block| Node {
            start,
            size,
            site,
            slack_words,
            kind: if holdings.site(site).is_some() { kind } else { Kind::Inherited },
        };
        let mut all = Vec::from_iter(holdings.heap.iter().map(|block| node(Kind::Heap, block)));
        let own_mappings = || holdings.mappings.iter().filter(|(_, piece)| piece.owner == Owner::Program);
        if holdings.has_earlier_heap {
            let chunks = glibc::walk(memory, &mut regions, holdings);
            let is_recorded = |chunk: &Node| {
                let next = all.get(all.partition_point(|block| block.end() <= chunk.start));
                next.is_some_and(|block| block.start < chunk.end())
            };
            all.extend(Vec::from_iter(chunks.into_iter().filter(|chunk| !is_recorded(chunk))));
        }
        for &block in holdings.gpu.values() {
            all.push(node(
                if block.slack_words == 0 { Kind::Gpu } else { Kind::Handle },
                Block { slack_words: 0, ..block },
            ));
        }
        if let Some(interpreter) = holdings.interpreter.filter(|_| purpose == Purpose::Holders) {
            all.extend(holdings.objects.iter().map(|block| node(Kind::Object, block)));
            if holdings.has_earlier_heap || !holdings.has_objects {
                // The bounds of thread-local data are a guess, and an arena may lie within them.
                let unknown =
                    regions.iter().filter(|(_, region)| matches!(region, Region::Other | Region::ThreadData(_)));
                for range in RangeSet::from_iter(unknown.map(|(range, _)| range.clone())) {
                    python::walk_pools(memory, &interpreter, range, &mut all);
                }
            }
        }
        all.sort_unstable_by_key(|node| (node.start, node.kind));
        let mut mappings = Vec::new();
        for (range, piece) in own_mappings() {
            let next = all.get(all.partition_point(|block| block.start < range.start));
            if next.is_none_or(|block| block.start >= range.end) {
                let block =
                    Block { start: range.start, size: range.end - range.start, slack_words: 0, site: piece.site };
                mappings.push(node(Kind::Mapping, block));
            } else if purpose == Purpose::Holders {
                // Between its blocks are free ones.
                remove(&mut regions, range.clone());
            }
        }
        all.append(&mut mappings);
        Self { nodes: Nodes::of(all), regions }
    }
}
