//! Tells which blocks are Python objects, and of which type.

use std::ops::Range;

use foldhash::HashMap;
use trace::scan::Interpreter;

use crate::scan::graph::Pointers;
use crate::scan::memory::Memory;
use crate::scan::nodes::{Kind, Node, Nodes, Vertex};

/// The fields of a type, in bytes after its `PyObject`. They are the same in every version.
pub mod field {
    pub const NAME: u64 = 8;
    pub const BASIC_SIZE: u64 = 16;
    pub const AS_BUFFER: u64 = 144;
    pub const FLAGS: u64 = 152;
    pub const MEMBERS: u64 = 224;
    pub const BASE: u64 = 240;
    pub const DICT: u64 = 248;
    pub const DICT_OFFSET: u64 = 272;
}

/// Bits of `tp_flags`. The first three were not in use before their meaning came.
pub mod flag {
    pub const INLINE_VALUES: u64 = 1 << 2;
    pub const MANAGED_WEAKREF: u64 = 1 << 3;
    pub const MANAGED_DICT: u64 = 1 << 4;
    pub const HEAP_TYPE: u64 = 1 << 9;
    pub const HAVE_GC: u64 = 1 << 14;
    pub const IS_STRING: u64 = 1 << 28;
    pub const IS_DICT: u64 = 1 << 29;
    pub const IS_TYPE: u64 = 1 << 31;
}

/// The collector's links come just before an object, and the managed dictionary before those.
const PREFIX_BYTES: u64 = 16;
/// How far into a block its owner's pointer may lead, for a header or for alignment.
const MAX_OWNERS_OFFSET: u64 = 256;
/// A type is larger than this.
const MIN_TYPE_BYTES: u64 = 400;
const MAX_BASES: usize = 16;
pub const MAX_NAME_CHARACTERS: usize = 200;

pub struct Type {
    pub address: u64,
    pub name: String,
    pub flags: u64,
    /// How far its objects start into their blocks.
    prefix_bytes: u64,
    /// Whether the collector's links are the last of those bytes.
    has_links: bool,
    is_weak_reference: bool,
}

pub struct Objects {
    pub interpreter: Interpreter,
    types: Vec<Type>,
    /// By address: the number of the type that is there, if one is.
    numbers: HashMap<u64, Option<u32>>,
    /// By node: one more than the number of its object's type, or 0.
    by_node: Vec<u32>,
}

impl Objects {
    pub fn find(memory: &mut Memory<'_>, interpreter: Interpreter, pointers: Pointers<'_>) -> Self {
        let mut objects = Self { interpreter, types: Vec::new(), numbers: HashMap::default(), by_node: Vec::new() };
        let by_node = pointers.nodes.all.iter().map(|node| objects.recognise(memory, pointers, node));
        objects.by_node = by_node.map(|number| number.map_or(0, |number| number + 1)).collect();
        objects
    }

    /// The number of the type of the object in a block.
    fn recognise(&mut self, memory: &mut Memory<'_>, pointers: Pointers<'_>, node: &Node) -> Option<u32> {
        let Interpreter { object_bytes, is_free_threaded, .. } = self.interpreter;
        (!matches!(node.kind, Kind::Mapping | Kind::Gpu | Kind::Handle)).then_some(())?;
        let mut words = [0; 8];
        let head = node.start..node.start + node.size.min(size_of_val(&words) as u64);
        memory.each_word(head, |address, word| words[((address - node.start) / 8) as usize] = word);
        [0, PREFIX_BYTES, 2 * PREFIX_BYTES].into_iter().find_map(|prefix_bytes| {
            let [count, of_type] = [0, object_bytes - 8].map(|offset| words[((prefix_bytes + offset) / 8) as usize]);
            // The first word of an array of pointers is no count of references.
            let is_count = is_free_threaded || count as u32 != 0 && !(1 << 32..1 << 48).contains(&count);
            let may_be_type = || match pointers.nodes.at(of_type).map(|vertex| &pointers.nodes[vertex]) {
                Some(block) => block.size >= MIN_TYPE_BYTES && of_type - block.start <= 2 * PREFIX_BYTES,
                None => pointers.holdings.module_at(of_type).is_some(),
            };
            (is_count && (self.numbers.contains_key(&of_type) || may_be_type())).then_some(())?;
            self.number(memory, of_type).filter(|&number| self.types[number as usize].prefix_bytes == prefix_bytes)
        })
    }

