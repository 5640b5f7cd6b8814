//! Gives each stack a number, and defines it in the trace the first time. A stack may get several numbers before one stays.
//!
//! The thread that first has a stack defines it in its own ring, which needs no lock. Only that thread may use the number,
//! since a reader may have the other rings and not yet that one. So a second thread defines the stack again, in the first ring and
//! for all.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use trace::record::{CallId, Head, Kind, MAX_STACK_DEPTH};

use super::ProcessRecorder;
use super::frame_list::Window;
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::number_table::NumberTable;
use crate::sys::word_map::mix;

/// The last numbers that were given to a stack that events refer to, to a Python stack that mixed ones refer to, and to an owner.
static LAST_MIXED_OR_NATIVE: AtomicU32 = AtomicU32::new(0);
static LAST_PYTHON: AtomicU32 = AtomicU32::new(0);
static LAST_OWNER: AtomicU32 = AtomicU32::new(0);

/// Each stack's owner in the high half and its number in the low, by a 64-bit hash of its record and the generation. Among
/// a million stacks, the chance that any two are taken for one is 3 in 100 million.
static NUMBERS: NumberTable = NumberTable::new();
/// The most stacks in a row that are defined without a search for their number.
const MAX_SKIPPED: u8 = 31;
/// The owner of the numbers that any thread may use.
const ALL: u32 = 0;
/// Makes the numbers of places differ in all their bits.
const PLACE_STEP: u64 = 0xd6e8_feb8_6659_fd93;
static GENERATION: AtomicU64 = AtomicU64::new(1);

/// Those of a stack's record, with room for the word that says that it is cut, or that begins a mixed stack.
const MAX_OPERANDS: usize = MAX_STACK_DEPTH + 1;
/// By the call in their heads, the latest stacks in the first ring that can be edited, each with its generation. An owner has two calls.
static SHARED_BASES: Guarded<[(u64, u32); 32]> = Guarded::new([(0, 0); _]);

/// Changes whenever a stack's number may no longer be used: in a new image, or when its addresses may mean other code.
#[inline(always)]
pub fn generation() -> u64 {
    GENERATION.load(Acquire)
}

/// Has every stack defined anew when it next occurs.
pub fn forget_stacks() {
    GENERATION.fetch_add(1, Release);
}

#[inline(always)]
pub fn hash_of(kind: Kind, window: &Window<'_>) -> u64 {
    // Each pair of words is mixed with its place, so that no multiplication waits for the one before.
    let (pairs, rest) = window.frames.as_chunks();
    let mut sum = mix(rest.first().copied().unwrap_or(0), window.frames.len() as u64);
    let mut place = 0u64;
    for &[one, other] in pairs {
        place = place.wrapping_add(PLACE_STEP);
        sum = sum.rotate_left(1).wrapping_add(mix(one.wrapping_add(place), other ^ place));
    }
    mix(sum, mix(generation(), 2 * kind as u64 + u64::from(window.is_truncated)))
}

/// Where a stack is defined, as an index into its list's bases.
enum Ring {
    Own,
    First,
}

#[inline(always)]
fn next_number(kind: Kind) -> Option<u32> {
    let last = if kind == Kind::PythonStack { &LAST_PYTHON } else { &LAST_MIXED_OR_NATIVE };
    last.fetch_update(Relaxed, Relaxed, |last| last.checked_add(1)).ok().map(|last| last + 1)
}

/// A number for a stack that any thread may use, unless its record was lost. It is `owner` that asks.
#[cold]
pub fn share(kind: Kind, mut window: Window<'_>, hash: u64, owner: u32) -> Option<u32> {
    let known = || NUMBERS.get(hash).and_then(|entry| u32::try_from(entry).ok());
    let mut define = |held: Held<'_>| {
        let mut recorder = ProcessRecorder::get(held)?;
        let number = next_number(kind)?;
        let mut bases = SHARED_BASES.borrow_mut(held);
        let call = (2 * owner as usize + usize::from(kind == Kind::PythonStack)) % bases.len();
        let last = if bases[call].0 == generation() { bases[call].1 } else { 0 };
        let mut operands = vec![0; window.frames.len() + 1];
        let (count, is_edit) = window.encode(Ring::First as usize, last, number, &mut operands);
        // The definition is in the ring before any other thread can learn the number.
        let written = if is_edit { Kind::StackEdit } else { kind };
        recorder.push_list(written, CallId(call as u8), number, &operands[..count]).then_some(())?;
        if kind != Kind::MixedStack {
            bases[call] = (generation(), number);
        }
        NUMBERS.make_room(held);
        NUMBERS.set(hash, number.into());
        Some(number)
    };
    known().or_else(|| lock::with(|held| known().or_else(|| define(held)))?)
}

