//! Sorts the blocks into Valgrind's four kinds, by the same rules.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use trace::scan::{Leak, Loss, Medium, Tally};

use super::census::{Holdings, Role};
use super::graph::{Graph, MARK, Pointers};
use super::layout::{Layout, Purpose, Region};
use super::memory::Memory;
use super::nodes::{Kind, Node, Nodes, Vertex};
use super::threads::Thread;

/// The smallest losses beyond this many lose their call stacks, so that the result fits in one chunk.
const MAX_LOSSES: usize = 8000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unreached,
    Possible,
    Reached,
}

/// The nodes, and then one vertex for all the roots. An edge into the middle of a block has the [`MARK`].
struct Edges {
    graph: Graph,
    /// The index of each marked edge that is aligned, and how far into its block it points.
    offsets: Vec<(u32, u32)>,
}

impl Edges {
    #[inline(always)]
    fn add(&mut self, nodes: &Nodes, target: Vertex, word: u64) {
        let node = &nodes[target];
        let offset = word - node.start;
        let index = self.graph.edges.len() as u32;
        if offset == 0 || node.kind == Kind::Mapping {
            self.graph.push(target);
        } else if let Some(offset) = u32::try_from(offset).ok().filter(|offset| offset.is_multiple_of(8)) {
            self.graph.edges.push(target | MARK);
            self.offsets.push((index, offset));
        } else {
            self.graph.push(target | MARK);
        }
    }

    fn of(memory: &mut Memory<'_>, threads: &[Thread], layout: &Layout, holdings: &Holdings) -> Self {
        let nodes = &layout.nodes;
        let pointers = Pointers { nodes, holdings };
        let mut edges = Self { graph: Graph::with_room_for(nodes.all.len() + 1), offsets: Vec::new() };
        let add = |from, to, word| {
            edges.graph.advance_to(from);
            edges.add(nodes, to, word);
        };
        pointers.each_edge(memory, |_, _| [0..0, 0..0], add);
        edges.graph.advance_to(nodes.all.len() as Vertex);
        for (range, region) in layout.regions.iter() {
            let role = match region {
                Region::Module(start) => holdings.modules[start].1,
                _ => Role::Program,
            };
            for gap in nodes.gaps_in(range.clone()) {
                memory.each_word(gap, |_, word| {
                    pointers.in_data(word, role).into_iter().for_each(|target| edges.add(nodes, target, word));
                });
            }
        }
        for thread in threads {
            for &word in &thread.registers {
                nodes.at(word).into_iter().for_each(|target| edges.add(nodes, target, word));
            }
            // A block that a thread runs on is in use.
            for target in [thread.stack_start, thread.thread_pointer].into_iter().filter_map(|word| nodes.at(word)) {
                edges.graph.push(target);
            }
        }
        for target in holdings.ignored.iter().filter_map(|&address| nodes.at(address)) {
            edges.graph.push(target);
        }
        edges.graph.close();
        edges
    }

    fn offset(&self, index: u32) -> Option<u64> {
        Some(self.offsets[self.offsets.binary_search_by_key(&index, |&(index, _)| index).ok()?].1.into())
    }
}

/// Whether a word points to a table of virtual functions: into a module, at the address of code.
fn is_vtable(memory: &mut Memory<'_>, holdings: &Holdings, word: Option<u64>) -> bool {
    let first = word.filter(|&table| holdings.module_at(table).is_some()).and_then(|table| memory.word(table));
    first.and_then(|function| memory.mapping_at(function)).is_some_and(|mapping| mapping.is_executable)
}

/// Whether a pointer this far into a block is the usual way to hold it.
fn is_idiom(memory: &mut Memory<'_>, holdings: &Holdings, node: &Node, offset: u64) -> bool {
    let Some(first) = memory.word(node.start) else { return false };
    // `new[]` puts the count before the elements, and sqlite the size before the bytes.
    let is_array = offset == 8 && first != 0 && (node.size - 8).is_multiple_of(first);
    // The old `std::string` has its length, its capacity and a count before the characters.
    let is_string = offset == 24 && memory.word(node.start + 8) == Some(node.size - 25) && first <= node.size - 25;
    let second = memory.word(node.start + offset);
    is_array || is_string || is_vtable(memory, holdings, Some(first)) && is_vtable(memory, holdings, second)
}

