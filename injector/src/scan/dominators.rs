//! Finds what alone keeps each node alive: its immediate dominator, by the semi-NCA algorithm.
//!
//! Roots come in ranks. A pointer from what only a later rank reaches does not count for what an earlier one does. So a
//! global still holds its table when a thread's stack has a copy of the address.

use super::graph::Graph;
use super::nodes::Vertex;

/// A vertex's place in a depth-first walk. 0 is the start, which leads to every root.
pub type Place = u32;

#[derive(Default)]
pub struct Dominators {
    /// By place.
    pub vertices: Vec<Vertex>,
    /// By place. A dominator's is always lower.
    pub dominators: Vec<Place>,
    /// The edges between places, within each rank, other than those that the walk has taken.
    others: Vec<(Place, Place)>,
    /// By place: its parent in the walk.
    parents: Vec<Place>,
    /// The places of the roots, in order. What one has reached first comes before the next.
    first_roots: Vec<Place>,
}

/// The forest of the places that have been processed, with the lowest semidominator on each path.
struct Forest {
    ancestors: Vec<Place>,
    lowest: Vec<Place>,
    path: Vec<Place>,
}

impl Forest {
    /// The lowest semidominator from a place up to, and not including, the first that is not above `limit`.
    fn lowest_above(&mut self, place: Place, limit: Place) -> Place {
        let mut top = place;
        while self.ancestors[top as usize] > limit {
            self.path.push(top);
            top = self.ancestors[top as usize];
        }
        while let Some(below) = self.path.pop() {
            self.lowest[below as usize] = self.lowest[below as usize].min(self.lowest[top as usize]);
            self.ancestors[below as usize] = self.ancestors[top as usize];
            top = below;
        }
        self.lowest[place as usize]
    }
}

impl Dominators {
    /// Walks the graph, and finds no dominators yet.
    fn walk(graph: Graph, ranks: &[Vec<Vertex>]) -> Self {
        let mut walk = Self { vertices: vec![0], parents: vec![0], ..Self::default() };
        // By vertex, with its edges, so that one cache miss brings both. A place of 0 is none yet.
        let mut entries = Vec::from_iter((0..graph.vertices()).map(|vertex| (0 as Place, graph.span(vertex))));
        let edges = graph.into_edges();
        // Each has a parent, and a vertex that it leads to. Taking the latest first makes the walk depth-first.
        let mut pending: Vec<(Place, Vertex)> = Vec::new();
        for roots in ranks {
            let rank_start = walk.vertices.len() as Place;
            pending.extend(roots.iter().rev().map(|&root| (0, root)));
            while let Some((parent, vertex)) = pending.pop() {
                let (place, span) = &mut entries[vertex as usize];
                if *place != 0 {
                    walk.others.extend((*place >= rank_start).then_some((parent, *place)));
                    continue;
                }
                *place = walk.vertices.len() as Place;
                let from = *place;
                walk.vertices.push(vertex);
                walk.parents.push(parent);
                for &next in edges[span.start as usize..span.end as usize].iter().rev() {
                    match entries[next as usize].0 {
                        0 => pending.push((from, next)),
                        to => walk.others.extend((to >= rank_start).then_some((from, to))),
                    }
                }
            }
        }
        walk.first_roots =
            (1..).zip(&walk.parents[1..]).filter(|&(_, &parent)| parent == 0).map(|(at, _)| at).collect();
        walk
    }

    /// No edge may lead to a root.
    pub fn of(graph: Graph, ranks: &[Vec<Vertex>]) -> Self {
        let mut walk = Self::walk(graph, ranks);
        let count = walk.vertices.len() as Place;
        let predecessors = Graph::of(count as usize, || walk.others.iter().map(|&(from, to)| (to, from)));
        walk.dominators = walk.parents.clone();
        let mut semis = walk.dominators.clone();
        let mut forest = Forest { ancestors: semis.clone(), lowest: semis.clone(), path: Vec::new() };
        for place in (1..count).rev() {
            for &from in predecessors.from(place) {
                let candidate = if from <= place { from } else { forest.lowest_above(from, place) };
                semis[place as usize] = semis[place as usize].min(candidate);
            }
            forest.lowest[place as usize] = semis[place as usize];
        }
        for (place, semi) in semis.into_iter().enumerate().skip(1) {
            while walk.dominators[place] > semi {
                walk.dominators[place] = walk.dominators[walk.dominators[place] as usize];
            }
        }
        walk
    }

    /// The place of the root from which a place was first reached.
    pub fn first_root(&self, place: Place) -> Place {
        self.first_roots[self.first_roots.partition_point(|&root| root <= place) - 1]
    }

    /// For each place that no one root dominates, and that has no dominator but the start: another root that reaches it.
    pub fn second_roots(&mut self) -> Vec<Place> {
        let others = std::mem::take(&mut self.others);
        let parents = std::mem::take(&mut self.parents);
        let mut seconds = vec![0; self.vertices.len()];
        let is_shared = |place: Place| self.dominators[place as usize] == 0 && parents[place as usize] != 0;
        if !(1..seconds.len() as Place).any(is_shared) {
            return seconds;
        }
        let taken = || (1..).zip(&parents[1..]).map(|(place, &parent)| (parent, place));
        let graph = Graph::of(seconds.len(), || taken().chain(others.iter().copied()));
        let mut pending = Vec::<Place>::new();
        // A root reaches what an earlier one has taken only through an edge that leads back before its own place.
        for (index, &root) in self.first_roots.iter().enumerate() {
            let end = self.first_roots.get(index + 1).copied().unwrap_or(seconds.len() as Place);
            pending.extend((root..end).flat_map(|place| graph.from(place)).filter(|&&next| next < root));
            while let Some(place) = pending.pop() {
                if seconds[place as usize] == 0 {
                    seconds[place as usize] = root;
                    pending.extend(graph.from(place));
                }
            }
        }
        seconds
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NODES: Vertex = 12;
    const ROOTS: [Vertex; 3] = [NODES, NODES + 1, NODES + 2];

    fn reaches(edges: &[(Vertex, Vertex)], roots: &[Vertex], without: Option<Vertex>, goal: Vertex) -> bool {
        let mut reached = Vec::from_iter(roots.iter().copied().filter(|&root| Some(root) != without));
        while let Some(&(_, to)) =
            edges.iter().find(|&&(from, to)| reached.contains(&from) && !reached.contains(&to) && Some(to) != without)
        {
            reached.push(to);
        }
        reached.contains(&goal)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_node_goes_with_exactly_its_dominators(edges in prop::collection::vec((0..NODES + 3, 0..NODES), 0..30)) {
            let graph = Graph::of(NODES as usize + 3, || edges.iter().copied());
            let mut tree = Dominators::of(graph, &[ROOTS[..2].into(), ROOTS[2..].into()]);
            let seconds = tree.second_roots();
            for (place, &vertex) in (0..).zip(&tree.vertices).skip(1) {
                let above = std::iter::successors(Some(place), |&at: &Place| Some(tree.dominators[at as usize]));
                let mut found = Vec::from_iter(above.take_while(|&at| at != 0).map(|at| tree.vertices[at as usize]));
                found.sort_unstable();
                let roots = if reaches(&edges, &ROOTS[..2], None, vertex) { &ROOTS[..2] } else { &ROOTS[2..] };
                let expected = (0..NODES + 3).filter(|&other| !reaches(&edges, roots, Some(other), vertex));
                prop_assert_eq!(&found, &Vec::from_iter(expected));
                prop_assert_eq!(seconds[place as usize] != 0, found.iter().all(|&other| other < NODES));
            }
        }
    }
}
