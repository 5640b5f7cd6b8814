//! Merges stacks that begin alike into a tree.

use std::cmp::Reverse;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

/// Which end of its stacks a tree's root is at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// `main`.
    TopDown,
    /// The allocator.
    BottomUp,
}

/// Nodes in one list, so that a deep tree needs no recursion. The first is the root.
pub struct Tree(Vec<(u64, IndexMap<String, usize, RandomState>)>);

/// A node, as a walk comes to it.
pub struct Node<'a> {
    pub name: &'a str,
    pub depth: usize,
    pub amount: u64,
    pub children: usize,
}

impl Tree {
    pub fn of(paths: impl IntoIterator<Item = (Vec<String>, u64)>) -> Self {
        let mut nodes = vec![(0u64, IndexMap::default())];
        for (path, amount) in paths {
            let mut at = 0;
            nodes[at].0 = nodes[at].0.saturating_add(amount);
            for name in path {
                let next = nodes.len();
                at = *nodes[at].1.entry(name).or_insert(next);
                nodes.resize_with(nodes.len().max(at + 1), Default::default);
                nodes[at].0 = nodes[at].0.saturating_add(amount);
            }
        }
        Self(nodes)
    }

    /// The root, and then each node that has at least one part in `parts` of it: depth first, and largest first.
    pub fn walk(&self, parts: u64) -> impl Iterator<Item = Node<'_>> {
        let mut pending = vec![("", 0, 0)];
        std::iter::from_fn(move || {
            let (name, index, depth) = pending.pop()?;
            let children = self.0[index].1.iter().filter(|&(_, &child)| self.0[child].0 >= self.0[0].0 / parts);
            let mut children = Vec::from_iter(children.map(|(name, &child)| (name.as_str(), child, depth + 1)));
            children.sort_by_key(|&(_, child, _)| Reverse(self.0[child].0));
            pending.extend(children.iter().rev());
            Some(Node { name, depth, amount: self.0[index].0, children: children.len() })
        })
    }
}
