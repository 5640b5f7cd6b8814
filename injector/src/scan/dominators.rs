//! Finds what alone keeps each node alive: its immediate dominator, by the semi-NCA algorithm.
//!
//! Roots come in ranks. A pointer from what only a later rank reaches does not count for what an earlier one does. So a
//! global still holds its table when a thread's stack has a copy of the address.

use super::graph::Graph;
use super::nodes::Vertex;

/// A vertex's place in a depth-first walk. 0 is the start, which leads to every root.
pub type Place = u32;

pub struct Dominators {
    /// By place.
    pub vertices: Vec<Vertex>,
    /// By place. A dominator's is always lower.
    pub dominators: Vec<Place>,
    /// By vertex, and 0 for one that no root reaches.
    places: Vec<Place>,
    /// By place: that of the root from which it was first reached.
    first_roots: Vec<Place>,
    /// The place after the last of each rank.
    rank_ends: Vec<Place>,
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
    /// Walks the graph. The `dominators` are then each place's parent in that walk.
    fn walk(graph: &Graph, ranks: &[Vec<Vertex>]) -> Self {
        let mut walk = Self {
            vertices: vec![0],
            dominators: vec![0],
            places: vec![0; graph.vertices() as usize],
            first_roots: Vec::new(),
            rank_ends: Vec::new(),
        };
        // Each has a parent, and a vertex that it leads to. Taking the latest first makes the walk depth-first.
        let mut pending: Vec<(Place, Vertex)> = Vec::new();
        for roots in ranks {
            pending.extend(roots.iter().rev().map(|&root| (0, root)));
            while let Some((parent, vertex)) = pending.pop() {
                if walk.places[vertex as usize] == 0 {
                    let place = walk.vertices.len() as Place;
                    walk.places[vertex as usize] = place;
                    walk.vertices.push(vertex);
                    walk.dominators.push(parent);
                    let new = graph.from(vertex).iter().rev().filter(|&&next| walk.places[next as usize] == 0);
                    pending.extend(new.map(|&next| (place, next)));
                }
            }
            walk.rank_ends.push(walk.vertices.len() as Place);
        }
        walk.first_roots =
            (1..).zip(&walk.dominators[1..]).filter(|&(_, &parent)| parent == 0).map(|(at, _)| at).collect();
        walk
    }

    /// The places that a place leads to, within its rank.
    #[inline(always)]
    fn successors<'a>(&'a self, graph: &'a Graph, place: Place) -> impl Iterator<Item = Place> + 'a {
        let rank_start = self.rank_ends.iter().copied().take_while(|&end| end <= place).last().unwrap_or(0);
        let all = graph.from(self.vertices[place as usize]).iter().map(|&next| self.places[next as usize]);
        all.filter(move |&next| next >= rank_start)
    }

    /// No edge may lead to a root.
    pub fn of(graph: &Graph, ranks: &[Vec<Vertex>]) -> Self {
        let mut walk = Self::walk(graph, ranks);
        let count = walk.vertices.len() as Place;
        // The edge from a place's parent is left out: it is the only one for most, and is where the search starts anyway.
        let mut others = Vec::new();
        for from in 1..count {
            let further = walk.successors(graph, from).filter(|&to| walk.dominators[to as usize] != from);
            others.extend(further.map(|to| (to, from)));
        }
        let predecessors = Graph::of(count as usize, |add| others.iter().for_each(|&(to, from)| add(to, from)));
        drop(others);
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
    pub fn second_roots(&self, graph: &Graph) -> Vec<Place> {
        let mut seconds = vec![0; self.vertices.len()];
        let mut pending = Vec::new();
        // A root reaches what an earlier one has taken only through an edge that leads back before its own place.
        for (index, &root) in self.first_roots.iter().enumerate() {
            let end = self.first_roots.get(index + 1).copied().unwrap_or(seconds.len() as Place);
            pending.extend((root..end).flat_map(|place| self.successors(graph, place)).filter(|&next| next < root));
            while let Some(place) = pending.pop() {
                if seconds[place as usize] == 0 {
                    seconds[place as usize] = root;
                    pending.extend(self.successors(graph, place));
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
            let graph = Graph::of(NODES as usize + 3, |add| edges.iter().for_each(|&(from, to)| add(from, to)));
            let tree = Dominators::of(&graph, &[ROOTS[..2].into(), ROOTS[2..].into()]);
            let seconds = tree.second_roots(&graph);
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
