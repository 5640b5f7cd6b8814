//! An event as readers see it.

use crate::gpu::Memory;
use crate::message::{Code, Crash, Function, Hooked, Message, Module, ThreadName, Unhooked};
use crate::python::MixedStack;
use crate::record::{CallId, Head, Kind, Mapping, StackId};
use crate::residency::Residency;
use crate::scan::{Clue, Scan};
use crate::values::Values;

/// Something that happened.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    /// Which of the trace's images it happened in.
    pub image: usize,
    /// The thread that it happened in.
    pub tid: u32,
    /// A small number for that thread, which no other thread of the trace has.
    pub track: usize,
    /// When, since the trace began.
    pub time_ns: u64,
    /// What happened.
    pub what: What<'a>,
}

/// The kinds of event. [`Kind`] says what each means.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum What<'a> {
    Alloc {
        call: CallId,
        address: u64,
        size: u64,
        stack: StackId,
        /// How many more words than `size` the program may use, in an image that wants a scan.
        slack_words: u16,
    },
    Free {
        call: CallId,
        address: u64,
    },
    AllocFailed {
        call: CallId,
        size: u64,
        stack: StackId,
    },
    Map {
        call: CallId,
        address: u64,
        size: u64,
        stack: StackId,
        mapping: Mapping,
    },
    Unmap {
        call: CallId,
        address: u64,
        size: u64,
        stays_mapped: bool,
    },
    Protect {
        call: CallId,
        address: u64,
        size: u64,
        prot: u8,
    },
    Gpu {
        /// `GpuAlloc`, `GpuFree` or `GpuFailed`.
        kind: Kind,
        call: CallId,
        memory: Operands<'a>,
        stack: StackId,
    },
    PythonAlloc {
        call: CallId,
        address: u64,
        size: u64,
        stack: StackId,
    },
    PythonFree {
        call: CallId,
        address: u64,
    },
    Tensor {
        /// `TensorAlloc`, `TensorFree` or `TensorFailed`.
        kind: Kind,
        call: CallId,
        /// The words of a [`Storage`](crate::tensor::Storage).
        storage: &'a [u64; 4],
        stack: StackId,
    },
    Stack {
        id: StackId,
        frames: &'a [u64],
    },
    PythonStack {
        number: u32,
        /// Each is the word of a [`Frame`](crate::python::Frame).
        frames: &'a [u64],
    },
    FrameAddress(u64),
    MixedStack {
        id: StackId,
        stack: MixedStack<'a>,
    },
    Code(&'a Code),
    Remark(&'a str),
    Load(&'a Module),
    Unload(&'a Module),
    PerfMap(&'a Module),
    ThreadName(&'a ThreadName),
    /// A call is now the innermost of its thread. With `Leave`, this is always properly nested.
    Enter {
        callee: &'a Callee,
        /// Whether it began earlier, and had been suspended.
        resumed: bool,
        /// With the callee, this tells which suspended call is resumed. 0 for a region.
        stack_pointer: u64,
        arguments: Option<&'a Values<'a>>,
    },
    /// The innermost call is no longer on its thread.
    Leave {
        callee: &'a Callee,
        how: Leaving,
        stack_pointer: u64,
        result: Option<&'a Values<'a>>,
    },
    /// The innermost call has been off the CPU for this many nanoseconds, up to about now. With 0 it only says that the
    /// image records such times.
    OffCpu(u64),
    /// The nanoseconds that tracing adds to each of the image's calls.
    CallCost(u32),
    Hooked(&'a Hooked),
    Unhooked(&'a Unhooked),
    Crash(&'a Crash),
    /// A reading of the process's RSS.
    Residency(&'a Residency),
    Clue(&'a Clue),
    Scan(&'a Scan),
    /// The image has no more events.
    End,
}

/// A GPU event's [`Memory`], unread, so that it does not make every event larger.
#[derive(Clone, Copy, Debug)]
pub struct Operands<'a>(&'a [u64]);

impl Operands<'_> {
    /// Decodes the operands.
    pub fn get(self) -> Memory {
        Memory::from_words(self.0).expect("`parse` has checked them")
    }
}

/// A function that the trace has calls of.
#[derive(Debug)]
pub struct Callee {
    /// A small number, which is the same in every image.
    pub index: usize,
    /// Its name and module.
    pub function: Function,
}

/// Why a call leaves its thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaving {
    /// It has returned, or has jumped to another function.
    Returned,
    /// An exception or a `longjmp` has passed it, or its coroutine was dropped.
    Unwound,
    /// It will be resumed: its thread has gone to another stack.
    Suspended,
    /// It was still open when its image ended.
    Ended,
}

/// An entry or exit, as it was recorded.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Mark<'a> {
    pub number: u32,
    pub stack_pointer: u64,
    /// None for an entry.
    pub exit: Option<Leaving>,
    /// The words of its arguments, or of its result.
    pub values: &'a [u64],
}

/// A decoded record.
#[allow(missing_docs)]
pub enum Parsed<'a> {
    Thread(u32),
    Call(Mark<'a>),
    Event(What<'a>),
    /// The operands of a `Stack`, a `PythonStack` or a `StackEdit`.
    Stack(Kind, &'a [u64]),
    Message {
        tid: u32,
        message: Box<Message>,
    },
}

/// Decodes a record, unless it is damaged.
#[inline(always)]
pub fn parse(head: Head, operands: &[u64]) -> Option<Parsed<'_>> {
    let call = head.call();
    let stack = StackId(head.reference());
    Some(Parsed::Event(match (head.kind()?, operands) {
        (Kind::Alloc, &[address, size]) => What::Alloc { call, address, size, stack, slack_words: head.detail() },
        (Kind::Free, &[address]) => What::Free { call, address },
        (kind @ (Kind::Enter | Kind::Exit), &[stack_pointer]) => {
            let how = if head.detail() == 0 { Leaving::Returned } else { Leaving::Unwound };
            let exit = (kind == Kind::Exit).then_some(how);
            return Some(Parsed::Call(Mark { number: head.reference(), stack_pointer, exit, values: &[] }));
        }
        (
            kind @ (Kind::EnterWithWord | Kind::ExitWithWord | Kind::EnterWithWords | Kind::ExitWithWords),
            &[stack_pointer, ref values @ ..],
        ) => {
            let exit = matches!(kind, Kind::ExitWithWord | Kind::ExitWithWords).then_some(Leaving::Returned);
            return Some(Parsed::Call(Mark { number: head.reference(), stack_pointer, exit, values }));
        }
        (Kind::OffCpu, &[nanoseconds]) => What::OffCpu(nanoseconds),
        (Kind::PythonAlloc, &[address, size]) => What::PythonAlloc { call, address, size, stack },
        (Kind::PythonFree, &[address]) => What::PythonFree { call, address },
        (Kind::AllocFailed, &[_, size]) => What::AllocFailed { call, size, stack },
        (Kind::Map, &[address, size]) => {
            What::Map { call, address, size, stack, mapping: Mapping::from_detail(head.detail()) }
        }
        (Kind::Unmap, &[address, size]) => What::Unmap { call, address, size, stays_mapped: false },
        (Kind::Discard, &[address, size]) => What::Unmap { call, address, size, stays_mapped: true },
        (Kind::Protect, &[address, size]) => What::Protect { call, address, size, prot: head.detail() as u8 },
        (kind @ (Kind::GpuAlloc | Kind::GpuFree | Kind::GpuFailed), words) => {
            What::Gpu { kind, call, memory: Memory::from_words(words).map(|_| Operands(words))?, stack }
        }
        (kind @ (Kind::TensorAlloc | Kind::TensorFree | Kind::TensorFailed), words) => {
            What::Tensor { kind, call, storage: words.first_chunk()?, stack }
        }
        (kind @ (Kind::Stack | Kind::PythonStack | Kind::StackEdit), words) => return Some(Parsed::Stack(kind, words)),
        (Kind::MixedStack, words) => What::MixedStack { id: stack, stack: MixedStack::from_words(words)? },
        (Kind::FrameAddress, &[address]) => What::FrameAddress(address),
        (Kind::Thread, _) => return Some(Parsed::Thread(head.reference())),
        (Kind::Message, words) => {
            return Some(Parsed::Message { tid: head.reference(), message: Box::new(Message::from_words(words)?) });
        }
        _ => return None,
    }))
}

impl Message {
    /// The message as an event, unless it is only for the reader's own use.
    pub(super) fn what(&self) -> Option<What<'_>> {
        Some(match self {
            Self::Load(module) => What::Load(module),
            Self::Unload(module) => What::Unload(module),
            Self::PerfMap(map) => What::PerfMap(map),
            Self::ThreadName(named) => What::ThreadName(named),
            Self::Hooked(hooked) => What::Hooked(hooked),
            Self::Unhooked(unhooked) => What::Unhooked(unhooked),
            Self::Crash(crash) => What::Crash(crash),
            Self::Code(code) => What::Code(code),
            Self::Remark(remark) => What::Remark(remark),
            Self::CallCost(nanoseconds) => What::CallCost(*nanoseconds),
            Self::Hint(hint) => What::Clue(hint.clue.as_ref()?),
            _ => return None,
        })
    }
}

/// The whole records at the end of `words`, which may start within a record. A boundary is recognised by trying each
/// word: only from a real one do known kinds, with stamps in order, lead to the very end.
pub fn last_records(words: &[u64]) -> Vec<Parsed<'_>> {
    let from = |start: usize| {
        let mut rest = &words[start..];
        let mut records = Vec::new();
        let mut last_stamp = 1;
        while !rest.is_empty() {
            let (head, stamp, operands) = split_record(&mut rest)?;
            records.push(
                parse(head, operands).filter(|_| stamp.saturating_add(1 << 20) >= last_stamp && stamp >> 20 != 0)?,
            );
            last_stamp = stamp;
        }
        Some(records)
    };
    (0..words.len()).find_map(from).unwrap_or_default()
}

/// Splits the first record off `words`: its head, stamp and operands.
#[inline(always)]
pub fn split_record<'a>(words: &mut &'a [u64]) -> Option<(Head, u64, &'a [u64])> {
    let head = Head(*words.first()?);
    let record = words.split_off(..head.words())?;
    Some((head, record[1], &record[2..]))
}