fn mark(memory: &mut Memory<'_>, pointers: Pointers<'_>, edges: &Edges) -> Vec<State> {
    let nodes = pointers.nodes;
    let mut states = vec![State::Unreached; nodes.all.len()];
    let mut pending = vec![nodes.all.len() as Vertex];
    for (vertex, node) in (0..).zip(&nodes.all) {
        let is_root = matches!(node.kind, Kind::Inherited | Kind::Chunk) || pointers.role(node) == Role::Loader;
        if is_root {
            states[vertex as usize] = State::Reached;
        }
        // What a mapping holds is alive even if the mapping's own address is not found: the kernel may be the one to have that.
        if is_root || node.kind == Kind::Mapping {
            pending.push(vertex);
        }
    }
    let mut doubtful = Vec::new();
    let mut possible = Vec::new();
    let mut spans = Vec::new();
    let mut found = Vec::new();
    loop {
        while !pending.is_empty() {
            // Each step is taken for many vertices at once, so that their cache misses overlap.
            let batch = pending.drain(pending.len().saturating_sub(256)..);
            spans.extend(batch.map(|vertex| edges.graph.span(vertex)));
            found.extend(spans.drain(..).flatten().map(|index| (index, edges.graph.edges[index as usize])));
            for (index, edge) in found.drain(..) {
                match &mut states[(edge & !MARK) as usize] {
                    State::Reached => {}
                    _ if edge & MARK != 0 => doubtful.push(index),
                    state => {
                        *state = State::Reached;
                        pending.push(edge);
                    }
                }
            }
        }
        let Some(index) = doubtful.pop() else { break };
        let target = edges.graph.edges[index as usize] & !MARK;
        let mut is_usual = |offset| is_idiom(memory, pointers.holdings, &nodes[target], offset);
        if states[target as usize] == State::Reached {
            continue;
        } else if edges.offset(index).is_some_and(&mut is_usual) {
            states[target as usize] = State::Reached;
            pending.push(target);
        } else {
            possible.push(target);
        }
    }
    while let Some(vertex) = possible.pop() {
        if states[vertex as usize] == State::Unreached {
            states[vertex as usize] = State::Possible;
            possible.extend(edges.graph.from(vertex).iter().map(|edge| edge & !MARK));
        }
    }
    // An allocator's own blocks are not the program's to free.
    let own = nodes.all.iter().zip(&mut states).filter(|(node, _)| pointers.role(node) == Role::Allocator);
    own.for_each(|(_, state)| *state = State::Reached);
    states
}

/// For each block that `is_lost`, the one that leads to it and that nothing leads to; that may be itself.
fn leaders(graph: &Graph, count: usize, is_lost: impl Fn(Vertex) -> bool) -> Vec<Vertex> {
    const NONE: Vertex = Vertex::MAX;
    let mut leaders = vec![NONE; count];
    let mut pending = Vec::new();
    let lost = || (0..count as Vertex).filter(|&vertex| is_lost(vertex));
    for leader in lost() {
        if leaders[leader as usize] != NONE {
            continue;
        }
        leaders[leader as usize] = leader;
        pending.push(leader);
        while let Some(vertex) = pending.pop() {
            for target in graph.from(vertex).iter().map(|edge| edge & !MARK).filter(|&target| is_lost(target)) {
                let own = &mut leaders[target as usize];
                if *own == NONE {
                    pending.push(target);
                }
                if *own == NONE || *own == target {
                    *own = leader;
                }
            }
        }
    }
    // One that has led at first may have been taken over, always by a later one.
    for vertex in lost().rev().chain(lost()) {
        leaders[vertex as usize] = leaders[leaders[vertex as usize] as usize];
    }
    leaders
}

