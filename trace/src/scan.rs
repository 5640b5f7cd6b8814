//! What a scan of a process's memory has found: which blocks are lost, and what holds the others.
//!
//! It has amounts, names from the program's code, and the offsets of pointers. It never has the program's data.

use crate::message::Module;

/// Valgrind's kinds of leak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Enumeration)]
pub enum Leak {
    /// Nothing points to the block. One block of each cycle that nothing else points to counts as this too.
    Lost = 0,
    /// Only lost blocks point to it.
    IndirectlyLost = 1,
    /// Every way to it passes a pointer into the middle of a block.
    PossiblyLost = 2,
}

/// The kind of memory that a [`Loss`] is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Enumeration)]
#[allow(missing_docs)]
pub enum Medium {
    Heap = 0,
    Mapped = 1,
    Gpu = 2,
}

/// Some blocks.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[allow(missing_docs)]
pub struct Tally {
    #[prost(uint64, tag = "1")]
    pub bytes: u64,
    #[prost(uint64, tag = "2")]
    pub blocks: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.blocks = self.blocks.saturating_add(other.blocks);
    }
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |mut sum, one| {
            sum += one;
            sum
        })
    }
}

/// Where blocks were allocated.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Site {
    /// The ID of the call stack.
    #[prost(uint32, tag = "1")]
    pub stack: u32,
    /// The allocating function.
    #[prost(string, tag = "2")]
    pub call: String,
}

/// The blocks from one site that are lost in one way.
#[derive(Clone, PartialEq, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[allow(missing_docs)]
pub struct Loss {
    #[prost(enumeration = "Leak", tag = "1")]
    pub leak: i32,
    #[prost(enumeration = "Medium", tag = "2")]
    pub medium: i32,
    #[prost(message, required, tag = "3")]
    pub site: Site,
    /// For indirectly lost blocks, the site of the lost ones that lead to them.
    #[prost(message, optional, tag = "4")]
    pub leader: Option<Site>,
    #[prost(message, required, tag = "5")]
    pub tally: Tally,
}

/// Blocks that are alike, and that one [`Holder`] or one other part keeps alive.
#[derive(Clone, PartialEq, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Part {
    /// 0 for a part that the holder points to. The parts below one follow it, each one deeper.
    #[prost(uint32, tag = "1")]
    pub depth: u32,
    /// The ID of the call stack that allocated them, or 0 if they were not recorded.
    #[prost(uint32, tag = "2")]
    pub stack: u32,
    /// How many blocks, or Python objects, it has itself.
    #[prost(uint64, tag = "3")]
    pub count: u64,
    /// The recorded blocks of this part and of all below it.
    #[prost(message, required, tag = "4")]
    pub retained: Tally,
    /// The same for the bytes that were not recorded.
    #[prost(uint64, tag = "5")]
    pub unrecorded_bytes: u64,
    /// The type of its Python objects.
    #[prost(string, optional, tag = "6")]
    pub python_type: Option<String>,
    /// The attribute that they are of the Python objects above.
    #[prost(string, optional, tag = "7")]
    pub attribute: Option<String>,
    /// How the first of its blocks is reached from above, if by a single pointer.
    #[prost(message, optional, tag = "8")]
    pub link: Option<Link>,
}

/// A pointer from a variable or a block to a block.
#[derive(Clone, Copy, PartialEq, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Link {
    /// Where the pointer is, from the start of the variable or block.
    #[prost(uint64, tag = "1")]
    pub from: u64,
    /// The size of that variable or block.
    #[prost(uint64, tag = "2")]
    pub within: u64,
    /// Where it points, from the start of the block.
    #[prost(uint64, tag = "3")]
    pub to: u64,
}

/// A global variable.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Variable {
    /// The program or library that has it.
    #[prost(message, required, tag = "1")]
    pub module: Module,
    /// Its address in that file.
    #[prost(uint64, tag = "2")]
    pub address: u64,
}

