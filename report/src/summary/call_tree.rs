//! The paths of calls, each with its count and its own time.
//!
//! A tree has a bound. A call whose path would be too long, or new to a full tree, goes under a node named [`TRUNCATED_NAME`]
//! further out. So each function's sums stay exact.

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

const MAX_DEPTH: u16 = 256;
const MAX_NODES: usize = 200_000;
/// In place of a node, for the caller of an outermost call.
pub const ROOT: u32 = u32::MAX;
/// In place of a function, for the calls that a path leaves out.
const TRUNCATED: u32 = u32::MAX;
const TRUNCATED_NAME: &str = "[truncated]";

/// The calls that have one path.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    /// An earlier node, or [`ROOT`].
    pub parent: u32,
    pub function: u32,
    /// 0 for an outermost call.
    pub depth: u16,
    pub calls: u64,
    pub self_ns: u64,
    /// The part of `self_ns` that was off the CPU.
    pub off_cpu_ns: u64,
}

/// A tree whose functions are only numbers.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Paths {
    pub nodes: Vec<Node>,
    /// Each node, by its parent and function. It is made again when a tree that has been put away grows.
    #[serde(skip)]
    index: HashMap<(u32, u32), u32>,
}

impl Paths {
    fn find_or_add(&mut self, parent: u32, function: u32) -> u32 {
        *self.index.entry((parent, function)).or_insert_with(|| {
            let depth = self.nodes.get(parent as usize).map_or(0, |parent| parent.depth + 1);
            self.nodes.push(Node { parent, function, depth, ..Node::default() });
            self.nodes.len() as u32 - 1
        })
    }

    /// A node and its callers, from the innermost.
    pub fn outwards(&self, node: u32) -> impl Iterator<Item = u32> {
        let parent = |&node: &u32| Some(self.nodes[node as usize].parent).filter(|&parent| parent != ROOT);
        std::iter::successors(Some(node), parent)
    }

    #[cold]
    fn new_child(&mut self, caller: u32, function: u32) -> u32 {
        let is_full = self.nodes.len() >= MAX_NODES;
        if self.nodes.get(caller as usize).is_none_or(|caller| !is_full && caller.depth + 1 < MAX_DEPTH) {
            return self.find_or_add(caller, function);
        }
        let near = self.outwards(caller).take(2).find(|&node| self.nodes[node as usize].function == TRUNCATED);
        let truncated = near.unwrap_or_else(|| {
            let parent = if is_full { self.outwards(caller).last().unwrap_or(caller) } else { caller };
            self.find_or_add(parent, TRUNCATED)
        });
        if function == TRUNCATED { truncated } else { self.find_or_add(truncated, function) }
    }

    /// The node for the calls of a function that another node's calls make.
    #[inline(always)]
    pub fn child(&mut self, caller: u32, function: u32) -> u32 {
        self.index.get(&(caller, function)).copied().unwrap_or_else(|| self.new_child(caller, function))
    }
}

/// A tree with the names of its functions. Functions of one name are one.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CallTree {
    pub paths: Paths,
    names: IndexSet<String, RandomState>,
}

impl CallTree {
    /// The sum of several trees. Only such a sum is sure to be sound, since a tree may come from a damaged file.
    pub fn sum<'a>(trees: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        trees.into_iter().for_each(|tree| _ = sum.add_paths(&tree.paths, |function| tree.name(function)));
        sum
    }

    /// Adds the paths of a tree whose functions have these names. Returns the number that each of its nodes has here.
    pub fn add_paths<'a>(&mut self, other: &Paths, name_of: impl Fn(u32) -> &'a str) -> Vec<u32> {
        if self.paths.index.is_empty() {
            self.paths.index = self.paths.nodes.iter().map(|node| (node.parent, node.function)).zip(0..).collect();
        }
        let mut numbers = Vec::with_capacity(other.nodes.len());
        for node in &other.nodes {
            let function = if node.function == TRUNCATED { TRUNCATED } else { self.number_of(name_of(node.function)) };
            let number = self.paths.child(numbers.get(node.parent as usize).copied().unwrap_or(ROOT), function);
            let own = &mut self.paths.nodes[number as usize];
            own.calls = own.calls.saturating_add(node.calls);
            own.self_ns = own.self_ns.saturating_add(node.self_ns);
            own.off_cpu_ns = own.off_cpu_ns.saturating_add(node.off_cpu_ns);
            numbers.push(number);
        }
        numbers
    }

    /// Frees what only a growing tree needs.
    pub fn put_away(&mut self) {
        self.paths.index = HashMap::default();
    }

    pub fn number_of(&mut self, name: &str) -> u32 {
        self.names.get_index_of(name).unwrap_or_else(|| self.names.insert_full(name.into()).0) as u32
    }

    pub fn name(&self, function: u32) -> &str {
        self.names.get_index(function as usize).map_or(TRUNCATED_NAME, String::as_str)
    }

    /// Each node, with the names of its function and its callers, from the innermost.
    pub fn stacks(&self) -> impl Iterator<Item = (&Node, impl Iterator<Item = &str>)> {
        let name = |node: u32| self.name(self.paths.nodes[node as usize].function);
        self.paths.nodes.iter().zip(0..).map(move |(node, number)| (node, self.paths.outwards(number).map(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a binary tree of calls of two functions, and then a deep recursion within one of them.
    fn overgrown(branching_levels: u32, recursion: u32) -> CallTree {
        let mut paths = Paths::default();
        let mut call = |caller, function| {
            let node = paths.child(caller, function);
            paths.nodes[node as usize].calls += 1;
            node
        };
        let mut level = vec![call(ROOT, 0)];
        for _ in 0..branching_levels {
            level = level.into_iter().flat_map(|caller| [call(caller, 1), call(caller, 2)]).collect();
        }
        (0..recursion).fold(level[0], |caller, _| call(caller, 3));
        let mut tree = CallTree::default();
        tree.add_paths(&paths, |function| ["main", "left", "right", "again"][function as usize]);
        CallTree::sum([&tree, &tree])
    }

    #[test]
    fn a_tree_is_bounded_and_still_has_every_call_within_its_outermost() {
        for (levels, most_nodes) in [(1, usize::from(MAX_DEPTH) + 3), (18, MAX_NODES + 4)] {
            let tree = overgrown(levels, 10_000);
            let calls = |name: &str| -> u64 {
                tree.paths.nodes.iter().filter(|node| tree.name(node.function) == name).map(|node| node.calls).sum()
            };
            assert!(tree.paths.nodes.len() <= most_nodes);
            assert_eq!([calls("left"), calls("again")], [2 * ((1 << levels) - 1), 20_000]);
            assert!(tree.stacks().all(|(_, names)| names.last() == Some("main")));
        }
    }
}
