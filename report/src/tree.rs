//! Merges stacks that begin alike into a tree. Only the nodes that are shown are ever made.

use std::cmp::Reverse;
use std::ops::Range;
use std::rc::Rc;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use crate::symbols::{ByFrame, Frame};

/// Which end of the stacks a tree's root is at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The outermost frame, such as `main`.
    TopDown,
    /// The caller of the allocator.
    BottomUp,
}

impl Direction {
    /// Each, with its name for `--tree`.
    pub const ALL: [(&str, Self); 2] = [("top-down", Self::TopDown), ("bottom-up", Self::BottomUp)];
}

struct Path {
    /// Its part of [`Tree::steps`].
    steps: Range<usize>,
    amount: u64,
}

/// A tree of names with amounts.
pub struct Tree {
    names: IndexSet<String, RandomState>,
    /// The indices of all paths' names, one path after the other.
    steps: Vec<u32>,
    paths: Vec<Path>,
}

/// A node, as [`Tree::walk`] yields it.
pub struct Node<'a> {
    pub name: &'a str,
    pub depth: usize,
    pub amount: u64,
    pub children: usize,
}

/// The paths that go through a node.
#[derive(Default)]
struct Branch<'a> {
    amount: u64,
    paths: Vec<&'a Path>,
}

impl<'a> Branch<'a> {
    fn add(&mut self, path: &'a Path) {
        self.amount = self.amount.saturating_add(path.amount);
        self.paths.push(path);
    }
}

impl Tree {
    /// Each path's amount is added to every node on it. Frames that have the same `name` are merged.
    pub fn of(paths: impl IntoIterator<Item = (Vec<Rc<Frame>>, u64)>, name: impl Fn(&Frame) -> String) -> Self {
        let mut tree = Self { names: IndexSet::default(), steps: Vec::new(), paths: Vec::new() };
        let mut indices = ByFrame::default();
        for (frames, amount) in paths {
            let start = tree.steps.len();
            let index = |frame| *indices.get(frame, |frame| tree.names.insert_full(name(frame)).0 as u32);
            tree.steps.extend(frames.iter().map(index));
            tree.paths.push(Path { steps: start..tree.steps.len(), amount });
        }
        tree
    }

    /// The root, and each node that has at least `1 / parts` of the root's amount: depth first, and largest first.
    pub fn walk(&self, parts: u64) -> impl Iterator<Item = Node<'_>> {
        let mut root = Branch::default();
        self.paths.iter().for_each(|path| root.add(path));
        let least = root.amount / parts;
        let mut pending = vec![("", root, 0)];
        std::iter::from_fn(move || {
            let (name, Branch { amount, paths }, depth) = pending.pop()?;
            let mut branches = IndexMap::<u32, Branch<'_>, RandomState>::default();
            for path in paths.into_iter().filter(|path| depth < path.steps.len()) {
                branches.entry(self.steps[path.steps.start + depth]).or_default().add(path);
            }
            branches.retain(|_, branch| branch.amount >= least);
            branches.sort_by_key(|_, branch| Reverse(branch.amount));
            let children = branches.len();
            let named = branches.into_iter().map(|(name, branch)| (&*self.names[name as usize], branch, depth + 1));
            pending.extend(named.rev());
            Some(Node { name, depth, amount, children })
        })
    }
}
