//! Sums up what each root dominates, as a small tree of blocks that are alike.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;
use trace::scan::{Holder, Link, Part, Tally, Variable};

use super::dominators::{Dominators, Place};
use super::graph::Pointers;
use super::memory::Memory;
use super::nodes::{Kind, Vertex};
use super::python::Objects;

/// How many holders are kept for their recorded bytes, and how many more for the others.
const MAX_HOLDERS: usize = 32;
const MAX_UNRECORDED_HOLDERS: usize = 4;
/// What lies deeper counts in the part above it.
const MAX_DEPTH: u32 = 8;
/// The most parts that are kept of one holder, and directly below one part.
const MAX_PARTS: usize = 40;
const MAX_CHILDREN: usize = 6;
const MAX_NAME_BYTES: usize = 1024;

/// A root of the graph.
pub struct Root {
    pub name: String,
    /// Its addresses, if it is a variable.
    pub range: Range<u64>,
    pub variable: Option<Variable>,
}

impl Root {
    pub fn named(name: String) -> Self {
        Self { name, range: 0..0, variable: None }
    }
}

/// What the nodes of a group have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    /// The group is a holder: the places of its root, and of another if it shares the memory with that, or else 0.
    Roots(Place, Place),
    Site(u32),
    /// Blocks that were not recorded.
    Size(u64),
    /// Python objects, by the number of their type, with the blocks that they own.
    Type(u32),
}

struct Group {
    key: Key,
    parent: u32,
    depth: u32,
    /// The place of its first node.
    example: Place,
    count: u64,
    retained: Tally,
    unrecorded_bytes: u64,
    /// The site that has most of its own bytes, if one has more than half, and by how much it leads.
    site: Option<u32>,
    lead_bytes: u64,
}

impl Group {
    fn vote(&mut self, site: u32, bytes: u64) {
        match self.lead_bytes.checked_sub(bytes) {
            _ if self.site == Some(site) => self.lead_bytes += bytes,
            Some(rest) if self.site.is_some() => self.lead_bytes = rest,
            _ => {
                self.site = Some(site);
                self.lead_bytes = bytes - self.lead_bytes;
            }
        }
    }
}

/// The first is a parent for the holders. Each comes after its parent.
struct Groups {
    all: Vec<Group>,
    children: HashMap<(u32, Key), u32>,
}

impl Groups {
    fn add(&mut self, parent: u32, key: Key, example: Place) -> u32 {
        let depth = self.all.get(parent as usize).map_or(0, |parent| parent.depth + 1);
        let retained = Tally::default();
        self.all.push(Group {
            key,
            parent,
            depth,
            example,
            count: 0,
            retained,
            unrecorded_bytes: 0,
            site: None,
            lead_bytes: 0,
        });
        self.all.len() as u32 - 1
    }

    /// The group for a node whose dominator is in `parent`. The nodes of a list or a tree all go into one.
    fn below(&mut self, parent: u32, key: Key, place: Place) -> u32 {
        let above = &self.all[parent as usize];
        // One type of Python's serves for many things, and what a name refers to stands apart from its contents.
        let reach = match key {
            Key::Type(_) => usize::from(above.depth > 2),
            _ => usize::MAX,
        };
        let ancestors = std::iter::successors(Some(parent), |&at| Some(self.all[at as usize].parent));
        if let Some(same) = ancestors.take_while(|&at| at != 0).take(reach).find(|&at| self.all[at as usize].key == key)
        {
            return same;
        }
        if above.depth > MAX_DEPTH {
            return parent;
        }
        self.children.get(&(parent, key)).copied().unwrap_or_else(|| {
            let new = self.add(parent, key, place);
            self.children.insert((parent, key), new);
            new
        })
    }
}

struct Gatherer<'a, 'm> {
    memory: &'a mut Memory<'m>,
    pointers: Pointers<'a>,
    objects: Option<Objects>,
    roots: &'a [Root],
    tree: &'a Dominators,
}

