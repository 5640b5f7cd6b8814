//! Changes to code that a debugger makes for the patcher, while it has every thread stopped.
//!
//! The debugger first moves threads, and then writes in order. It may die between any two steps: the code that a thread
//! is moved to works whether or not the patch is ever written, and each write leaves a whole patch.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Module, arch, page_size, read_memory};

/// A change to a few bytes of code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    /// Where they are.
    pub address: usize,
    /// What they must be for the change to be made.
    pub before: Vec<u8>,
    /// What they become.
    pub after: Vec<u8>,
}

impl Write {
    pub(crate) fn reversed(&self) -> Self {
        Self { address: self.address, before: self.after.clone(), after: self.before.clone() }
    }

    /// Whether the code is mapped, and still as this write has left it.
    pub(crate) fn is_in_place(&self) -> bool {
        let mut bytes = vec![0; self.after.len()];
        read_memory(self.address, &mut bytes) == bytes.len() && bytes == self.after
    }
}

/// Whether a jump at `address` lies within one page. The kernel writes page by page for a debugger, and may stop between two.
pub(crate) fn can_write_at_once(address: usize) -> bool {
    address % page_size() + arch::JUMP_BYTES <= page_size()
}

/// An instruction that has a copy elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    /// The original's address.
    pub old: usize,
    /// The copy's address.
    pub new: usize,
}

/// What a debugger is to do in one stop.
#[derive(Debug, Default)]
pub struct Batch {
    /// A thread that is at one of these instructions, or will return to one from a signal handler, must go to its copy.
    pub moves: Vec<Move>,
    /// The writes, in order.
    pub writes: Vec<Write>,
    /// What the writes leave at each address.
    new_bytes: BTreeMap<usize, u8>,
}

impl Batch {
    pub(crate) const fn new() -> Self {
        Self { moves: Vec::new(), writes: Vec::new(), new_bytes: BTreeMap::new() }
    }

    pub(crate) fn add(&mut self, write: Write) {
        self.new_bytes.extend((write.address..).zip(write.after.iter().copied()));
        self.writes.push(write);
    }

    /// A module's bytes in `range`, as they will be after the writes.
    pub(crate) fn preview<'a>(&self, module: &'a Module, range: &Range<usize>) -> Cow<'a, [u8]> {
        let mut bytes = Cow::Borrowed(module.bytes(range));
        for (address, &byte) in self.new_bytes.range(range.start..range.start + bytes.len()) {
            bytes.to_mut()[address - range.start] = byte;
        }
        bytes
    }
}
