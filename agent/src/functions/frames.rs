//! The calls that are open on a thread. They decide what is told, and never where the program goes.
//!
//! A signal handler may add and remove frames between any two steps here, so no frame ever moves to other
//! memory, and a place that is not in use is blank.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use super::Traced;
use crate::state;
use crate::thread::Thread;

/// Each chunk has twice as many places as the one before.
const FIRST_CHUNK: usize = 128;

pub type Chunks = [Cell<&'static [Cell<Frame>]>; 24];

#[derive(Clone, Copy)]
pub struct Frame {
    /// Its caller's.
    pub stack_pointer: usize,
    /// None for a mark that the frames further out are on another stack.
    pub function: Option<&'static Traced>,
    /// Whether the trace has its entry.
    pub is_recorded: bool,
    /// Whether a glob has chosen the call.
    pub is_chosen: bool,
}

impl Frame {
    /// The stack pointer of what is not a call.
    pub const NOWHERE: usize = usize::MAX;
    pub const BLANK: Self = Self { stack_pointer: Self::NOWHERE, function: None, is_recorded: false, is_chosen: false };

    #[inline(always)]
    pub fn is(&self, function: &Traced, stack_pointer: usize) -> bool {
        self.stack_pointer == stack_pointer && self.function.is_some_and(|own| std::ptr::eq(own, function))
    }

    pub fn is_region(&self) -> bool {
        self.function.is_some_and(Traced::is_region)
    }
}

/// All zeros is none.
pub struct Frames {
    depth: Cell<usize>,
    /// Most threads never get past the first chunk.
    first: Cell<Option<&'static [Cell<Frame>; FIRST_CHUNK]>>,
    chunks: Cell<Option<&'static Chunks>>,
}

/// A thread's first chunk.
#[derive(Clone, Copy)]
pub struct Shallow(&'static [Cell<Frame>; FIRST_CHUNK]);

/// A thread's innermost frame, where that and the next place are in its first chunk.
pub struct Top<'a> {
    frames: &'a Frames,
    places: &'static [Cell<Frame>; FIRST_CHUNK],
    index: usize,
}

impl Shallow {
    #[inline(always)]
    pub fn top(self, frames: &Frames) -> Option<Top<'_>> {
        let index = frames.depth().wrapping_sub(1);
        (index < FIRST_CHUNK - 1).then_some(Top { frames, places: self.0, index })
    }
}

impl Top<'_> {
    #[inline(always)]
    pub fn innermost(&self) -> Frame {
        self.places[self.index].get()
    }

    /// The frame before it, or a blank.
    #[inline(always)]
    pub fn outer(&self) -> Frame {
        self.places[self.index.wrapping_sub(1) % FIRST_CHUNK].get()
    }

    #[inline(always)]
    pub fn push(&self, frame: Frame) {
        self.frames.depth.set(self.index + 2);
        compiler_fence(SeqCst);
        self.places[self.index + 1].set(frame);
    }

    #[inline(always)]
    pub fn pop(&self) {
        // A constant would be copied through a vector register, which a shortcut may not use.
        self.places[self.index].set(Frame { stack_pointer: std::hint::black_box(Frame::NOWHERE), ..Frame::BLANK });
        compiler_fence(SeqCst);
        self.frames.depth.set(self.index);
    }
}

fn locate(index: usize) -> (usize, usize) {
    let chunk = (index / FIRST_CHUNK + 1).ilog2();
    (chunk as usize, index + FIRST_CHUNK - (FIRST_CHUNK << chunk))
}

impl Frames {
    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.depth.get()
    }

    #[inline(always)]
    fn place(&self, index: usize) -> Option<&'static Cell<Frame>> {
        if index < FIRST_CHUNK {
            return Some(&self.first.get()?[index]);
        }
        let (chunk, offset) = locate(index);
        self.chunks.get()?.get(chunk)?.get().get(offset)
    }

    /// The frame at a depth, from 0.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Frame {
        if index < self.depth() { self.place(index).map_or(Frame::BLANK, Cell::get) } else { Frame::BLANK }
    }

    #[inline(always)]
    pub fn innermost(&self) -> Frame {
        self.get(self.depth().wrapping_sub(1))
    }

    /// Its first chunk, once it has one.
    pub fn shallow(&self) -> Option<Shallow> {
        self.first.get().map(Shallow)
    }

    /// With their depths, innermost first.
    pub fn outwards(&self) -> impl Iterator<Item = (usize, Frame)> {
        (0..self.depth()).rev().map(|index| (index, self.get(index)))
    }

    /// Makes a place. A thread takes over the chunks of the one that had its storage before.
    #[cold]
    fn grow(&self, index: usize) -> Option<&'static Cell<Frame>> {
        state::with(|state| {
            let new = || &*Box::leak(Box::new(Chunks::default()));
            let chunks = *state.functions.frames.entry(Thread::current().key()).or_insert_with(new);
            if self.chunks.replace(Some(chunks)).is_none() {
                chunks.iter().flat_map(Cell::get).for_each(|place| place.set(Frame::BLANK));
            }
            let (chunk, mut places) = (locate(index).0, Vec::new());
            if chunks.get(chunk)?.get().is_empty() {
                places.try_reserve_exact(FIRST_CHUNK << chunk).ok()?;
                places.resize(FIRST_CHUNK << chunk, Cell::new(Frame::BLANK));
                chunks[chunk].set(places.leak());
            }
            self.first.set(chunks[0].get().first_chunk());
            self.place(index)
        })?
    }

    /// Adds a frame, unless memory has run out.
    #[inline(always)]
    pub fn push(&self, frame: Frame) -> bool {
        let index = self.depth();
        let Some(place) = self.place(index).or_else(|| self.grow(index)) else { return false };
        self.depth.set(index + 1);
        compiler_fence(SeqCst);
        place.set(frame);
        true
    }

    /// Takes out the frame at a depth. Those within it move out by one.
    #[inline(always)]
    pub fn remove(&self, index: usize) {
        let depth = self.depth();
        for place in index..depth {
            if let Some(cell) = self.place(place) {
                cell.set(self.get(place + 1));
            }
        }
        compiler_fence(SeqCst);
        self.depth.set(depth - usize::from(index < depth));
    }
}
