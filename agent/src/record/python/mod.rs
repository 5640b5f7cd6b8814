//! Adds the calling thread's Python frames to its call stack.
//!
//! The thread reads its own `frames` from the `interpreter`'s `memory`, by that version's `layout`, as far as they differ from
//! its `trail`. Each is resolved to its `code` and one of its `lines`. A hash of them, and the native stack's ID, usually lead
//! to a stack that is known. Otherwise the stack is defined in the trace, with the `placement` of its frames among the native ones.

mod code;
mod frames;
mod interpreter;
mod layout;
mod lines;
mod memory;
mod placement;
mod trail;

use trace::python::MixedStack;
use trace::record::{Kind, MAX_STACK_DEPTH, StackId};

use self::code::Reader;
use self::frames::Resolved;
pub(super) use self::interpreter::after_fork;
pub use self::interpreter::{
    Getter, Interpreter, Subinterpreters, before_unmap, is_asking, is_finalizing, is_present, loaded_module, unload,
};
pub use self::layout::Layout;
use self::memory::Memory;
use self::placement::Places;
pub use self::placement::{NativeFrames, Placer};
use self::trail::Trail;
use super::frame_list::Window;
use super::stack_ids::{self, Definitions};
use crate::sys::lock::Held;
use crate::sys::word_map::mix;

const CACHE_SLOTS: usize = 2048;

/// Has call stacks include this interpreter's frames from now on.
pub fn follow(held: Held<'_>, interpreter: Interpreter) {
    code::forget_unless_watched(held, &interpreter.layout);
    interpreter::set(interpreter);
}

/// What is kept with a native stack. All zeros is nothing yet.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Memo {
    places: Places,
    /// The trail's hash when the stack last had Python frames, and the stack that those made of it.
    latest: [u64; 2],
}

/// A thread's working memory for Python's frames. All zeros is a valid one.
#[repr(C)]
pub struct PythonUnwinder {
    memory: Memory,
    /// Recent stacks, each with the 64-bit hash of all that it was made from.
    cache: [(u64, StackId); CACHE_SLOTS],
    /// The same for the numbers of Python stacks.
    numbers: [(u64, u32); CACHE_SLOTS],
    resolved: Resolved,
    trail: Trail,
    /// The operands of the record that defines a mixed stack.
    mixed_words: [u64; 1 + 2 * MAX_STACK_DEPTH.div_ceil(64)],
}

impl PythonUnwinder {
    /// Forgets the frames, which are another thread's or half changed.
    pub fn invalidate(&mut self) {
        self.trail.invalidate();
    }

    /// Reads up to `depth` of the thread's frames. If it has any, the result is what [`Self::mix_with`] needs.
    #[inline(never)]
    pub fn read(&mut self, depth: usize) -> Option<Placer> {
        let Self { memory, resolved, trail, .. } = self;
        let read = |interpreter: &'static Interpreter| {
            if !interpreter.hears_of_unmaps {
                memory.forget_pages();
            }
            let layout = &interpreter.layout;
            let state = Some(interpreter.thread_state(memory)).filter(|&state| state != 0)?;
            let innermost = frames::innermost(layout, memory, state)?;
            let conditions = mix(stack_ids::generation().wrapping_add(memory.round() as u64), code::generation());
            trail.update(&mut Reader { layout, memory }, resolved, innermost, depth, conditions);
            Some(Placer::new(interpreter, memory, state))
        };
        interpreter::read(read).flatten()
    }

    /// The stack that has the frames which were just read among those of `native`. `native_frames` gives the frames of that one,
    /// and `memo` is kept with it.
    #[inline(always)]
    pub fn mix_with<N: NativeFrames>(
        &mut self,
        native: StackId,
        memo: &mut Memo,
        placer: Placer,
        depth: usize,
        definitions: &mut Definitions,
        native_frames: impl FnOnce() -> N,
    ) -> StackId {
        let Some(of_trail) = self.trail.hash() else { return native };
        if memo.latest[0] == of_trail {
            return StackId(memo.latest[1] as u32);
        }
        let whose = u64::from(definitions.owner()) << 32 | depth as u64;
        let frames = mix(of_trail.wrapping_add(stack_ids::generation()), whose);
        let hash = mix(frames, native.0.into());
        let slot = hash as usize % CACHE_SLOTS;
        if self.cache[slot].0 != hash {
            let Some(python) = self.python_number(frames, depth, definitions) else { return native };
            let pair = MixedStack::first_word(native, python);
            let Some(id) = self.intern(pair, &mut memo.places, placer, depth, definitions, native_frames) else {
                return native;
            };
            frames::store(&mut self.cache[slot], hash, id);
        }
        let id = self.cache[slot].1;
        memo.latest = [of_trail, id.0.into()];
        id
    }

    /// Finds or defines the Python stack, for which `hash` stands.
    #[inline(never)]
    fn python_number(&mut self, hash: u64, depth: usize, definitions: &mut Definitions) -> Option<u32> {
        let slot = &mut self.numbers[hash as usize % CACHE_SLOTS];
        if slot.0 != hash {
            frames::store(slot, hash, definitions.intern(Kind::PythonStack, self.trail.words(depth))?);
        }
        Some(slot.1)
    }

    /// Finds or defines the mixed stack whose first operand is `pair`.
    #[inline(never)]
    fn intern<N: NativeFrames>(
        &mut self,
        pair: u64,
        places: &mut Places,
        placer: Placer,
        depth: usize,
        definitions: &mut Definitions,
        native_frames: impl FnOnce() -> N,
    ) -> Option<StackId> {
        let Self { memory, trail, mixed_words, .. } = self;
        mixed_words[0] = pair;
        let evaluations = mixed_words[1..].as_chunks_mut().0;
        let count = match placer.recall(trail, depth, *places) {
            Some(words) => {
                evaluations[0] = words;
                1
            }
            None => placer.place(memory, native_frames(), trail, depth, places, evaluations).len(),
        };
        let mut bases = Default::default();
        let window = Window::whole(&mixed_words[..1 + 2 * count], false, &mut bases);
        definitions.intern(Kind::MixedStack, window).map(StackId)
    }
}