/// A root, and the memory that it alone keeps alive.
#[derive(Clone, PartialEq, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[allow(missing_docs)]
pub struct Holder {
    #[prost(string, tag = "1")]
    pub name: String,
    /// If present, the memory is not the first root's alone: this one reaches it too, and perhaps others.
    #[prost(string, optional, tag = "2")]
    pub shared_with: Option<String>,
    #[prost(message, optional, tag = "3")]
    pub variable: Option<Variable>,
    /// The recorded blocks.
    #[prost(message, required, tag = "4")]
    pub retained: Tally,
    /// The bytes in blocks that are from before attaching, or in Python objects that were not asked for.
    #[prost(uint64, tag = "5")]
    pub unrecorded_bytes: u64,
    /// Its largest parts, as a tree in preorder.
    #[prost(message, repeated, tag = "6")]
    pub parts: Vec<Part>,
}

/// The result of a scan.
#[derive(Clone, PartialEq, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[allow(missing_docs)]
pub struct Scan {
    /// Why there is no result.
    #[prost(string, optional, tag = "1")]
    pub failure: Option<String>,
    #[prost(message, required, tag = "2")]
    pub reachable: Tally,
    #[prost(message, repeated, tag = "3")]
    pub losses: Vec<Loss>,
    /// The largest, in order.
    #[prost(message, repeated, tag = "4")]
    pub holders: Vec<Holder>,
    /// How long the process was kept waiting.
    #[prost(uint64, tag = "5")]
    pub pause_ns: u64,
}

impl Scan {
    /// A scan that could not be made.
    pub fn failed(cause: impl ToString) -> Self {
        Self { failure: Some(cause.to_string()), ..Self::default() }
    }

    /// Replaces the ID of each call stack.
    pub fn renumber(&mut self, new: impl Fn(u32) -> u32) {
        let sites = self.losses.iter_mut().flat_map(|loss| loss.leader.iter_mut().chain([&mut loss.site]));
        let parts = self.holders.iter_mut().flat_map(|holder| &mut holder.parts);
        let stacks = sites.map(|site| &mut site.stack).chain(parts.map(|part| &mut part.stack));
        stacks.for_each(|stack| *stack = new(*stack));
    }
}

/// What only the launcher's scan needs to know of a process.
#[derive(Clone, PartialEq, prost::Message)]
#[allow(missing_docs)]
pub struct Hint {
    #[prost(oneof = "Clue", tags = "1, 2, 3, 4")]
    pub clue: Option<Clue>,
}

/// The kinds of [`Hint`].
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Clue {
    /// The process is about to fork. The child will say the same number.
    #[prost(fixed64, tag = "1")]
    Forking(u64),
    /// The process is the child of the fork that has this number.
    #[prost(fixed64, tag = "2")]
    Forked(u64),
    /// The block around this address is never to count as lost, nor any that it leads to.
    #[prost(uint64, tag = "3")]
    Ignore(u64),
    /// The process has CPython.
    #[prost(message, tag = "4")]
    Interpreter(Interpreter),
}

/// How to read a CPython's objects.
#[derive(Clone, Copy, PartialEq, prost::Message)]
#[allow(missing_docs)]
pub struct Interpreter {
    /// The version is 3 point this.
    #[prost(uint32, tag = "1")]
    pub minor: u32,
    #[prost(bool, tag = "2")]
    pub is_free_threaded: bool,
    /// The address of `PyType_Type`.
    #[prost(uint64, tag = "3")]
    pub type_type: u64,
    /// The sizes of `PyObject`, `PyASCIIObject` and `PyCompactUnicodeObject`.
    #[prost(uint64, tag = "4")]
    pub object_bytes: u64,
    #[prost(uint64, tag = "5")]
    pub ascii_bytes: u64,
    #[prost(uint64, tag = "6")]
    pub compact_bytes: u64,
    /// The lowest bit of `kind` in a string's state.
    #[prost(uint32, tag = "7")]
    pub kind_bit: u32,
}
