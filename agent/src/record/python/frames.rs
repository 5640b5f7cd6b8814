//! Reads one of the calling thread's Python frames.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use trace::python::Frame;

use super::code::{self, Reader};
use super::layout::{Entries, FIRST_SHIM_OWNER, FirstFrame, Layout, OWNED_BY_GENERATOR, Position};
use super::memory::{Memory, Structure};
use crate::record::stack_ids;
use crate::sys::word_map::mix;

/// The low bits of a frame's pointer to its code can be a tag.
const TAG_BITS: usize = 7;
const RESOLVED_SLOTS: usize = 4096;

/// A frame as the interpreter has it.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct RawFrame {
    pub address: usize,
    /// The address of its code object, with any tag.
    code: usize,
    position: usize,
    /// The address of the frame that has called it, or 0.
    pub previous: usize,
}

/// What a [`Layout`] says about frames.
#[derive(Clone, Copy)]
pub struct Shape {
    pub bytes: usize,
    code: usize,
    position: usize,
    position_mask: usize,
    previous: usize,
    owner: usize,
    entries: Entries,
}

/// The address of the innermost frame of a thread's `state`, or 0.
#[inline(always)]
pub fn innermost(layout: &Layout, memory: &mut Memory, state: usize) -> Option<usize> {
    match layout.first_frame {
        FirstFrame::At(offset) => memory.read(state + offset),
        FirstFrame::ThroughCFrame { cframe, frame } => {
            let cframe: usize = memory.read(state + cframe)?;
            memory.read(cframe.wrapping_add(frame))
        }
    }
}

impl Shape {
    #[inline(always)]
    pub fn of(layout: &Layout) -> Self {
        Self {
            bytes: (layout.frame_position + 8).max(layout.frame_owner + 1),
            code: layout.frame_code,
            position: layout.frame_position,
            position_mask: if matches!(layout.position, Position::Index { .. }) {
                u32::MAX as usize
            } else {
                usize::MAX
            },
            previous: layout.frame_previous,
            owner: layout.frame_owner,
            entries: layout.entries,
        }
    }

    /// Whether a frame runs no code, and only marks a call of the evaluation loop.
    #[inline(always)]
    pub fn is_shim(self, frame: Structure) -> bool {
        self.entries == Entries::Shims && frame.field::<u8>(self.owner) >= FIRST_SHIM_OWNER
    }

    /// Whether a call of the loop begins with a frame that is no shim.
    #[inline(always)]
    pub fn is_entry(self, frame: Structure) -> bool {
        match self.entries {
            Entries::EachFrame => true,
            Entries::CFrames { is_entry, .. } => frame.field::<u8>(is_entry) != 0,
            Entries::Shims => false,
        }
    }
}

/// Frames that were resolved lately, each with the hash of what it was made from. A new stack mostly has old frames.
/// All zeros is an empty one.
#[repr(C)]
pub struct Resolved([(u64, u64); RESOLVED_SLOTS]);

impl Resolved {
    /// The frame as the trace has it. Like `traceback`, this leaves out one that is still being set up.
    #[inline(always)]
    pub fn word(&mut self, frame: RawFrame, reader: &mut Reader<'_>) -> Option<u64> {
        let frame = RawFrame { code: frame.code & !TAG_BITS, ..frame };
        let generations = mix(stack_ids::generation(), code::generation_of(frame.code));
        let hash = mix(generations.wrapping_add(frame.code as u64), frame.position as u64);
        let slot = &mut self.0[hash as usize % RESOLVED_SLOTS];
        if slot.0 == hash {
            return Some(slot.1);
        }
        let (resolved, has_begun) = frame.resolve(reader)?;
        if has_begun {
            store(slot, hash, resolved.to_word());
        }
        let owner = frame.address + reader.layout.frame_owner;
        (has_begun || reader.memory.read(owner) == Some(OWNED_BY_GENERATOR)).then(|| resolved.to_word())
    }
}

/// Fills a slot of a cache. A signal handler may leave by `longjmp` between any two stores.
#[inline(always)]
pub fn store<T>(slot: &mut (u64, T), hash: u64, value: T) {
    slot.0 = 0;
    compiler_fence(SeqCst);
    slot.1 = value;
    compiler_fence(SeqCst);
    slot.0 = hash;
}

impl RawFrame {
    #[inline(always)]
    pub fn read(address: usize, frame: Structure, shape: Shape) -> Self {
        let position = frame.field::<usize>(shape.position) & shape.position_mask;
        Self { address, code: frame.field(shape.code), position, previous: frame.field(shape.previous) }
    }

    /// The index of the last of the `frames` that has moved on, or has another at its address now.
    ///
    /// # Safety
    ///
    /// The last must be readable, and so must each that leads on from one that has not changed.
    #[inline(never)]
    pub unsafe fn last_changed(frames: &[Self], shape: Shape) -> Option<usize> {
        // A pointer into the bytecode tells the code too.
        let tells_code = shape.position_mask == usize::MAX;
        let mut address = frames.last()?.address;
        frames.iter().rposition(|old| {
            // SAFETY: the caller vouches for that.
            let now = unsafe { Structure::at(std::mem::replace(&mut address, old.previous), shape.bytes) };
            let position = now.field::<usize>(shape.position) & shape.position_mask;
            (position ^ old.position) | (now.field::<usize>(shape.previous) ^ old.previous) != 0
                || !tells_code && now.field::<usize>(shape.code) != old.code
        })
    }

    /// Its code and line, and whether it has come to its first traceable instruction.
    fn resolve(self, reader: &mut Reader<'_>) -> Option<(Frame, bool)> {
        let code = reader.code(Some(self.code).filter(|&code| code != 0)?)?;
        let Reader { layout, memory } = reader;
        let offset = match layout.position {
            Position::Index { unit_bytes } => i64::from(self.position as i32) * i64::from(unit_bytes),
            Position::Pointer(bytecode) => {
                let start = match bytecode.copies {
                    None => self.code + bytecode.start,
                    Some((copies, index)) => {
                        // The array has its length first.
                        let copies: usize = memory.read(self.code + copies)?;
                        let index = memory.read::<u32>(self.address + index)? as usize;
                        memory.read(copies.wrapping_add(8 + 8 * index))?
                    }
                };
                self.position.wrapping_sub(start) as i64
            }
        };
        Some((Frame { code: code.number, line: code.lines.at(offset) }, offset >= code.first_traceable))
    }
}