impl Gatherer<'_, '_> {
    fn root(&self, vertex: Vertex) -> Option<&Root> {
        self.roots.get((vertex as usize).checked_sub(self.pointers.nodes.all.len())?)
    }

    /// `by_place` has each place's second root, and is left with its group.
    fn group(&self, by_place: &mut [u32]) -> Vec<Group> {
        let mut groups = Groups { all: Vec::new(), children: HashMap::default() };
        groups.add(0, Key::Roots(0, 0), 0);
        for place in 1..self.tree.vertices.len() as Place {
            let vertex = self.tree.vertices[place as usize];
            let parent = match self.tree.dominators[place as usize] {
                0 => groups.below(0, Key::Roots(self.tree.first_root(place), by_place[place as usize]), place),
                dominator => by_place[dominator as usize],
            };
            let Some(node) = self.pointers.nodes.all.get(vertex as usize) else {
                by_place[place as usize] = parent;
                continue;
            };
            let is_recorded = !matches!(node.kind, Kind::Inherited | Kind::Chunk | Kind::Pooled);
            let key = match self.objects.as_ref().and_then(|objects| objects.type_of(vertex)) {
                Some(number) => Some(Key::Type(number)),
                None if matches!(groups.all[parent as usize].key, Key::Type(_)) => None,
                None => Some(if is_recorded { Key::Site(node.site) } else { Key::Size(node.size) }),
            };
            let number = key.map_or(parent, |key| groups.below(parent, key, place));
            by_place[place as usize] = number;
            let group = &mut groups.all[number as usize];
            group.count += u64::from(key == Some(group.key));
            // Address space that is only reserved is not memory in use.
            let is_mapping = node.kind == Kind::Mapping;
            let bytes = match is_mapping {
                true => self.memory.written_in(node.contents()).map(|run| run.end - run.start).sum(),
                false => node.size,
            };
            if is_recorded {
                group.retained += Tally { bytes, blocks: 1 };
                if key.is_none_or(|key| key == group.key) {
                    group.vote(node.site, bytes);
                }
            } else if node.kind != Kind::Inherited {
                group.unrecorded_bytes += bytes;
            }
        }
        let mut all = groups.all;
        for index in (1..all.len()).rev() {
            let Group { parent, retained, unrecorded_bytes, .. } = all[index];
            all[parent as usize].retained += retained;
            all[parent as usize].unrecorded_bytes += unrecorded_bytes;
        }
        all
    }

    /// The pointer to a place's node from its dominator.
    fn link(&mut self, place: Place) -> Option<Link> {
        let nodes = self.pointers.nodes;
        let target = nodes[self.tree.vertices[place as usize]];
        let above = self.tree.vertices[Some(self.tree.dominators[place as usize]).filter(|&at| at != 0)? as usize];
        let range = self.root(above).map_or_else(|| nodes[above].start..nodes[above].end(), |root| root.range.clone());
        let mut link = None;
        self.memory.each_word(range.clone(), |address, word| {
            if link.is_none() && (target.start..target.end()).contains(&word) {
                link = Some(Link {
                    from: address - range.start,
                    within: range.end - range.start,
                    to: word - target.start,
                });
            }
        });
        link
    }

    /// The attribute that a place's object is of the nearest object that dominates it.
    fn attribute(&mut self, place: Place) -> Option<String> {
        let Self { memory, pointers, objects, tree, .. } = self;
        let objects = objects.as_mut()?;
        let above = std::iter::successors(Some(place), |&at| Some(tree.dominators[at as usize])).skip(1);
        let mut owners = above.take_while(|&at| at != 0).take(3).map(|at| tree.vertices[at as usize]);
        let own = objects.address(tree.vertices[place as usize], pointers.nodes)?;
        owners.find_map(|owner| {
            let attributes = objects.attributes(memory, objects.address(owner, pointers.nodes)?);
            attributes.into_iter().find(|&(_, value)| value == own).map(|(name, _)| name)
        })
    }

