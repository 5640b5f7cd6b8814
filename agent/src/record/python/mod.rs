//! Adds the calling thread's Python frames to its call stack.
//!
//! The thread reads its own `frames` from the `interpreter`'s `memory`, by that version's `layout`, as far as they differ from
//! its `trail`. Each is resolved to its `code` and one of its `lines`. A hash of them, and the native stack's ID, usually lead
//! to a stack that is known. Otherwise the stack is defined in the trace.

mod code;
mod frames;
mod interpreter;
mod layout;
mod lines;
mod memory;
mod trail;

use trace::python::MixedStack;
use trace::record::{Kind, MAX_STACK_DEPTH, StackId};

use self::code::Reader;
use self::frames::Resolved;
pub use self::frames::{NativeFrames, Placer};
pub(super) use self::interpreter::after_fork;
pub use self::interpreter::{
    Getter, Interpreter, Subinterpreters, before_unmap, is_asking, is_finalizing, is_present, loaded_module, unload,
};
pub use self::layout::Layout;
use self::memory::Memory;
use self::trail::Trail;
use super::frame_list::Window;
use super::stack_ids::{self, Definitions, Ring};
use crate::sys::lock::Held;
use crate::sys::word_map::mix;

/// Few enough to stay in the CPU's nearest cache.
const CACHE_SLOTS: usize = 256;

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
    trail: Trail,
    /// The operands of the record that defines a mixed stack.
    mixed_words: [u64; 1 + MAX_STACK_DEPTH],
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

    /// The stack that has the frames which were just read among those of `native`. `native_frames` gives the frames of that one.
    #[inline(always)]
    pub fn mix_with<N: NativeFrames>(
        &mut self,
        native: StackId,
        placer: Placer,
        depth: usize,
        definitions: &mut Definitions,
        native_frames: impl FnOnce() -> N,
    ) -> StackId {
        let Some(python) = self.trail.hash() else { return native };
        let whose = u64::from(definitions.owner()) << 32 | u64::from(native.0);
        let hash = mix(python.wrapping_add(stack_ids::generation()), whose);
        let slot = hash as usize % CACHE_SLOTS;
        if self.cache[slot].0 != hash {
            let Some(id) = self.intern(native, placer, depth, definitions, native_frames) else { return native };
            frames::store(&mut self.cache[slot], hash, id);
        }
        self.cache[slot].1
    }

    /// Finds or defines that stack.
    #[inline(never)]
    fn intern<N: NativeFrames>(
        &mut self,
        native: StackId,
        mut placer: Placer,
        depth: usize,
        definitions: &mut Definitions,
        native_frames: impl FnOnce() -> N,
    ) -> Option<StackId> {
        let Self { memory, trail, mixed_words, .. } = self;
        let python_hash = stack_ids::hash_of(Kind::PythonStack, &trail.words(depth));
        // This hash needs neither the Python stack's number nor the frames' places, so its entry is fetched while those are found.
        let early_hash = trail.entries(depth).map(|entries| stack_ids::hash(&[native.0.into(), entries], python_hash));
        let mut native_frames = native_frames();
        let place = |frame, hint: &mut u16| placer.next(memory, &mut native_frames, frame, hint);
        let count = 1 + trail.evaluations(depth, &mut mixed_words[1..], place);
        let hash =
            early_hash.unwrap_or_else(|| stack_ids::hash(&mixed_words[1..count], mix(python_hash, native.0.into())));
        let ring = match definitions.find(hash) {
            Ok(number) => return Some(StackId(number)),
            Err(ring) => ring,
        };
        let python = match ring {
            Ring::Own => definitions.intern(Kind::PythonStack, trail.words(depth), python_hash),
            Ring::First => definitions.define(Kind::PythonStack, trail.words(depth), python_hash, ring),
        };
        mixed_words[0] = MixedStack::first_word(native, python?);
        let mut bases = Default::default();
        definitions
            .define(Kind::MixedStack, Window::whole(&mixed_words[..count], false, &mut bases), hash, ring)
            .map(StackId)
    }
}
