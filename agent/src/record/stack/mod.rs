//! Captures the call stack that a hook was entered from.
//!
//! Unwinding is a pure function of the stack words that it reads. The `cache` keeps those words for stacks that the
//! thread has had before, and checking them is a row of independent loads. A stack that it lacks is walked as far as it differs
//! from the thread's `trail`, with the rules that the `store` has for each address, and then given an ID. A rule comes from the
//! unwind `tables`, or else follows the frame pointer. The few that do not fit in a word are left to the `interpreter`.

mod cache;
mod interpreter;
mod store;
mod tables;
mod trail;

use std::ops::Range;

use hook::Registers;
use trace::record::{Kind, MAX_STACK_DEPTH, Owner, StackId};

use self::cache::{Hit, Key, StackCache};
use self::store::{RecentRules, Rule};
pub use self::store::{forget_all_code, forget_code};
use self::trail::Trail;
use super::frame_list::Window;
use super::own_stack::Reader;
use super::python::{self, Memo, NativeFrames, Placer, PythonUnwinder};
use super::stack_ids::{self, Definitions, generation};
use crate::sys::arch::{Frame, Step, strip_signature};

/// A call stack.
#[derive(Clone, Copy)]
pub struct Stack {
    pub id: StackId,
    /// Whose code its first frame is in, not counting libraries that only pass the call on.
    pub caller: Owner,
}

/// What the first frame is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// The caller of a hooked function.
    Caller,
    /// A system call. If it is libc's or the loader's, the stack starts at the caller of that wrapper.
    Site,
}

impl Start {
    /// Whether a stack has the frame with this rule, which is the walk's `index`th.
    #[inline(always)]
    fn keeps(self, index: usize, rule: Rule) -> bool {
        let is_wrapper = index == 0 && self == Self::Site && matches!(rule.owner(), Owner::Libc | Owner::Loader);
        !is_wrapper && !rule.is_agent() && rule.is_code()
    }
}

/// The frame that called `frame`.
#[inline(always)]
fn caller_of(frame: Frame, step: Step, mut read: impl FnMut(usize) -> Option<usize>) -> Option<Frame> {
    if step == Step::BY_TABLE { interpreter::caller(frame, &mut read) } else { frame.caller(step, read) }
}

/// Whether a thread starts in the frame at this address.
pub fn is_outermost(address: usize) -> bool {
    Rule::at(address).step() == Step::OUTERMOST
}

/// The ID of the stack with these frames. The first time, the stack is defined in the trace. This needs no recorder.
pub fn intern(frames: &[u64], is_truncated: bool) -> StackId {
    let mut bases = Default::default();
    let window = Window::whole(frames, is_truncated, &mut bases);
    let hash = stack_ids::hash_of(Kind::Stack, &window);
    StackId(if frames.is_empty() { 0 } else { stack_ids::share(Kind::Stack, window, hash, 0).unwrap_or(0) })
}

/// Native frames as a walk comes to them: each one's index, its address, and its part of the stack.
struct Walked<I>(I);

impl<I: Iterator<Item = (usize, (usize, Range<usize>))>> NativeFrames for Walked<I> {
    fn find(&mut self, test: impl Fn(usize, Range<usize>) -> bool) -> Option<usize> {
        self.0.find_map(|(index, (address, memory))| test(address, memory).then_some(index))
    }
}

/// The frames from `first` on that a stack has, each with its part of the stack's memory.
fn native_frames(rules: &mut RecentRules, first: Frame) -> impl Iterator<Item = (usize, Range<usize>)> {
    let mut reader = Reader::wary();
    let generation = generation();
    let mut next = Some(first);
    let step = move |index: usize| {
        let frame = next?;
        let rule = rules.at(frame.address, generation);
        next = caller_of(frame, rule.step(), |address| reader.read(address).map(strip_signature));
        let memory = frame.stack_pointer()..next.unwrap_or(frame).stack_pointer();
        Some(Start::Caller.keeps(index, rule).then_some((frame.address, memory)))
    };
    (0..2 * MAX_STACK_DEPTH).map_while(step).flatten()
}

/// Whether the call before a return address is in generated code: in no module, or embedded in one.
pub fn is_generated(return_address: usize) -> bool {
    !Rule::at(return_address.wrapping_sub(1)).is_compiled()
}

/// Whose code is at an address.
pub fn owner_of(address: usize) -> Owner {
    Rule::at(address).owner()
}

/// Whether the agent's code is at an address.
pub fn is_agents(address: usize) -> bool {
    Rule::at(address).is_agent()
}

/// Every frame that `registers` lead to, the agent's too. This needs no recorder, and caches no stack.
pub fn frames(registers: Registers) -> impl Iterator<Item = Frame> {
    frames_from(Frame::of(registers))
}