    fn part(&mut self, group: &Group, parent: &Group) -> Part {
        let python_type = match group.key {
            Key::Type(number) => self.objects.as_ref().map(|objects| objects.type_name(number).to_owned()),
            _ => None,
        };
        let is_one_each = python_type.is_some() && group.count <= parent.count;
        Part {
            depth: group.depth - 2,
            stack: group.site.map_or(0, |site| self.pointers.holdings.describe(site).stack),
            count: group.count,
            retained: group.retained,
            unrecorded_bytes: group.unrecorded_bytes,
            attribute: is_one_each.then(|| self.attribute(group.example)).flatten(),
            link: python_type.is_none().then(|| self.link(group.example)).flatten(),
            python_type,
        }
    }

    fn holder(&mut self, groups: &[Group], children: &HashMap<u32, Vec<u32>>, number: u32) -> Option<Holder> {
        let whole = &groups[number as usize];
        let Key::Roots(first, second) = whole.key else { return None };
        let all_bytes = |group: &Group| group.retained.bytes + group.unrecorded_bytes;
        let matters = |&&child: &&u32| {
            let child = &groups[child as usize];
            child.retained.bytes > whole.retained.bytes / 100 || all_bytes(child) > all_bytes(whole) / 20
        };
        let largest = |parent: u32| {
            let all = children.get(&parent).into_iter().flatten();
            Vec::from_iter(all.filter(matters).take(MAX_CHILDREN).copied()).into_iter().rev()
        };
        let mut pending = Vec::from_iter(largest(number));
        let mut parts = Vec::new();
        while let Some(next) = pending.pop().filter(|_| parts.len() < MAX_PARTS) {
            let group = &groups[next as usize];
            parts.push(self.part(group, &groups[group.parent as usize]));
            pending.extend(largest(next));
        }
        let root = |place: Place| self.root(self.tree.vertices[place as usize]).filter(|_| place != 0);
        let name = |root: &Root| root.name[..root.name.floor_char_boundary(MAX_NAME_BYTES)].to_owned();
        Some(Holder {
            name: name(root(first)?),
            shared_with: root(second).map(name),
            variable: root(first)?.variable.clone(),
            retained: whole.retained,
            unrecorded_bytes: whole.unrecorded_bytes,
            parts,
        })
    }
}

/// The largest holders, in order. The `roots` are the vertices after the nodes.
pub fn gather(
    memory: &mut Memory<'_>,
    pointers: Pointers<'_>,
    objects: Option<Objects>,
    roots: &[Root],
    tree: &Dominators,
    mut second_roots: Vec<Place>,
) -> Vec<Holder> {
    let mut gatherer = Gatherer { memory, pointers, objects, roots, tree };
    let groups = gatherer.group(&mut second_roots);
    let mut children = HashMap::<u32, Vec<u32>>::default();
    (1..).zip(&groups[1..]).for_each(|(number, group)| children.entry(group.parent).or_default().push(number));
    let sizes = |&number: &u32| (groups[number as usize].retained.bytes, groups[number as usize].unrecorded_bytes);
    children.values_mut().for_each(|all| all.sort_by_key(|number| Reverse(sizes(number))));
    let mut chosen = children.remove(&0).unwrap_or_default();
    let recorded = chosen.iter().take(MAX_HOLDERS).take_while(|number| sizes(number).0 > 0).count();
    chosen[recorded..].sort_by_key(|number| Reverse(sizes(number).1));
    chosen.truncate(recorded + MAX_UNRECORDED_HOLDERS);
    chosen.retain(|number| sizes(number) != (0, 0));
    chosen.sort_by_key(|number| Reverse(sizes(number)));
    chosen.into_iter().filter_map(|number| gatherer.holder(&groups, &children, number)).collect()
}
