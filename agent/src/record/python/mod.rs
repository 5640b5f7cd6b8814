//! Adds the calling thread's Python frames to its call stack.
//!
//! The thread reads its own `frames` from the `interpreter`'s `memory`, by that version's `layout`. A hash of them, and the
//! native stack's ID, usually lead to a stack that is known. Otherwise each frame is resolved to its `code` and one of its
//! `lines`, and the stack is defined in the trace.

mod code;
mod frames;
mod interpreter;
mod layout;
mod lines;
mod memory;

use trace::python::MixedStack;
use trace::record::{Kind, MAX_STACK_DEPTH, StackId, TRUNCATED};

use self::code::Reader;
pub use self::frames::NativeFrame;
use self::frames::{Placer, RawFrame, Resolved};
pub(super) use self::interpreter::after_fork;
pub use self::interpreter::{
    Getter, Interpreter, Subinterpreters, before_unmap, is_asking, is_finalizing, is_present, loaded_module, unload,
};
pub use self::layout::Layout;
use self::memory::Memory;
use super::stack_ids::{self, MIXED_AND_NATIVE, PYTHON};
use crate::sys::lock::Held;
use crate::sys::word_map::mix;

const CACHE_SLOTS: usize = 4096;
/// The walk goes this far past the depth, to make up for frames that turn out not to be whole.
const SPARE_FRAMES: usize = 2;

/// Has call stacks include this interpreter's frames from now on.
pub fn follow(held: Held<'_>, interpreter: Interpreter) {
    code::forget_unless_watched(held, &interpreter.layout);
    interpreter::set(interpreter);
}

/// A thread's working memory for Python's frames. All zeros is a valid one.
#[repr(C)]
pub struct PythonUnwinder {
    memory: Memory,
    /// Recent stacks, each with the 64-bit hash of all that it was made from.
    cache: [(u64, StackId); CACHE_SLOTS],
    resolved: Resolved,
    raw_frames: [RawFrame; 2 * (MAX_STACK_DEPTH + SPARE_FRAMES)],
    /// The operands of the two records that define a stack.
    python_words: [u64; MAX_STACK_DEPTH + 1],
    mixed_words: [u64; 1 + MAX_STACK_DEPTH],
}

impl PythonUnwinder {
    /// The stack that has up to `depth` Python frames among those of `native`. `native_frames` walks that one again.
    #[inline(never)]
    pub fn capture<I: Iterator<Item = NativeFrame>>(
        &mut self,
        native: StackId,
        depth: usize,
        native_frames: impl FnOnce() -> I,
    ) -> StackId {
        let Self { memory, cache, resolved, raw_frames, python_words, mixed_words } = self;
        let capture = |interpreter: &Interpreter| {
            if !interpreter.hears_of_unmaps {
                memory.forget_pages();
            }
            let state = Some(interpreter.thread_state(memory)).filter(|&state| state != 0)?;
            let generations = mix(stack_ids::generation(), code::generation());
            let (frames, hash) = frames::walk(&interpreter.layout, memory, state, raw_frames, depth + SPARE_FRAMES)?;
            let hash = mix(hash.wrapping_add(generations), native.0.into());
            let slot = &mut cache[hash as usize % CACHE_SLOTS];
            if slot.0 != hash {
                let placer = Placer::new(interpreter, memory, state, native_frames());
                let reader = Reader { layout: &interpreter.layout, memory };
                let resolve = |frame, reader: &mut Reader<'_>| resolved.word(frame, generations, reader);
                let id = define(reader, resolve, placer, frames, native, &mut python_words[..=depth], mixed_words)?;
                frames::store(slot, hash, id);
            }
            Some(slot.1)
        };
        interpreter::read(capture).flatten().unwrap_or(native)
    }
}

/// Finds or defines the stack that mixes `frames` with `native`. It keeps as many as fit in `python_words`, whose
/// last word is for [`TRUNCATED`].
#[inline(never)]
fn define(
    mut reader: Reader<'_>,
    mut resolve: impl FnMut(RawFrame, &mut Reader<'_>) -> Option<u64>,
    mut placer: Placer<'_, impl Iterator<Item = NativeFrame>>,
    frames: &[RawFrame],
    native: StackId,
    python_words: &mut [u64],
    mixed_words: &mut [u64],
) -> Option<StackId> {
    let depth = python_words.len() - 1;
    let mut count = 0;
    let mut mixed_count = 1;
    for &frame in frames {
        if count <= depth
            && let Some(word) = resolve(frame, &mut reader)
        {
            python_words[count] = if count < depth { word } else { TRUNCATED };
            count += 1;
        }
        if let Some(evaluation) = placer.after(reader.memory, frame, count.min(depth)) {
            *mixed_words.get_mut(mixed_count)? = evaluation.to_word();
            mixed_count += 1;
        }
    }
    if count == 0 {
        return Some(native);
    }
    mixed_words[0] = MixedStack::first_word(native, PYTHON.intern(Kind::PythonStack, &python_words[..count])?);
    MIXED_AND_NATIVE.intern(Kind::MixedStack, &mixed_words[..mixed_count]).map(StackId)
}
