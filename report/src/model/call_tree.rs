//! The tree of calls, and its inverse, as rows.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::Direction;
use crate::summary::{CallTree, Node, ROOT};

/// Some calls of one function.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub calls: u64,
    pub total_ns: u64,
    pub self_ns: u64,
    /// The part of `total_ns` that was off the CPU.
    pub off_cpu_ns: u64,
}

pub struct Row<'a> {
    pub depth: usize,
    pub name: &'a str,
    /// In the inverse tree, those of the function at depth 0, when it is called by way of this one.
    pub figures: Figures,
    /// What the rows are ranked by: the total time, or in the inverse tree the own time.
    pub weight_ns: u64,
}

/// A node together with all that is within it.
#[derive(Clone)]
struct Subtree {
    figures: Figures,
    /// The places of its nodes in a depth-first order.
    places: Range<usize>,
}

fn subtrees(nodes: &[Node]) -> Vec<Subtree> {
    let alone = |&Node { calls, self_ns, off_cpu_ns, .. }: &Node| Subtree {
        figures: Figures { calls, total_ns: self_ns, self_ns, off_cpu_ns },
        places: 0..1,
    };
    let mut all = Vec::from_iter(nodes.iter().map(alone));
    for (index, node) in nodes.iter().enumerate().rev().filter(|(_, node)| node.parent != ROOT) {
        let Subtree { figures, places } = all[index].clone();
        let parent = &mut all[node.parent as usize];
        parent.figures.total_ns = parent.figures.total_ns.saturating_add(figures.total_ns);
        parent.figures.off_cpu_ns = parent.figures.off_cpu_ns.saturating_add(figures.off_cpu_ns);
        parent.places.end += places.len();
    }
    // The next free place within each node, and then that among the outermost.
    let mut free = vec![0; nodes.len() + 1];
    for (index, node) in nodes.iter().enumerate() {
        let size = all[index].places.len();
        let next = &mut free[(node.parent as usize).min(nodes.len())];
        all[index].places = *next..*next + size;
        *next += size;
        free[index] = all[index].places.start + 1;
    }
    all
}

/// A node whose figures count for a row, and the node on its path that the row is named after.
#[derive(Clone, Copy)]
struct Member {
    origin: u32,
    at: u32,
}

/// The sum of members that are in depth-first order. One that is within another adds nothing to the total time.
fn sum(members: &[Member], subtrees: &[Subtree]) -> Figures {
    let mut sum = Figures::default();
    let mut covered = 0;
    for Subtree { figures, places } in members.iter().map(|member| &subtrees[member.origin as usize]) {
        sum.calls = sum.calls.saturating_add(figures.calls);
        sum.self_ns = sum.self_ns.saturating_add(figures.self_ns);
        if places.start >= covered {
            covered = places.end;
            sum.total_ns = sum.total_ns.saturating_add(figures.total_ns);
            sum.off_cpu_ns = sum.off_cpu_ns.saturating_add(figures.off_cpu_ns);
        }
    }
    sum
}

/// The time of all calls.
pub fn whole_ns(tree: &CallTree) -> u64 {
    tree.paths.nodes.iter().fold(0, |sum, node| node.self_ns.saturating_add(sum))
}

/// The rows that weigh at least `least_ns`: depth first, and heaviest first.
pub fn rows(tree: &CallTree, direction: Direction, least_ns: u64) -> Vec<Row<'_>> {
    let nodes = &tree.paths.nodes;
    let subtrees = subtrees(nodes);
    let own = |node: u32| Member { origin: node, at: node };
    let mut children = BTreeMap::<u32, Vec<Member>>::new();
    nodes.iter().zip(0..).for_each(|(node, number)| children.entry(node.parent).or_default().push(own(number)));
    // The rows that these members come to, the lightest first.
    let siblings = |members: Vec<Member>, depth: usize| {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        members
            .into_iter()
            .for_each(|member| groups.entry(nodes[member.at as usize].function).or_default().push(member));
        let row = |(function, members): (u32, Vec<Member>)| {
            let figures = sum(&members, &subtrees);
            let weight_ns = if direction == Direction::TopDown { figures.total_ns } else { figures.self_ns };
            (figures.calls > 0 || weight_ns > 0)
                .then(|| (Row { depth, name: tree.name(function), figures, weight_ns }, members))
        };
        let mut rows = Vec::from_iter(groups.into_iter().filter_map(row).filter(|(row, _)| row.weight_ns >= least_ns));
        rows.sort_by_key(|(row, _)| (row.weight_ns, Reverse(row.name)));
        rows
    };
    let mut first = match direction {
        Direction::TopDown => children.remove(&ROOT).unwrap_or_default(),
        Direction::BottomUp => (0..nodes.len() as u32).map(own).collect(),
    };
    first.sort_by_key(|member| subtrees[member.origin as usize].places.start);
    let mut pending = siblings(first, 0);
    let mut rows = Vec::new();
    while let Some((row, mut members)) = pending.pop() {
        if direction == Direction::TopDown {
            members = children.remove(&members[0].at).unwrap_or_default();
        } else {
            members.iter_mut().for_each(|member| member.at = nodes[member.at as usize].parent);
            members.retain(|member| member.at != ROOT);
        }
        pending.append(&mut siblings(members, row.depth + 1));
        rows.push(row);
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::summary::Paths;

    #[test]
    fn a_recursion_counts_once_in_the_total_of_either_tree() {
        let mut paths = Paths::default();
        for (path, self_ns) in [(&[0][..], 1), (&[0, 1], 10), (&[0, 2], 5000), (&[0, 1, 1], 100), (&[0, 1, 1, 2], 1000)]
        {
            let node = path.iter().fold(ROOT, |caller, &function| paths.child(caller, function)) as usize;
            paths.nodes[node] = Node { calls: 1, self_ns, ..paths.nodes[node] };
        }
        let mut tree = CallTree::default();
        tree.add_paths(&paths, |function| ["main", "walk", "leaf"][function as usize]);
        let listing = |direction, least_ns| {
            let line = |Row { depth, name, figures, .. }| {
                format!("{depth} {name} {} {} {}", figures.calls, figures.total_ns, figures.self_ns)
            };
            Vec::from_iter(rows(&tree, direction, least_ns).into_iter().map(line)).join(", ")
        };
        assert_eq!(
            listing(Direction::TopDown, 1001),
            "0 main 1 6111 1, 1 leaf 1 5000 5000, 1 walk 1 1110 10, 2 walk 1 1100 100"
        );
        assert_eq!(
            listing(Direction::BottomUp, 11),
            "0 leaf 2 6000 6000, 1 main 1 5000 5000, 1 walk 1 1000 1000, 2 walk 1 1000 1000, 3 main 1 1000 1000, \
             0 walk 2 1110 110, 1 walk 1 1100 100, 2 main 1 1100 100"
        );
    }
}
