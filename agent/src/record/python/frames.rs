//! Walks the calling thread's Python frames, and finds the native call that runs each.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use trace::python::{Evaluation, Frame};

use super::code::Reader;
use super::interpreter::Interpreter;
use super::layout::{Entries, FIRST_SHIM_OWNER, FirstFrame, Layout, OWNED_BY_GENERATOR, Position};
use super::memory::Memory;
use crate::sys::word_map::mix;

/// The low bits of a frame's pointer to its code can be a tag.
const TAG_BITS: usize = 7;

/// A frame as the walk has found it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RawFrame {
    address: usize,
    /// The address of its code object. 0 for a shim.
    code: usize,
    position: usize,
}

/// A frame of the native stack.
pub struct NativeFrame {
    /// Where it is in its code.
    pub address: usize,
    /// Its part of the stack.
    pub memory: Range<usize>,
}

/// Fills `frames` from the innermost, until `depth` of them run code. Returns those, and a hash of them.
#[inline(always)]
pub fn walk<'a>(
    layout: &Layout,
    memory: &mut Memory,
    state: usize,
    frames: &'a mut [RawFrame],
    mut depth: usize,
) -> Option<(&'a [RawFrame], u64)> {
    let mut address: usize = match layout.first_frame {
        FirstFrame::At(offset) => memory.read(state + offset)?,
        FirstFrame::ThroughCFrame { cframe, frame } => {
            let cframe: usize = memory.read(state + cframe)?;
            memory.read(cframe.wrapping_add(frame))?
        }
    };
    let frame_bytes = (layout.frame_position + 8).max(layout.frame_owner + 1);
    let position_mask = if matches!(layout.position, Position::Index { .. }) { u32::MAX as usize } else { usize::MAX };
    let has_shims = layout.entries == Entries::Shims;
    let mut count = 0;
    let mut hash = 0u64;
    while address != 0
        && depth > 0
        && let Some(slot) = frames.get_mut(count)
        && let Some(frame) = memory.structure(address, frame_bytes)
    {
        *slot = if has_shims && frame.field::<u8>(layout.frame_owner) >= FIRST_SHIM_OWNER {
            RawFrame { address, code: 0, position: 0 }
        } else {
            depth -= 1;
            let code = frame.field::<usize>(layout.frame_code) & !TAG_BITS;
            RawFrame { address, code, position: frame.field::<usize>(layout.frame_position) & position_mask }
        };
        hash = mix(hash.wrapping_add(slot.code as u64), slot.position as u64);
        count += 1;
        address = frame.field(layout.frame_previous);
    }
    (count > 0).then_some((&frames[..count], hash))
}

/// Frames that were resolved lately, each with the hash of what it was made from. A new stack mostly has old frames.
/// All zeros is an empty one.
#[repr(C)]
pub struct Resolved([(u64, u64); 1024]);

impl Resolved {
    /// The frame as the trace has it. Like `traceback`, this leaves out one that is still being set up. `generations` must
    /// change whenever an address may have come to mean other code, and in a new image.
    #[inline(always)]
    pub fn word(&mut self, frame: RawFrame, generations: u64, reader: &mut Reader<'_>) -> Option<u64> {
        let hash = mix(generations.wrapping_add(frame.code as u64), frame.position as u64);
        let slot = &mut self.0[hash as usize % 1024];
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

/// Matches Python frames, as they come from the innermost, with the native calls of the evaluation loop.
pub struct Placer<'a, I> {
    interpreter: &'a Interpreter,
    native: std::iter::Enumerate<I>,
    /// With [`Entries::CFrames`], the one whose frames are coming.
    cframe: usize,
}

impl<'a, I: Iterator<Item = NativeFrame>> Placer<'a, I> {
    pub fn new(interpreter: &'a Interpreter, memory: &mut Memory, state: usize, native: I) -> Self {
        let cframe = match interpreter.layout.first_frame {
            FirstFrame::ThroughCFrame { cframe, .. } => memory.read(state + cframe).unwrap_or(0),
            FirstFrame::At(_) => 0,
        };
        Self { interpreter, native: native.enumerate(), cframe }
    }

    /// The call of the loop, if `frame` is the outermost of those that it runs. `python_frames` have been kept so far.
    pub fn after(&mut self, memory: &mut Memory, frame: RawFrame, python_frames: usize) -> Option<Evaluation> {
        let Interpreter { layout, evaluation_loop, .. } = self.interpreter;
        let on_stack = match (layout.entries, layout.first_frame) {
            (Entries::Shims, _) => Some((frame.code == 0).then_some(frame.address)?),
            (Entries::CFrames { previous }, FirstFrame::ThroughCFrame { frame: current_frame, .. }) => {
                let outer: usize = memory.read(self.cframe.wrapping_add(previous))?;
                let caller = memory.read::<usize>(frame.address + layout.frame_previous)?;
                (caller == 0 || memory.read(outer.wrapping_add(current_frame)) == Some(caller)).then_some(())?;
                Some(std::mem::replace(&mut self.cframe, outer))
            }
            _ => None,
        };
        let (native_index, _) = self.native.find(|(_, native)| match on_stack {
            Some(address) => native.memory.contains(&address),
            None => evaluation_loop.iter().any(|code| code.contains(&native.address)),
        })?;
        Some(Evaluation { native_index: native_index as u32, python_frames: python_frames as u32 })
    }
}
