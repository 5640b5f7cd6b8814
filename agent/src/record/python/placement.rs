//! Finds the native calls that run a thread's Python frames.

use std::ops::Range;

use super::interpreter::Interpreter;
use super::layout::{Entries, FirstFrame};
use super::memory::Memory;
use super::trail::{Calls, Trail};

/// The frames of a native stack. Each search goes on after the frame that the last one has found, and returns an index.
pub trait NativeFrames {
    /// Finds the next whose address in its code, and whose part of the stack, pass a test.
    fn find(&mut self, test: impl Fn(usize, Range<usize>) -> bool) -> Option<usize>;

    /// Finds the next that has an address in its part of the stack. It may keep a `hint` for the next search of that address.
    fn find_around(&mut self, address: usize, _hint: &mut u16) -> Option<usize> {
        self.find(|_, memory| memory.contains(&address))
    }
}

/// Which frames of one native stack are calls of the evaluation loop. That does not depend on what they run. All zeros is none known.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Places {
    /// A bit for each, from the innermost frame.
    frames: u64,
    /// How many calls have been looked for. All ones if the stack has no more than were found.
    calls: u32,
    /// Tells which call was the innermost, since one native stack can have the calls of several interpreters.
    innermost: u32,
}

/// Matches the calls of the evaluation loop, as they come from the innermost, with native frames.
#[derive(Clone, Copy)]
pub struct Placer {
    interpreter: &'static Interpreter,
    /// With [`Entries::CFrames`], that of the call which is coming. It is on the native stack.
    cframe: usize,
}

impl Placer {
    #[inline(always)]
    pub fn new(interpreter: &'static Interpreter, memory: &mut Memory, state: usize) -> Self {
        let cframe = match interpreter.layout.first_frame {
            FirstFrame::ThroughCFrame { cframe, .. } => memory.read(state + cframe).unwrap_or(0),
            FirstFrame::At(_) => 0,
        };
        Self { interpreter, cframe }
    }

    /// The low bits of an address in the native frame of the innermost call, where the version has one.
    #[inline(always)]
    fn innermost(self, trail: &Trail) -> u32 {
        (if self.interpreter.layout.entries == Entries::Shims { trail.innermost_entry() } else { self.cframe }) as u32
    }

    /// The [evaluations](trace::python::MixedStack::evaluations) of the trail's innermost `depth` frames, if the `places` tell them.
    #[inline(always)]
    pub fn recall(self, trail: &Trail, depth: usize, places: Places) -> Option<[u64; 2]> {
        let Calls { open, entries } = trail.calls_in_short(depth)?;
        let is_known = places.calls >= open + entries.count_ones() && places.innermost == self.innermost(trail);
        let without_lowest = |bits: u64, _| bits & bits.wrapping_sub(1);
        is_known.then(|| [(0..open).fold(places.frames, without_lowest), entries])
    }

    /// The index of the native frame for the next call, which begins with the Python frame at an address.
    #[inline(always)]
    fn next(
        &mut self,
        memory: &mut Memory,
        native: &mut impl NativeFrames,
        frame: usize,
        hint: &mut u16,
    ) -> Option<usize> {
        let Interpreter { layout, evaluation_loop, .. } = self.interpreter;
        match layout.entries {
            Entries::Shims => native.find_around(frame, hint),
            Entries::CFrames { previous, .. } => {
                let index = native.find_around(self.cframe, hint)?;
                self.cframe = memory.read(self.cframe.wrapping_add(previous))?;
                Some(index)
            }
            Entries::EachFrame => native.find(|address, _| evaluation_loop.iter().any(|code| code.contains(&address))),
        }
    }

    /// Finds and writes those evaluations, and returns them.
    /// `places` gets what that has shown of the native stack.
    #[inline(always)]
    pub fn place<'a>(
        mut self,
        memory: &mut Memory,
        mut native: impl NativeFrames,
        trail: &mut Trail,
        depth: usize,
        places: &mut Places,
        out: &'a mut [[u64; 2]],
    ) -> &'a [[u64; 2]] {
        let mut found = Places { innermost: self.innermost(trail), ..Places::default() };
        let mut farthest = 0;
        // The words for the innermost frames stay in registers.
        let mut first = [0; 2];
        let mut used = 1;
        let mut mark = |side: usize, index: usize| {
            if index < 64 {
                first[side] |= 1 << index;
            } else {
                out[used.min(index / 64 + 1)..=index / 64].fill([0; 2]);
                used = used.max(index / 64 + 1);
                out[index / 64][side] |= 1 << (index % 64);
            }
        };
        let mut calls = trail.calls(depth);
        let is_exhausted = loop {
            let Some(call) = calls.next() else { break false };
            let Some(index) = self.next(memory, &mut native, call.frame, calls.hint(call)) else { break true };
            farthest = index;
            found.frames |= 1 << (index % 64);
            found.calls += 1;
            if let Some(outermost) = call.outermost {
                mark(0, index);
                mark(1, outermost);
            }
        };
        if farthest < 64 {
            *places = Places { calls: if is_exhausted { u32::MAX } else { found.calls }, ..found };
        }
        out[0] = first;
        &out[..used]
    }
}