/// Every frame from `first` outwards, the agent's too.
pub fn frames_from(first: Frame) -> impl Iterator<Item = Frame> {
    let mut reader = Reader::wary();
    let mut read = move |address: usize| reader.read(address).map(strip_signature);
    let all = std::iter::successors(Some(first), move |frame| {
        // A call through a wild pointer has not begun a frame.
        let is_wild = frame.address == first.address && !hook::is_readable(first.address);
        let step = if is_wild { Step::ENTRY } else { Rule::at(frame.address).step() };
        caller_of(*frame, step, &mut read).filter(|caller| {
            // A signal may have come at a wild address. Anywhere else, that is where the walk has gone astray.
            Rule::at(caller.address).is_code() || Step::of_kernel(frame.address).is_some()
        })
    });
    // Signal frames could lead round in circles.
    all.take(1 << 24)
}

/// A thread's working memory for unwinding. All zeros is a valid one.
#[repr(C)]
pub struct Unwinder {
    cache: StackCache,
    rules: RecentRules,
    /// Those that a capture has made must be recorded before its event.
    pub(super) definitions: Definitions,
    python: PythonUnwinder,
    trail: Trail,
}

impl Unwinder {
    /// The stack that `registers` lead to, with at most `depth` native frames and as many of Python's.
    #[inline(always)]
    pub(super) fn capture(&mut self, registers: Registers, start: Start, depth: usize) -> Stack {
        // SAFETY: the cache asks only for words that an earlier walk found on this thread's own stack, which stays mapped.
        let read = |address: usize| Some(unsafe { (address as *const usize).read_volatile() });
        match self.cache.look_up(registers, generation(), true, read) {
            Ok(hit) if python::is_present() => self.add_python_to_cached(hit, registers, start, depth),
            Ok(hit) => hit.stack,
            Err(key) => self.capture_slowly(registers, start, depth, key),
        }
    }

    #[inline(always)]
    fn read_python(&mut self, depth: usize) -> Option<Placer> {
        (python::is_present() && depth > 0).then(|| self.python.read(depth))?
    }

    /// Adds any Python frames to a stack that was found without a walk.
    #[inline(never)]
    fn add_python_to_cached(&mut self, hit: Hit, registers: Registers, start: Start, depth: usize) -> Stack {
        let native = hit.stack;
        let Some(placer) = self.read_python(depth) else { return native };
        let Self { cache, rules, trail, definitions, python } = self;
        let frames = move || {
            let trail = trail;
            trail.walk(rules, generation(), registers, start, depth);
            trail.frames(rules, generation(), registers, depth)
        };
        Stack { id: python.mix_with(native.id, cache.memo(hit), placer, depth, definitions, frames), ..native }
    }

    /// Adds the calling thread's Python frames to `native`, the stack that a signal has interrupted at `first`. A run of
    /// frames at one address is one frame of that.
    pub(super) fn add_python_frames(&mut self, native: StackId, first: Frame, depth: usize) -> StackId {
        let Some(placer) = self.read_python(depth) else { return native };
        let mut last_address = 0;
        let is_new = move |&(address, _): &(usize, _)| std::mem::replace(&mut last_address, address) != address;
        let frames = native_frames(&mut self.rules, first).filter(is_new).take(depth);
        let frames = || Walked(frames.enumerate());
        self.python.mix_with(native, &mut Memo::default(), placer, depth, &mut self.definitions, frames)
    }

    /// Captures a stack that is new, or is not the thread's own. `key` is where it belongs if it is the thread's own.
    #[inline(never)]
    fn capture_slowly(&mut self, registers: Registers, start: Start, depth: usize, mut key: Key) -> Stack {
        let generation = generation();
        let mut reader = Reader::from_frame(registers.frame_pointer_slot);
        let is_own_stack = reader.is_on_own_stack();
        if !is_own_stack {
            match self.cache.look_up(registers, generation, false, |address| reader.read(address)) {
                Ok(hit) => return self.add_python_to_cached(hit, registers, start, depth),
                Err(other) => key = other,
            }
        }
        let walk = self.trail.walk(&mut self.rules, generation, registers, start, depth);
        let placer = self.read_python(depth);
        let Self { cache, rules, trail, definitions, python } = self;
        let window = trail.addresses(depth, walk.is_whole);
        let number = if window.frames.is_empty() { Some(0) } else { definitions.intern(Kind::Stack, window) };
        let native = Stack { id: StackId(number.unwrap_or(0)), caller: walk.caller };
        let mut memo = Memo::default();
        let frames = || trail.frames(rules, generation, registers, depth);
        let mixed = placer.map(|placer| python.mix_with(native.id, &mut memo, placer, depth, definitions, frames));
        if number.is_some() && walk.is_repeatable {
            cache.insert(registers, is_own_stack, key, trail.checks(), native, memo);
        }
        Stack { id: mixed.unwrap_or(native.id), ..native }
    }

    /// Forgets all that it knows: that is of another thread's stack, or a capture was cut short, or a definition is lost.
    pub(super) fn forget_stacks(&mut self) {
        self.cache.invalidate();
        self.rules.invalidate();
        self.trail.invalidate();
        self.python.invalidate();
        self.definitions.disown();
    }
}
