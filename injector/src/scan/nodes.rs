//! The blocks and mappings that pointers can lead to, and the search for the one that has an address.

use std::ops::Range;

/// A node's index, or that of a root, which come after the nodes.
pub type Vertex = u32;

/// Nodes that are this close and this small share a table.
const NEAR_BYTES: u64 = 32 << 10;
/// A table has an entry for each such stretch.
const STEP_BYTES: u64 = 128;

/// Of two nodes that start at one address, the earlier kind is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Gpu,
    /// A GPU block whose address is only a name for it.
    Handle,
    Heap,
    /// A recorded block of Python's own allocator.
    Object,
    Mapping,
    /// A block or mapping of the parent's.
    Inherited,
    /// A chunk of glibc's from before attaching.
    Chunk,
    /// A block of Python's own allocator that was not recorded.
    Pooled,
}

#[derive(Clone, Copy)]
pub struct Node {
    pub start: u64,
    pub size: u64,
    /// Its number in the census, if it was recorded.
    pub site: u32,
    pub slack_words: u16,
    pub kind: Kind,
}

impl Node {
    pub fn unrecorded(kind: Kind, range: Range<u64>) -> Self {
        Self { start: range.start, size: range.end - range.start, site: u32::MAX, slack_words: 0, kind }
    }

    /// The address after the last that counts as pointing to it.
    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.start + if self.kind == Kind::Handle { 1 } else { self.size.max(1) }
    }

    /// Where it may have pointers.
    #[inline(always)]
    pub fn contents(&self) -> Range<u64> {
        let bytes = if self.kind == Kind::Handle { 0 } else { self.size + 8 * u64::from(self.slack_words) };
        self.start..self.start + bytes
    }
}

/// Nodes that are close together, or one that is large.
struct Cluster {
    start: u64,
    end: u64,
    first: Vertex,
    /// For each step, the first node that ends after its start. It is empty for a single node.
    table: Vec<Vertex>,
}

pub struct Nodes {
    /// In order, and none overlaps another.
    pub all: Vec<Node>,
    /// Those that were left out, because they lie within another: the blocks of an `operator new` that has a pool.
    pub nested: Vec<Node>,
    clusters: Vec<Cluster>,
    span: Range<u64>,
}

impl Nodes {
    pub fn of(mut all: Vec<Node>) -> Self {
        if !all.is_sorted_by_key(|node| (node.start, node.kind)) {
            all.sort_unstable_by_key(|node| (node.start, node.kind));
        }
        let mut nested = Vec::new();
        all.dedup_by(|node, before| {
            let is_nested = node.start < before.end();
            nested.extend((is_nested && matches!(node.kind, Kind::Heap | Kind::Gpu | Kind::Handle)).then_some(*node));
            is_nested
        });
        let is_near = |one: &Node, next: &Node| next.start - one.start <= NEAR_BYTES && next.size <= NEAR_BYTES;
        let mut clusters = Vec::new();
        let mut first = 0;
        for nodes in all.chunk_by(is_near) {
            let start = nodes[0].start;
            let mut table = Vec::new();
            for (index, node) in (first..).zip(nodes).filter(|_| nodes.len() > 1) {
                table.resize(table.len().max((node.end() - start).div_ceil(STEP_BYTES) as usize), index);
            }
            clusters.push(Cluster { start, end: nodes[nodes.len() - 1].end(), first, table });
            first += nodes.len() as Vertex;
        }
        let span = clusters.first().zip(clusters.last()).map_or(0..0, |(first, last)| first.start..last.end);
        Self { all, nested, clusters, span }
    }

    #[inline(always)]
    pub fn may_have(&self, address: u64) -> bool {
        self.span.contains(&address)
    }

    /// The first node that may have an address.
    #[inline(always)]
    fn near(&self, address: u64) -> Option<Vertex> {
        self.may_have(address).then_some(())?;
        let cluster = &self.clusters[self.clusters.partition_point(|cluster| cluster.end <= address)];
        let step = (address.checked_sub(cluster.start)? / STEP_BYTES) as usize;
        Some(cluster.table.get(step).copied().unwrap_or(cluster.first))
    }

    /// Brings the nodes of some addresses into the cache. These loads overlap, and those of a search wait for each other.
    pub fn fetch(&self, addresses: impl Iterator<Item = u64>) {
        let near = Vec::from_iter(addresses.filter_map(|address| self.near(address)));
        let last = self.all.len().saturating_sub(1);
        let starts = near.into_iter().map(|index| self[index].start ^ self.all[last.min(index as usize + 3)].start);
        std::hint::black_box(starts.fold(0, u64::wrapping_add));
    }

    /// The node that an address points into.
    #[inline(always)]
    pub fn at(&self, address: u64) -> Option<Vertex> {
        let mut index = self.near(address)?;
        while self.all[index as usize].end() <= address {
            index += 1;
        }
        (self.all[index as usize].start <= address).then_some(index)
    }

    /// The parts of a range that are in no node.
    pub fn gaps_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.all.partition_point(|node| node.end() <= range.start);
        let within = self.all[first..].iter().take_while(move |node| node.start < range.end);
        let mut start = range.start;
        let gaps = within.map(Node::contents).chain(std::iter::once(range.end..range.end)).map(move |taken| {
            let next = start.max(taken.end);
            std::mem::replace(&mut start, next)..taken.start
        });
        gaps.filter(|gap| !gap.is_empty())
    }
}

impl std::ops::Index<Vertex> for Nodes {
    type Output = Node;

    #[inline(always)]
    fn index(&self, vertex: Vertex) -> &Node {
        &self.all[vertex as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_leads_to_the_node_that_has_it() {
        let ranges = [16..16, 32..40, 48..2000, 2000..2001, 9000..9008, 9008..90_000, 90_000..90_016, 200_000..200_001];
        let mut all = Vec::from_iter(ranges.iter().rev().map(|range| Node::unrecorded(Kind::Heap, range.clone())));
        all.push(Node::unrecorded(Kind::Heap, 64..80));
        let nodes = Nodes::of(all);
        assert_eq!(nodes.nested.len(), 1);
        for address in 0..200_100 {
            let expected = ranges.iter().position(|range| range.contains(&address) || range.start == address);
            assert_eq!(nodes.at(address), expected.map(|index| index as Vertex), "{address}");
        }
        assert_eq!(Vec::from_iter(nodes.gaps_in(36..9004)), [40..48, 2001..9000]);
    }
}
