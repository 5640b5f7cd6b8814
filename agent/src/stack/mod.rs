//! Names the call stack that a hook was entered from.
//!
//! Unwinding is a pure function of the stack words that it reads. The `memo` keeps those words for
//! stacks that the lane has seen, and checking them is a row of independent loads. A stack that it
//! lacks is walked, with the steps that the `store` has for each address, and then numbered there.

mod memo;
mod store;

use hook::Registers;
use trace::record::{MAX_STACK_DEPTH, Owner, StackId};

use self::memo::Memo;
use self::store::{Rule, generation};
pub use self::store::{Store, name};
use crate::arch::{Frame, Step, plain};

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

/// Whether the code before a return address was made at run time.
pub fn is_generated(return_address: usize) -> bool {
    !Rule::at(return_address.wrapping_sub(1)).is_in_module()
}

/// Whose code is at an address.
pub fn owner_of(address: usize) -> Owner {
    Rule::at(address).owner()
}

/// Whether the agent's code is at an address.
pub fn is_agents(address: usize) -> bool {
    Rule::at(address).is_agent()
}

/// Every frame that `registers` lead to, the agent's too. This needs no lane, and remembers no stack.
pub fn frames(registers: Registers) -> impl Iterator<Item = Frame> {
    frames_from(Frame::of(registers))
}

/// The same from a frame on.
pub fn frames_from(first: Frame) -> impl Iterator<Item = Frame> {
    let mut readable_page = 0;
    let mut read = move |address: usize| {
        (address.is_multiple_of(8) && (address >> 12 == readable_page || hook::is_readable(address))).then_some(())?;
        readable_page = address >> 12;
        // SAFETY: the word is aligned and readable.
        (readable_page != 0).then(|| plain(unsafe { std::ptr::read_volatile(address as *const usize) }))
    };
    let all = std::iter::successors(Some(first), move |frame| {
        // A call through a wild pointer has not begun a frame.
        let is_wild = frame.address == first.address && !hook::is_readable(first.address);
        frame.caller(if is_wild { Step::ENTRY } else { Rule::at(frame.address).step() }, &mut read)
    });
    // Signal frames could lead round in circles.
    all.take(1 << 24)
}

/// A lane's working memory for unwinding. All zeros is a valid one.
#[repr(C)]
pub struct Unwinder {
    /// Pages that are known to be readable, each in the place that its number picks.
    readable_pages: [usize; 64],
    memo: Memo,
    frames: [u64; MAX_STACK_DEPTH],
}

impl Unwinder {
    /// The stack that `registers` lead to, cut at `depth` frames.
    #[inline(always)]
    pub fn capture(&mut self, registers: Registers, start: Start, depth: usize) -> Stack {
        // SAFETY: the registers are those of a call that is under way on this thread.
        match unsafe { self.memo.recall(registers, generation()) } {
            Ok(stack) => stack,
            Err(key) => self.walk(registers, start, depth, key),
        }
    }

    #[inline(never)]
    fn walk(&mut self, registers: Registers, start: Start, depth: usize, key: memo::Key) -> Stack {
        let Self { readable_pages, memo, frames } = self;
        let mut draft = memo.draft(registers, key);
        // Unwind tables can be wrong, and a coroutine's stack ends without saying so.
        let mut read = |address: usize| {
            let page = address >> 12;
            let known = &mut readable_pages[page % 64];
            if !address.is_multiple_of(8) || page == 0 || *known != page && !hook::is_readable(address) {
                draft.spoil();
                return None;
            }
            *known = page;
            // SAFETY: the word is aligned and readable.
            Some(draft.note(address, plain(unsafe { std::ptr::read_volatile(address as *const usize) })))
        };
        let (mut frame, mut count, mut caller) = (Frame::of(registers), 0, None);
        // The bound also ends a walk that goes round in circles through frames that are not kept.
        for index in 0..2 * MAX_STACK_DEPTH {
            let rule = Rule::at(frame.address);
            let is_wrapper = index == 0 && start == Start::Site && matches!(rule.owner(), Owner::Libc | Owner::Loader);
            if !is_wrapper && !rule.is_agent() {
                caller = caller.or((!rule.is_go_between()).then(|| rule.owner()));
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
        let stack = Stack { id: store::name(frames), caller: caller.unwrap_or(Owner::Program) };
        if stack.id != StackId(0) || frames.is_empty() {
            draft.keep(stack);
        }
        stack
    }

    /// Prepares it for another thread's stack.
    pub fn forget_pages(&mut self) {
        self.readable_pages = [0; _];
    }

    /// Recovers it from a capture that was cut short.
    pub fn forget_walks(&mut self) {
        self.memo.expire();
    }
}