    pub fn field(&self, memory: &mut Memory<'_>, object: u64, offset: u64) -> Option<u64> {
        memory.word(object.checked_add(self.interpreter.object_bytes + offset)?)
    }

    fn type_word(&self, memory: &mut Memory<'_>, object: u64) -> Option<u64> {
        memory.word(object.checked_add(self.interpreter.object_bytes - 8)?)
    }

    /// A type and those that it derives from.
    pub fn bases(&self, memory: &mut Memory<'_>, of_type: u64) -> Vec<u64> {
        let base = |&derived: &u64| self.field(memory, derived, field::BASE).filter(|&base| base != 0);
        std::iter::successors(Some(of_type), base).take(MAX_BASES).collect()
    }

    fn describe(&self, memory: &mut Memory<'_>, address: u64) -> Option<Type> {
        let meta = self.type_word(memory, address)?;
        self.bases(memory, meta).contains(&self.interpreter.type_type).then_some(())?;
        let flags = self.field(memory, address, field::FLAGS)?;
        let bases = self.bases(memory, address).into_iter();
        let names = bases.map(|base| {
            let name = self.field(memory, base, field::NAME)?;
            Some(memory.c_string(name, MAX_NAME_CHARACTERS))
        });
        let names = names.collect::<Option<Vec<_>>>()?;
        let has_links = flags & flag::HAVE_GC != 0 && !self.interpreter.is_free_threaded;
        let is_managed = flags & (flag::MANAGED_DICT | flag::MANAGED_WEAKREF) != 0;
        Some(Type {
            address,
            flags,
            prefix_bytes: PREFIX_BYTES * (u64::from(has_links) + u64::from(is_managed)),
            has_links,
            is_weak_reference: names.iter().any(|name| name.starts_with("weakref") || name.ends_with("weakproxy")),
            name: names.into_iter().next()?,
        })
    }

    fn number(&mut self, memory: &mut Memory<'_>, address: u64) -> Option<u32> {
        if let Some(&known) = self.numbers.get(&address) {
            return known;
        }
        let number = self.describe(memory, address).map(|new| {
            self.types.push(new);
            self.types.len() as u32 - 1
        });
        self.numbers.insert(address, number);
        number
    }

    /// The type of the object at any address.
    pub fn type_at(&mut self, memory: &mut Memory<'_>, object: u64) -> Option<&Type> {
        let of_type = self.type_word(memory, object)?;
        let number = self.number(memory, of_type)?;
        Some(&self.types[number as usize])
    }

    /// The number of the type of a node's object.
    #[inline(always)]
    pub fn type_of(&self, vertex: Vertex) -> Option<u32> {
        self.by_node.get(vertex as usize)?.checked_sub(1)
    }

    pub fn type_name(&self, number: u32) -> &str {
        &self.types[number as usize].name
    }

    /// The address of a node's object.
    pub fn address(&self, vertex: Vertex, nodes: &Nodes) -> Option<u64> {
        Some(self.types[self.type_of(vertex)? as usize].prefix_bytes + nodes[vertex].start)
    }

    /// Whether a word of Python's is taken to be a leftover, since it points deep into a block. Python does not clear
    /// its blocks, and keeps an object or a table by an address near its start.
    #[inline(always)]
    pub fn is_stale(&self, nodes: &Nodes, from: Vertex, to: Vertex, word: u64) -> bool {
        (matches!(nodes[from].kind, Kind::Object | Kind::Pooled) || self.type_of(from).is_some())
            && matches!(nodes[to].kind, Kind::Heap | Kind::Object | Kind::Chunk | Kind::Pooled)
            && word - nodes[to].start > MAX_OWNERS_OFFSET
    }

    /// The words of a node that keep nothing alive: the collector's links, and what a weak reference refers to.
    #[inline(always)]
    pub fn borrowed_words(&self, vertex: Vertex, node: &Node) -> [Range<u64>; 2] {
        let Some(own) = self.type_of(vertex).map(|number| &self.types[number as usize]) else { return [0..0, 0..0] };
        let object = node.start + own.prefix_bytes;
        let referent = object + self.interpreter.object_bytes;
        [
            object - PREFIX_BYTES * u64::from(own.has_links)..object,
            referent..referent + u64::from(own.is_weak_reference),
        ]
    }
}
