//! Builds the graph whose roots have names: Python's names, global variables, and threads.

use std::ops::Range;

use foldhash::HashMap;
use report::{Search, Variables};
use trace::message::Module;
use trace::scan::{Holder, Variable};

use super::census::{Holdings, Role};
use super::dominators::Dominators;
use super::graph::{Graph, Pointers};
use super::layout::{Layout, Purpose, Region};
use super::memory::Memory;
use super::nodes::{Kind, Vertex};
use super::parts::{self, Root};
use super::python::{self, Objects};
use super::threads::Thread;

/// Which roots are the better answer. What several ranks reach goes to the first.
#[derive(Clone, Copy)]
enum Rank {
    PythonName,
    Global,
    ThreadData,
    Stack,
    Other,
    Unreached,
}

const RANKS: usize = Rank::Unreached as usize + 1;

/// The variables of each module that a scan has met.
#[derive(Default)]
pub struct Globals {
    search: Search,
    tables: HashMap<Module, Variables>,
}

impl Globals {
    pub fn new(search: Search) -> Self {
        Self { search, tables: HashMap::default() }
    }

    /// The variable around an address of a process that is seen from `root`, or else that word.
    fn at(&mut self, root: &std::path::Path, loaded: &Module, address: u64) -> Root {
        let module = Module { bias: 0, start: 0, end: 0, ..loaded.clone() };
        let load = || Variables::of(&Search { sysroots: vec![root.into()], ..self.search.clone() }, &module);
        let offset = address.wrapping_sub(loaded.bias);
        match self.tables.entry(module.clone()).or_insert_with(load).at(offset) {
            Some((range, name)) => Root {
                name,
                range: range.start.wrapping_add(loaded.bias)..range.end.wrapping_add(loaded.bias),
                variable: Some(Variable { module, address: range.start }),
            },
            None => {
                let file = module.path().file_name().unwrap_or_default().to_string_lossy();
                Root { name: format!("{file}+{offset:#x}"), range: address..address + 8, variable: None }
            }
        }
    }
}

struct Builder<'a> {
    pointers: Pointers<'a>,
    graph: Graph,
    /// By node: whether Python has a name for it. It then belongs to that name, whatever else points to it.
    is_named: Vec<bool>,
    roots: Vec<Root>,
    ranks: [Vec<Vertex>; RANKS],
}

