//! The calls that are open on a thread. They decide which events are emitted, and never where the program goes.
//!
//! A signal handler may add and remove frames between any two steps here, so no frame ever moves to other
//! memory, and a slot that is not in use is blank.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use super::traced::Traced;
use crate::sys::lock::{self, Guarded};
use crate::sys::thread;

/// Each chunk has twice as many slots as the one before.
const FIRST_CHUNK: usize = 128;

type Chunks = [Cell<&'static [Cell<Frame>]>; 24];

/// Each thread's chunks, by [`thread::key`].
static CHUNKS: Guarded<BTreeMap<usize, &Chunks>> = Guarded::new(BTreeMap::new());

/// An open call or region.
#[derive(Clone, Copy)]
pub struct Frame {
    /// The stack pointer of the call's caller.
    pub stack_pointer: usize,
    /// None for a mark that the frames further out are on another stack.
    pub function: Option<&'static Traced>,
    /// Whether the trace has its entry.
    pub is_recorded: bool,
    /// Whether a glob has chosen the call.
    pub is_chosen: bool,
    /// How many words of values its entry has.
    pub value_words: u16,
    /// The time that it has been off the CPU, as far as the trace has not been told.
    pub off_cpu_us: u32,
}

impl Frame {
    /// The stack pointer of what is not a call.
    pub const NOWHERE: usize = usize::MAX;
    pub const BLANK: Self = Self {
        stack_pointer: Self::NOWHERE,
        function: None,
        is_recorded: false,
        is_chosen: false,
        value_words: 0,
        off_cpu_us: 0,
    };

    pub fn off_cpu_ns(&self) -> u64 {
        u64::from(self.off_cpu_us) * 1000
    }

    #[inline(always)]
    pub fn is(&self, function: &Traced, stack_pointer: usize) -> bool {
        self.stack_pointer == stack_pointer && self.function.is_some_and(|own| std::ptr::eq(own, function))
    }

    pub fn is_region(&self) -> bool {
        self.function.is_some_and(Traced::is_region)
    }
}

/// One thread's open calls. All zeros is an empty stack.
pub struct ShadowStack {
    depth: Cell<usize>,
    /// Most threads never get past the first chunk.
    first: Cell<Option<&'static [Cell<Frame>; FIRST_CHUNK]>>,
    chunks: Cell<Option<&'static Chunks>>,
}

/// A thread's first chunk.
#[derive(Clone, Copy)]
pub struct FirstChunk(&'static [Cell<Frame>; FIRST_CHUNK]);

/// The top of a thread's stack, where the next slot is in its first chunk. The chunk's last slot is thus blank.
pub struct Top<'a> {
    frames: &'a ShadowStack,
    slots: &'static [Cell<Frame>; FIRST_CHUNK],
    depth: usize,
}

impl FirstChunk {
    #[inline(always)]
    pub fn top(self, frames: &ShadowStack) -> Option<Top<'_>> {
        let depth = frames.depth();
        (depth < FIRST_CHUNK).then_some(Top { frames, slots: self.0, depth })
    }
}

impl Top<'_> {
    /// The innermost frame, or a blank.
    #[inline(always)]
    pub fn innermost(&self) -> Frame {
        self.slots[self.depth.wrapping_sub(1) % FIRST_CHUNK].get()
    }

    /// The frame that the innermost one is within, or a blank.
    #[inline(always)]
    pub fn outer(&self) -> Frame {
        self.slots[self.depth.wrapping_sub(2) % FIRST_CHUNK].get()
    }

    #[inline(always)]
    pub fn push(&self, frame: Frame) {
        self.frames.depth.set(self.depth + 1);
        compiler_fence(SeqCst);
        self.slots[self.depth].set(frame);
    }

    /// Removes the innermost frame, which must not be a blank.
    #[inline(always)]
    pub fn pop(&self) {
        let index = self.depth.wrapping_sub(1) % FIRST_CHUNK;
        // A constant would be copied through a vector register, which the fast path may not use.
        let function = std::hint::black_box(None);
        self.slots[index].set(Frame { function, ..Frame::BLANK });
        compiler_fence(SeqCst);
        self.frames.depth.set(index);
    }
}

/// The chunk that a depth is in, and its offset there.
fn locate(index: usize) -> (usize, usize) {
    let chunk = (index / FIRST_CHUNK + 1).ilog2();
    (chunk as usize, index + FIRST_CHUNK - (FIRST_CHUNK << chunk))
}

impl ShadowStack {
    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.depth.get()
    }

    #[inline(always)]
    fn slot(&self, index: usize) -> Option<&'static Cell<Frame>> {
        if index < FIRST_CHUNK {
            return Some(&self.first.get()?[index]);
        }
        let (chunk, offset) = locate(index);
        self.chunks.get()?.get(chunk)?.get().get(offset)
    }

    /// The frame at a depth, from 0.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Frame {
        if index < self.depth() { self.slot(index).map_or(Frame::BLANK, Cell::get) } else { Frame::BLANK }
    }

    #[inline(always)]
    pub fn innermost(&self) -> Frame {
        self.get(self.depth().wrapping_sub(1))
    }

    /// Replaces the frame at a depth.
    pub fn set(&self, index: usize, frame: Frame) {
        if let Some(slot) = self.slot(index).filter(|_| index < self.depth()) {
            slot.set(frame);
        }
    }

    /// Its first chunk, once it has one.
    pub fn first_chunk(&self) -> Option<FirstChunk> {
        self.first.get().map(FirstChunk)
    }

    /// The frames with their depths, innermost first.
    pub fn outwards(&self) -> impl Iterator<Item = (usize, Frame)> {
        (0..self.depth()).rev().map(|index| (index, self.get(index)))
    }

    /// Makes a slot. A thread takes over the chunks of the one that had its storage before.
    #[cold]
    fn grow(&self, index: usize) -> Option<&'static Cell<Frame>> {
        lock::with(|held| {
            let new = || &*Box::leak(Box::new(Chunks::default()));
            let chunks = *CHUNKS.borrow_mut(held).entry(thread::key()).or_insert_with(new);
            if self.chunks.replace(Some(chunks)).is_none() {
                chunks.iter().flat_map(Cell::get).for_each(|slot| slot.set(Frame::BLANK));
            }
            let (chunk, _) = locate(index);
            let mut slots = Vec::new();
            if chunks.get(chunk)?.get().is_empty() {
                slots.try_reserve_exact(FIRST_CHUNK << chunk).ok()?;
                slots.resize(FIRST_CHUNK << chunk, Cell::new(Frame::BLANK));
                chunks[chunk].set(slots.leak());
            }
            self.first.set(chunks[0].get().first_chunk());
            self.slot(index)
        })?
    }

    /// Adds a frame, unless memory has run out.
    #[inline(always)]
    pub fn push(&self, frame: Frame) -> bool {
        let index = self.depth();
        let Some(slot) = self.slot(index).or_else(|| self.grow(index)) else { return false };
        self.depth.set(index + 1);
        compiler_fence(SeqCst);
        slot.set(frame);
        true
    }

    /// Takes out the frame at a depth. Those within it move out by one.
    #[inline(always)]
    pub fn remove(&self, index: usize) {
        let depth = self.depth();
        for slot in index..depth {
            if let Some(cell) = self.slot(slot) {
                cell.set(self.get(slot + 1));
            }
        }
        compiler_fence(SeqCst);
        self.depth.set(depth - usize::from(index < depth));
    }
}
