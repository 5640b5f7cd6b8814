//! Captures the call stack that a hook was entered from.
//!
//! Unwinding is a pure function of the stack words that it reads. The `cache` keeps those words for stacks that the
//! thread has had before, and checking them is a row of independent loads. A stack that it lacks is walked, with the rules
//! that the `store` has for each address, and then given an ID there.

mod cache;
mod store;

use hook::Registers;
use trace::record::{MAX_STACK_DEPTH, Owner, StackId};

use self::cache::StackCache;
use self::store::{Rule, generation};
pub use self::store::{forget_code, forget_stacks, intern};
use super::own_stack::Reader;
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
        frame.caller(if is_wild { Step::ENTRY } else { Rule::at(frame.address).step() }, &mut read)
    });
    // Signal frames could lead round in circles.
    all.take(1 << 24)
}

/// A thread's working cachery for unwinding. All zeros is a valid one.
#[repr(C)]
pub struct Unwinder {
    cache: StackCache,
    frames: [u64; MAX_STACK_DEPTH],
}

impl Unwinder {
    /// The stack that `registers` lead to, cut at `depth` frames.
    #[inline(always)]
    pub fn capture(&mut self, registers: Registers, start: Start, depth: usize) -> Stack {
        // SAFETY: the cache asks only for words that an earlier walk found on this thread's own stack, which stays mapped.
        let read = |address: usize| Some(unsafe { (address as *const usize).read_volatile() });
        match self.cache.look_up(registers, generation(), true, read) {
            Ok(stack) => stack,
            Err(key) => self.capture_slowly(registers, start, depth, key),
        }
    }

    /// Captures a stack that is new, or is not the thread's own. `key` is where it belongs if it is the thread's own.
    #[inline(never)]
    fn capture_slowly(&mut self, registers: Registers, start: Start, depth: usize, mut key: cache::Key) -> Stack {
        let Self { cache, frames } = self;
        let mut reader = Reader::from_frame(registers.frame_pointer_slot);
        let is_own_stack = reader.is_on_own_stack();
        if !is_own_stack {
            match cache.look_up(registers, generation(), false, |address| reader.read(address)) {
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
        // The bound also ends a walk that goes round in circles through frames that are not kept.
        for index in 0..2 * MAX_STACK_DEPTH {
            let rule = Rule::at(frame.address);
            let is_wrapper = index == 0 && start == Start::Site && matches!(rule.owner(), Owner::Libc | Owner::Loader);
            if !is_wrapper && !rule.is_agent() {
                caller = caller.or((!rule.is_interposer()).then(|| rule.owner()));
                frames[count] = frame.address as u64;
                count += 1;
                if count >= depth && caller.is_some() || count == MAX_STACK_DEPTH {
                    break;
                }
            }
            let Some(next) = frame.caller(rule.step(), &mut read) else { break };
            frame = next;
        }
        let frames = &frames[..count.min(depth)];
        let stack = Stack { id: intern(frames), caller: caller.unwrap_or(Owner::Program) };
        if stack.id != StackId(0) || frames.is_empty() {
            draft.commit(stack);
        }
        stack
    }

    /// Empties the cache: its entries are of another thread's stack, or a capture that was cut short has left it half changed.
    pub fn forget_stacks(&mut self) {
        self.cache.invalidate();
    }
}
