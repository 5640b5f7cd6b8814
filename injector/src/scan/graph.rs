//! The pointers between nodes, and those from roots.

use std::ops::Range;

use anyhow::ensure;

use super::census::{Holdings, Role};
use super::memory::Memory;
use super::nodes::{Kind, Node, Nodes, Vertex};

/// The highest bit of an edge is left to the graph's user.
pub const MARK: u32 = 1 << 31;

/// Edges, by the vertex that they leave.
pub struct Graph {
    /// For each vertex, the index of its first edge, and after the last vertex their number.
    bounds: Vec<u32>,
    pub edges: Vec<u32>,
}

impl Graph {
    pub fn with_room_for(vertices: usize) -> Self {
        let mut bounds = Vec::with_capacity(vertices + 1);
        bounds.push(0);
        Self { bounds, edges: Vec::new() }
    }

    /// The graph of these edges, in any order. It asks for them twice.
    pub fn of<I: Iterator<Item = (Vertex, Vertex)>>(vertices: usize, all: impl Fn() -> I) -> Self {
        let mut bounds = vec![0u32; vertices + 1];
        all().for_each(|(from, _)| bounds[from as usize] += 1);
        let count = bounds.iter_mut().fold(0, |sum, bound| {
            *bound += sum;
            *bound
        });
        let mut edges = vec![0; count as usize];
        all().for_each(|(from, to)| {
            bounds[from as usize] -= 1;
            edges[bounds[from as usize] as usize] = to;
        });
        Self { bounds, edges }
    }

    /// Adds an edge to the vertex that is being built. Returns false if it only repeats the last.
    #[inline(always)]
    pub fn push(&mut self, edge: u32) -> bool {
        let is_new = !self.has_open_edges() || self.edges.last() != Some(&edge);
        if is_new {
            self.edges.push(edge);
        }
        is_new
    }

    #[inline(always)]
    pub fn has_open_edges(&self) -> bool {
        self.bounds.last() != Some(&(self.edges.len() as u32))
    }

    /// Finishes the vertex that is being built.
    #[inline(always)]
    pub fn close(&mut self) {
        self.bounds.push(self.edges.len() as u32);
    }

    /// Finishes all vertices before this one.
    #[inline(always)]
    pub fn advance_to(&mut self, vertex: Vertex) {
        while self.vertices() < vertex {
            self.close();
        }
    }

    /// Fails if its numbers have overflowed.
    pub fn check_size(&self) -> anyhow::Result<()> {
        ensure!(self.bounds.len().max(self.edges.len()) < MARK as usize, "it has over two billion blocks or pointers");
        Ok(())
    }

    pub fn into_edges(self) -> Vec<u32> {
        self.edges
    }

    pub fn vertices(&self) -> Vertex {
        self.bounds.len() as Vertex - 1
    }

    /// The indices of a vertex's edges.
    #[inline(always)]
    pub fn span(&self, vertex: Vertex) -> Range<u32> {
        self.bounds[vertex as usize]..self.bounds[vertex as usize + 1]
    }

    #[inline(always)]
    pub fn from(&self, vertex: Vertex) -> &[u32] {
        let span = self.span(vertex);
        &self.edges[span.start as usize..span.end as usize]
    }
}

/// Tells pointers that keep a node alive from those that only an allocator's or a driver's bookkeeping has.
#[derive(Clone, Copy)]
pub struct Pointers<'a> {
    pub nodes: &'a Nodes,
    pub holdings: &'a Holdings,
}

impl Pointers<'_> {
    /// Whose a node is.
    #[inline(always)]
    pub fn role(self, node: &Node) -> Role {
        self.holdings.site(node.site).map_or(Role::Program, |site| site.role)
    }

    /// The node that a word in one of a module's blocks keeps alive.
    #[inline(always)]
    pub fn in_block(self, word: u64, role: Role) -> Option<Vertex> {
        let is_gpus = |vertex: Vertex| matches!(self.nodes[vertex].kind, Kind::Gpu | Kind::Handle);
        self.nodes.at(word).filter(|&vertex| role != Role::Driver || !is_gpus(vertex))
    }

    /// Shows `visit` each pointer from one node to another, in order: the two nodes, and the word. It leaves out those at
    /// the addresses that are `skipped`.
    #[inline(always)]
    pub fn each_edge(
        self,
        memory: &mut Memory<'_>,
        skipped: impl Fn(Vertex, &Node) -> [Range<u64>; 2],
        mut visit: impl FnMut(Vertex, Vertex, u64),
    ) {
        const BATCH: usize = 512;
        let mut batch = Vec::new();
        let mut flush = |batch: &mut Vec<(Vertex, u64)>| {
            self.nodes.fetch(batch.iter().map(|&(_, word)| word));
            for (from, word) in batch.drain(..) {
                if let Some(to) = self.in_block(word, self.role(&self.nodes[from])).filter(|&to| to != from) {
                    visit(from, to, word);
                }
            }
        };
        for (vertex, node) in (0..).zip(&self.nodes.all) {
            let skipped = skipped(vertex, node);
            memory.each_word(node.contents(), |address, word| {
                if self.nodes.may_have(word) && !skipped.iter().any(|range| range.contains(&address)) {
                    batch.push((vertex, word));
                    if batch.len() == BATCH {
                        flush(&mut batch);
                    }
                }
            });
        }
        flush(&mut batch);
    }

    /// As [`Self::in_block`], for a word in a module's data.
    pub fn in_data(self, word: u64, role: Role) -> Option<Vertex> {
        self.in_block(word, role).filter(|&vertex| {
            let node = &self.nodes[vertex];
            match role {
                // It points to free chunks, each of which starts in the last word of the block before.
                Role::Libc => word == node.start || !word.is_multiple_of(16) || word + 8 < node.end(),
                Role::Allocator => self.role(node) == Role::Allocator,
                _ => true,
            }
        })
    }
}