/// The bytes of each mapping that nothing points to, as far as they can be used and are not code.
fn lost_mappings(memory: &Memory<'_>, pointers: Pointers<'_>, states: &[State]) -> Vec<(u32, Tally)> {
    let Pointers { nodes, holdings } = pointers;
    let mut held = HashSet::default();
    let mut lost = BTreeMap::<u64, (u32, Tally)>::new();
    for (range, piece) in holdings.mappings.iter() {
        let own = nodes.at(range.start).filter(|&vertex| nodes[vertex].kind == Kind::Mapping);
        let is_programs = |vertex: Vertex| pointers.role(&nodes[vertex]) == Role::Program;
        if own.is_some_and(|vertex| states[vertex as usize] == State::Unreached && is_programs(vertex)) {
            let usable = memory.mappings_in(range.clone()).filter(|one| one.is_readable && !one.is_executable);
            let (_, tally) = lost.entry(piece.serial).or_insert((piece.site, Tally { bytes: 0, blocks: 1 }));
            tally.bytes +=
                usable.map(|one| one.range.end.min(range.end) - one.range.start.max(range.start)).sum::<u64>();
        } else {
            held.insert(piece.serial);
        }
    }
    lost.into_iter()
        .filter(|(serial, (_, tally))| !held.contains(serial) && tally.bytes > 0)
        .map(|(_, row)| row)
        .collect()
}

/// What is reachable, and what is lost.
pub fn find(memory: &mut Memory<'_>, threads: &[Thread], holdings: &Holdings) -> anyhow::Result<(Tally, Vec<Loss>)> {
    let layout = Layout::of(memory, threads, holdings, Purpose::Verdict);
    let nodes = &layout.nodes;
    let edges = Edges::of(memory, threads, &layout, holdings);
    edges.graph.check_size()?;
    let pointers = Pointers { nodes, holdings };
    let states = mark(memory, pointers, &edges);
    memory.check()?;
    let is_lost = |vertex: Vertex| states[vertex as usize] == State::Unreached && nodes[vertex].kind != Kind::Mapping;
    let leaders = leaders(&edges.graph, nodes.all.len(), is_lost);

    let tally = |node: &Node| Tally { bytes: node.size, blocks: 1 };
    let mut reachable: Tally = nodes.nested.iter().map(tally).sum();
    let mut sums = HashMap::<(Leak, Medium, u32, Option<u32>), Tally>::default();
    for ((vertex, node), leader) in (0..).zip(&nodes.all).zip(leaders) {
        let medium = match node.kind {
            Kind::Heap => Medium::Heap,
            Kind::Gpu | Kind::Handle => Medium::Gpu,
            _ => continue,
        };
        *match states[vertex as usize] {
            State::Reached => &mut reachable,
            State::Possible => sums.entry((Leak::PossiblyLost, medium, node.site, None)).or_default(),
            State::Unreached if leader == vertex => sums.entry((Leak::Lost, medium, node.site, None)).or_default(),
            State::Unreached => {
                sums.entry((Leak::IndirectlyLost, medium, node.site, Some(nodes[leader].site))).or_default()
            }
        } += tally(node);
    }
    for (site, tally) in lost_mappings(memory, pointers, &states) {
        *sums.entry((Leak::Lost, Medium::Mapped, site, None)).or_default() += tally;
    }
    let mut rows = Vec::from_iter(sums);
    rows.sort_unstable_by_key(|&(key, tally)| (Reverse(tally.bytes), key));
    let mut rest = BTreeMap::<_, Tally>::new();
    for ((leak, medium, ..), tally) in rows.split_off(MAX_LOSSES.min(rows.len())) {
        *rest.entry((leak, medium, u32::MAX, None)).or_default() += tally;
    }
    let loss = |((leak, medium, site, leader), tally): ((Leak, Medium, u32, Option<u32>), Tally)| Loss {
        leak: leak.into(),
        medium: medium.into(),
        site: holdings.describe(site),
        leader: leader.map(|site| holdings.describe(site)),
        tally,
    };
    Ok((reachable, rows.into_iter().chain(rest).map(loss).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lost_structure_has_one_leader_wherever_its_blocks_lie() {
        // A list that runs towards lower addresses, a cycle that leads to another, and a block by itself.
        let edges = [(2, 1), (1, 0), (3, 4), (4, 3), (5, 6), (6, 5), (6, 3)];
        let graph = Graph::of(8, || edges.into_iter());
        assert_eq!(leaders(&graph, 8, |_| true), [2, 2, 2, 5, 5, 5, 5, 7]);
    }
}