/// Decides when to search for a stack's number. All zeros is one that searches.
///
/// A search misses the CPU's caches, and takes longer than a definition. So while searches fail, as they do when a program
/// starts, ever more stacks are defined without one, and get no entry. Each failure does add an entry, which bounds the repeats.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Backoff {
    /// How many are still to be skipped, and how many will be after the next failure.
    left: u8,
    next: u8,
}

impl Backoff {
    #[inline(always)]
    fn skips(&mut self) -> bool {
        self.left.checked_sub(1).map(|left| self.left = left).is_some()
    }

    #[inline(always)]
    fn note(&mut self, has_found: bool) {
        *self =
            if has_found { Self::default() } else { Self { left: self.next, next: MAX_SKIPPED.min(self.next + 1) } };
    }
}

/// The stacks that one recorder defines in its own ring. All zeros is a valid one.
#[repr(C)]
pub struct Definitions {
    /// Marks its entries among the numbers. 0 until it needs one.
    owner: u32,
    /// How many of the `words` are records that wait to be pushed. A capture makes at most one of each kind.
    waiting: usize,
    /// The numbers of the latest native stack in the ring, and of the latest Python stack.
    bases: [u32; 2],
    /// For native, Python and mixed stacks.
    backoffs: [Backoff; 3],
    words: [u64; 3 * (2 + MAX_OPERANDS)],
}

impl Definitions {
    /// Gives up its numbers, and the records that are waiting.
    pub fn disown(&mut self) {
        self.owner = ALL;
        self.waiting = 0;
        self.bases = [0; 2];
        self.backoffs = Default::default();
    }

    /// Changes whenever it has given up its numbers.
    #[inline(always)]
    pub fn owner(&mut self) -> u32 {
        while self.owner == ALL {
            self.owner = LAST_OWNER.fetch_add(1, Relaxed).wrapping_add(1);
        }
        self.owner
    }

    /// Gives a stack a number in the thread's own ring, unless there are none left.
    #[inline(always)]
    fn define(&mut self, kind: Kind, mut window: Window<'_>) -> Option<u32> {
        let number = next_number(kind)?;
        let call = u8::from(kind == Kind::PythonStack);
        let base = &mut self.bases[usize::from(call)];
        let last = if kind == Kind::MixedStack { 0 } else { std::mem::replace(base, number) };
        let record = &mut self.words[self.waiting..];
        let (count, is_edit) = window.encode(Ring::Own as usize, last, number, &mut record[2..]);
        record[0] = Head::new(if is_edit { Kind::StackEdit } else { kind }, CallId(call), count as u16, number).0;
        self.waiting += 2 + count;
        Some(number)
    }

    /// The number of a stack, which is defined if need be. There is none if its record was lost.
    #[inline(always)]
    pub fn intern(&mut self, kind: Kind, window: Window<'_>) -> Option<u32> {
        let backoff = &mut self.backoffs[usize::from(kind != Kind::Stack) + usize::from(kind == Kind::MixedStack)];
        let hash = (!backoff.skips()).then(|| hash_of(kind, &window));
        if let Some(hash) = hash {
            let entry = NUMBERS.get(hash);
            backoff.note(entry.is_some());
            if let Some(entry) = entry {
                let is_usable = [ALL, self.owner()].contains(&((entry >> 32) as u32));
                return if is_usable { Some(entry as u32) } else { share(kind, window, hash, self.owner()) };
            }
        }
        let number = self.define(kind, window)?;
        if let Some(hash) = hash {
            if NUMBERS.is_full() {
                lock::with(|held| NUMBERS.make_room(held));
            }
            NUMBERS.set(hash, u64::from(self.owner()) << 32 | u64::from(number));
        }
        Some(number)
    }

    #[inline(always)]
    pub fn waiting_words(&self) -> usize {
        self.waiting
    }

    /// Has `push` record those that are waiting, with a stamp. Returns whether it has.
    #[inline(always)]
    pub fn flush(&mut self, stamp: u64, push: impl FnOnce(&[u64]) -> bool) -> bool {
        let records = &mut self.words[..std::mem::take(&mut self.waiting)];
        let mut start = 0;
        while let Some([head, place, ..]) = records.get_mut(start..) {
            *place = stamp;
            start += Head(*head).words();
        }
        push(records)
    }
}
