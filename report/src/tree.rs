//! Merges stacks that begin alike into a tree.

use std::cmp::Reverse;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

/// Which end of the stacks a tree's root is at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The outermost frame, such as `main`.
    TopDown,
    /// The caller of the allocator.
    BottomUp,
}

#[derive(Default)]
struct Entry {
    amount: u64,
    /// Each child's index in [`Tree::entries`], by its name.
    children: IndexMap<String, usize, RandomState>,
}

/// A tree of names with amounts.
pub struct Tree {
    /// One flat list, so that a deep tree needs no recursion. The first entry is the root.
    entries: Vec<Entry>,
}

/// A node, as [`Tree::walk`] yields it.
pub struct Node<'a> {
    pub name: &'a str,
    pub depth: usize,
    pub amount: u64,
    pub children: usize,
}

impl Tree {
    /// Each path's amount is added to every node on it.
    pub fn of(paths: impl IntoIterator<Item = (Vec<String>, u64)>) -> Self {
        let mut entries = vec![Entry::default()];
        for (path, amount) in paths {
            let mut at = 0;
            entries[at].amount = entries[at].amount.saturating_add(amount);
            for name in path {
                let next = entries.len();
                at = *entries[at].children.entry(name).or_insert(next);
                entries.resize_with(next.max(at + 1), Entry::default);
                entries[at].amount = entries[at].amount.saturating_add(amount);
            }
        }
        Self { entries }
    }

    /// The root, and each node that has at least `1 / parts` of the root's amount: depth first, and largest first.
    pub fn walk(&self, parts: u64) -> impl Iterator<Item = Node<'_>> {
        let amount = |index: usize| self.entries[index].amount;
        let mut pending = vec![("", 0, 0)];
        std::iter::from_fn(move || {
            let (name, index, depth) = pending.pop()?;
            let children =
                self.entries[index].children.iter().filter(|&(_, &child)| amount(child) >= amount(0) / parts);
            let mut children = Vec::from_iter(children.map(|(name, &child)| (name.as_str(), child, depth + 1)));
            children.sort_by_key(|&(_, child, _)| Reverse(amount(child)));
            pending.extend(children.iter().rev());
            Some(Node { name, depth, amount: amount(index), children: children.len() })
        })
    }
}