impl Builder<'_> {
    #[inline(always)]
    fn point_to(&mut self, target: Option<Vertex>) {
        if let Some(target) = target.filter(|&target| self.is_named.get(target as usize) != Some(&true)) {
            self.graph.push(target);
        }
    }

    /// Makes a root of the edges since the last vertex, if there are any.
    fn close_root(&mut self, rank: Rank, root: impl FnOnce() -> Root) {
        if self.graph.has_open_edges() {
            self.ranks[rank as usize].push(self.graph.vertices());
            self.roots.push(root());
            self.graph.close();
        }
    }

    fn add_nodes(&mut self, memory: &mut Memory<'_>, objects: Option<&Objects>) {
        let pointers = self.pointers;
        let borrowed = |vertex, node: &_| objects.map_or([0..0, 0..0], |objects| objects.borrowed_words(vertex, node));
        pointers.each_edge(memory, borrowed, |from, to, word| {
            self.graph.advance_to(from);
            let is_stale = objects.is_some_and(|objects| objects.is_stale(pointers.nodes, from, to, word));
            self.point_to((!is_stale).then_some(to));
        });
        self.graph.advance_to(pointers.nodes.all.len() as Vertex);
    }

    fn add_range(&mut self, memory: &mut Memory<'_>, range: &Range<u64>) {
        let nodes = self.pointers.nodes;
        for gap in nodes.gaps_in(range.clone()) {
            memory.each_word(gap, |_, word| self.point_to(nodes.at(word)));
        }
    }

    fn add_module(&mut self, memory: &mut Memory<'_>, range: &Range<u64>, start: u64, globals: &mut Globals) {
        let pointers = self.pointers;
        let (module, role) = &pointers.holdings.modules[&start];
        let file_system = memory.process.path("root");
        let mut current: Option<Root> = None;
        for gap in pointers.nodes.gaps_in(range.clone()) {
            memory.each_word(gap, |address, word| {
                let Some(target) = pointers.in_data(word, *role) else { return };
                if current.as_ref().is_none_or(|root| !root.range.contains(&address)) {
                    let before = current.replace(globals.at(&file_system, module, address));
                    before.into_iter().for_each(|root| self.close_root(Rank::Global, || root));
                }
                self.point_to(Some(target));
            });
        }
        current.into_iter().for_each(|root| self.close_root(Rank::Global, || root));
    }

    fn add_regions(&mut self, memory: &mut Memory<'_>, layout: &Layout, threads: &[Thread], globals: &mut Globals) {
        let mut add_all = |builder: &mut Self, wanted: Region| {
            let regions = layout.regions.iter().filter(|(_, region)| **region == wanted);
            regions.for_each(|(range, _)| builder.add_range(memory, range));
        };
        for (index, thread) in threads.iter().enumerate() {
            add_all(self, Region::ThreadData(index));
            self.close_root(Rank::ThreadData, || Root::named(format!("the thread-local data of {}", thread.name)));
            add_all(self, Region::Stack(index));
            thread.registers.iter().for_each(|&word| self.point_to(layout.nodes.at(word)));
            self.close_root(Rank::Stack, || Root::named(format!("the stack of {}", thread.name)));
        }
        add_all(self, Region::Other);
        let other =
            if self.pointers.holdings.has_earlier_heap { "memory from before attaching" } else { "other memory" };
        self.close_root(Rank::Other, || Root::named(other.into()));
        for (range, region) in layout.regions.iter() {
            if let &Region::Module(start) = region {
                self.add_module(memory, range, start, globals);
            }
        }
    }

    /// Gives a root to the nodes that are alive though nothing may point to them.
    fn add_unreached(&mut self) {
        type Test = fn(Kind, Role) -> bool;
        let pointers = self.pointers;
        let classes: [(&str, Test); 5] = [
            ("the dynamic loader", |_, role| role == Role::Loader),
            ("memory inherited from the parent", |kind, _| kind == Kind::Inherited),
            ("mapped memory that nothing points to", |kind, _| kind == Kind::Mapping),
            ("garbage that Python has not collected", |kind, _| matches!(kind, Kind::Object | Kind::Pooled)),
            ("memory from before attaching that nothing points to", |kind, _| kind == Kind::Chunk),
        ];
        for (name, has) in classes {
            for (vertex, node) in (0..).zip(&pointers.nodes.all) {
                self.point_to(has(node.kind, pointers.role(node)).then_some(vertex));
            }
            self.close_root(Rank::Unreached, || Root::named(name.into()));
        }
    }
}

/// The largest holders, in order.
pub fn find(
    memory: &mut Memory<'_>,
    threads: &[Thread],
    holdings: &Holdings,
    globals: &mut Globals,
) -> anyhow::Result<Vec<Holder>> {
    let layout = Layout::of(memory, threads, holdings, Purpose::Holders);
    let nodes = &layout.nodes;
    let pointers = Pointers { nodes, holdings };
    let mut objects = holdings.interpreter.map(|interpreter| Objects::find(memory, interpreter, pointers));
    let names = objects.as_mut().map(|objects| python::names(memory, objects, nodes)).unwrap_or_default();
    let mut is_named = vec![false; if names.is_empty() { 0 } else { nodes.all.len() }];
    names.iter().for_each(|&(_, vertex)| is_named[vertex as usize] = true);
    let graph = Graph::with_room_for(nodes.all.len() + names.len() + 4096);
    let mut builder = Builder { pointers, graph, is_named, roots: Vec::new(), ranks: Default::default() };
    builder.add_nodes(memory, objects.as_ref());
    for (name, vertex) in names {
        builder.graph.push(vertex);
        builder.close_root(Rank::PythonName, || Root::named(name));
    }
    builder.add_regions(memory, &layout, threads, globals);
    builder.add_unreached();
    let Builder { graph, roots, ranks, .. } = builder;
    graph.check_size()?;
    let mut tree = Dominators::of(graph, &ranks);
    let second_roots = tree.second_roots();
    let holders = parts::gather(memory, pointers, objects, &roots, &tree, second_roots);
    memory.check().map(|()| holders)
}
