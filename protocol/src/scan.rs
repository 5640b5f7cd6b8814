//! How a process asks its launcher for a scan of its memory.
//!
//! The thread that exits puts the address of a [`Request`] in the image's [`Turnstile`](trace::live::Turnstile), and sleeps
//! until the launcher has cleared that.

/// Room for the registers that a function must preserve, on any architecture.
pub const SAVED_REGISTERS: usize = 20;

/// What a scan is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The program is about to tear its data down, so this is the time to find what holds its memory.
    Holders = 1,
    /// Its last destructor has run.
    Verdict = 2,
}

/// Where the program was when it began to exit. What lies below that on its stack is dead.
#[derive(Clone, Copy, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Caller {
    /// 0 if none of this is known, and the thread has to be stopped and looked at like any other.
    pub stack_pointer: usize,
    pub thread_pointer: usize,
    pub registers: [usize; SAVED_REGISTERS],
}

/// What the launcher reads from the process's memory.
#[derive(Clone, Copy, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Request {
    /// A [`Stage`].
    pub stage: usize,
    pub caller: Caller,
}

impl Request {
    /// Its size.
    pub const WORDS: usize = size_of::<Self>() / size_of::<usize>();

    /// The request that these words of memory are.
    pub fn from_words(words: [u64; Self::WORDS]) -> Self {
        let [stage, stack_pointer, thread_pointer, registers @ ..] = words.map(|word| word as usize);
        Self { stage, caller: Caller { stack_pointer, thread_pointer, registers } }
    }
}
