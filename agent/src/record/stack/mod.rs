//! Captures the call stack that a hook was entered from.
//!
//! Unwinding is a pure function of the stack words that it reads. The `cache` keeps those words for stacks that the
//! thread has had before, and checking them is a row of independent loads. A stack that it lacks is walked, with the rules
//! that the `store` has for each address, and then given an ID. A rule comes from the unwind `tables`, or else follows the
//! frame pointer. The few that do not fit in a word are left to the `interpreter`.

mod cache;
mod interpreter;
mod store;
mod tables;

use hook::Registers;
use trace::record::{Kind, MAX_STACK_DEPTH, Owner, StackId, TRUNCATED};

use self::cache::StackCache;
pub use self::store::forget_code;
use self::store::{RecentRules, Rule};
use super::own_stack::Reader;
use super::python::{self, NativeFrame, PythonUnwinder};
use super::stack_ids::{MIXED_AND_NATIVE, generation};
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

/// The ID of the stack with these frames. The first time, the stack is defined in the trace.
pub fn intern(frames: &[u64]) -> StackId {
    StackId(if frames.is_empty() { 0 } else { MIXED_AND_NATIVE.intern(Kind::Stack, frames).unwrap_or(0) })
}

/// The frames that a stack has, each with its part of the stack's memory.
fn native_frames(
    rules: &mut RecentRules,
    first: Frame,
    mut reader: Reader,
    start: Start,
) -> impl Iterator<Item = NativeFrame> {
    let generation = generation();
    let mut next = Some(first);
    let step = move |index: usize| {
        let frame = next?;
        let rule = rules.at(frame.address, generation);
        next = caller_of(frame, rule.step(), |address| reader.read(address).map(strip_signature));
        let memory = frame.stack_pointer()..next.unwrap_or(frame).stack_pointer();
        Some(start.keeps(index, rule).then_some(NativeFrame { address: frame.address, memory }))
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
    /// With room for [`TRUNCATED`].
    frames: [u64; MAX_STACK_DEPTH + 1],
    python: PythonUnwinder,
}

impl Unwinder {
    /// The stack that `registers` lead to, with at most `depth` native frames and as many of Python's.
    #[inline(always)]
    pub fn capture(&mut self, registers: Registers, start: Start, depth: usize) -> Stack {
        // SAFETY: the cache asks only for words that an earlier walk found on this thread's own stack, which stays mapped.
        let read = |address: usize| Some(unsafe { (address as *const usize).read_volatile() });
        let native = match self.cache.look_up(registers, generation(), true, read) {
            Ok(stack) => stack,
            Err(key) => self.capture_slowly(registers, start, depth, key),
        };
        if python::is_present() && depth > 0 {
            let rules = &mut self.rules;
            let id = self.python.capture(native.id, depth, move || {
                let reader = Reader::from_frame(registers.frame_pointer_slot);
                native_frames(rules, Frame::of(registers), reader, start).take(depth)
            });
            return Stack { id, ..native };
        }
        native
    }

    /// Adds the calling thread's Python frames to `native`, the stack that a signal has interrupted at `first`. A run of
    /// frames at one address is one frame of that.
    pub fn add_python_frames(&mut self, native: StackId, first: Frame, depth: usize) -> StackId {
        let mut last_address = 0;
        let is_new = move |frame: &NativeFrame| std::mem::replace(&mut last_address, frame.address) != frame.address;
        let frames = native_frames(&mut self.rules, first, Reader::wary(), Start::Caller).filter(is_new).take(depth);
        if python::is_present() { self.python.capture(native, depth, || frames) } else { native }
    }

    /// Captures a stack that is new, or is not the thread's own. `key` is where it belongs if it is the thread's own.
    #[inline(never)]
    fn capture_slowly(&mut self, registers: Registers, start: Start, depth: usize, mut key: cache::Key) -> Stack {
        let Self { cache, rules, frames, .. } = self;
        let generation = generation();
        let mut reader = Reader::from_frame(registers.frame_pointer_slot);
        let is_own_stack = reader.is_on_own_stack();
        if !is_own_stack {
            match cache.look_up(registers, generation, false, |address| reader.read(address)) {
                Ok(stack) => return stack,
                Err(other) => key = other,
            }
        }
        let mut draft = cache.draft(registers, is_own_stack, key);
        // Unwind tables can be wrong, and a coroutine's stack ends without saying so.
        let mut read = |address: usize| {
            let word = reader.read(address);
            if word.is_none() || is_own_stack && !reader.trusts(address) {
                draft.discard();
            }
            Some(draft.note(address, strip_signature(word?)))
        };
        let mut frame = Frame::of(registers);
        let mut count = 0;
        let mut caller = None;
        let mut is_whole = false;
        // The bound also ends a walk that goes round in circles through frames that are not kept.
        for index in 0..2 * MAX_STACK_DEPTH {
            let rule = rules.at(frame.address, generation);
            is_whole = rule.step() == Step::OUTERMOST;
            if start.keeps(index, rule) {
                caller = caller.or((!rule.is_interposer()).then(|| rule.owner()));
                frames[count] = frame.address as u64;
                count += 1;
                if count >= depth && caller.is_some() || count == MAX_STACK_DEPTH {
                    break;
                }
            }
            let Some(next) = caller_of(frame, rule.step(), &mut read) else { break };
            frame = next;
        }
        let kept = count.min(depth);
        let is_truncated = kept > 0 && (!is_whole || count > depth);
        frames[kept] = TRUNCATED;
        let frames = &frames[..kept + usize::from(is_truncated)];
        let stack = Stack { id: intern(frames), caller: caller.unwrap_or(Owner::Program) };
        if stack.id != StackId(0) || frames.is_empty() {
            draft.commit(stack);
        }
        stack
    }

    /// Empties the cache: its entries are of another thread's stack, or a capture that was cut short has left it half changed.
    pub fn forget_stacks(&mut self) {
        self.cache.invalidate();
        self.rules.invalidate();
    }
}
