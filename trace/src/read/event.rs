//! An event as readers see it.

use crate::message::{Message, Module};
use crate::record::{CallId, Head, Kind, Mapping, StackId};

/// Something that happened.
#[derive(Debug)]
pub struct Event<'a> {
    /// Which of the trace's images it happened in.
    pub image: usize,
    /// In which thread.
    pub tid: u32,
    /// When, since the trace began.
    pub time_ns: u64,
    /// What it was.
    pub what: What<'a>,
}

/// The kinds of event. [`Kind`] says what each means.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum What<'a> {
    Alloc {
        call: CallId,
        address: u64,
        size: u64,
        stack: StackId,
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
    Stack {
        id: StackId,
        frames: &'a [u64],
    },
    Load(&'a Module),
    Unload(&'a Module),
    /// The image has no more events.
    End,
}

/// A record, understood.
pub enum Parsed<'a> {
    Thread(u32),
    Event(What<'a>),
    Message { tid: u32, message: Box<Message> },
}

/// Understands a record, unless it is damaged.
#[inline(always)]
pub fn parse(head: Head, operands: &[u64]) -> Option<Parsed<'_>> {
    let (call, stack) = (head.call(), StackId(head.reference()));
    Some(Parsed::Event(match (head.kind()?, operands) {
        (Kind::Alloc, &[address, size]) => What::Alloc { call, address, size, stack },
        (Kind::Free, &[address]) => What::Free { call, address },
        (Kind::AllocFailed, &[_, size]) => What::AllocFailed { call, size, stack },
        (Kind::Map, &[address, size]) => {
            What::Map { call, address, size, stack, mapping: Mapping::from_detail(head.detail()) }
        }
        (Kind::Unmap, &[address, size]) => What::Unmap { call, address, size, stays_mapped: false },
        (Kind::Discard, &[address, size]) => What::Unmap { call, address, size, stays_mapped: true },
        (Kind::Protect, &[address, size]) => What::Protect { call, address, size, prot: head.detail() as u8 },
        (Kind::Stack, frames) => What::Stack { id: stack, frames },
        (Kind::Thread, _) => return Some(Parsed::Thread(head.reference())),
        (Kind::Message, words) => {
            return Some(Parsed::Message { tid: head.reference(), message: Box::new(Message::from_words(words)?) });
        }
        _ => return None,
    }))
}

/// Splits the first record off `words`: its head, stamp and operands.
#[inline(always)]
pub fn split_record<'a>(words: &mut &'a [u64]) -> Option<(Head, u64, &'a [u64])> {
    let head = Head(*words.first()?);
    let record = words.split_off(..head.words())?;
    Some((head, record[1], &record[2..]))
}
