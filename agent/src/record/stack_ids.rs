//! Gives each distinct stack a number, and defines it in the trace the first time.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use trace::edit::Edit;
use trace::record::{CallId, Kind};

use super::ProcessRecorder;
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::number_table::NumberTable;
use crate::sys::word_map::mix;

/// The stacks that events refer to.
pub static MIXED_AND_NATIVE: Numbering = Numbering(Guarded::new(0));
/// The Python stacks that mixed ones refer to.
pub static PYTHON: Numbering = Numbering(Guarded::new(0));

/// Each stack's number, by a 64-bit hash of its record and the generation. Among a million stacks, the chance that any two
/// are taken for one is 3 in 100 million.
static NUMBERS: NumberTable = NumberTable::new();
/// Makes the numbers of places differ in all their bits.
const PLACE_STEP: u64 = 0xd6e8_feb8_6659_fd93;
static GENERATION: AtomicU64 = AtomicU64::new(1);

/// Changes whenever a stack's number may no longer be used: in a new image, or when its addresses may mean other code.
#[inline(always)]
pub fn generation() -> u64 {
    GENERATION.load(Acquire)
}

/// Has every stack defined anew when it next occurs.
pub fn forget_stacks() {
    GENERATION.fetch_add(1, Release);
}

/// A stack that the next one can be written as an edit of.
struct Base {
    kind: Kind,
    generation: u64,
    number: u32,
    frames: Vec<u64>,
    /// How many edits lead to it.
    edits: u32,
}

/// Damage to a trace costs at most this many further stacks of a thread.
const MAX_EDITS: u32 = 256;
static BASES: Guarded<[Option<Base>; 32]> = Guarded::new([const { None }; _]);

/// Records a stack, as an edit if it is much like the last one of the same thread. Fails if the record is lost.
fn write_definition(held: Held<'_>, kind: Kind, number: u32, frames: &[u64]) -> Option<()> {
    let mut recorder = ProcessRecorder::get(held)?;
    if kind == Kind::MixedStack {
        return recorder.push_list(kind, CallId(0), number, frames).then_some(());
    }
    let mut bases = BASES.borrow_mut(held);
    // Each thread collects each kind of frames in a buffer of its own.
    let index = mix(frames.as_ptr() as u64, 0) as usize % bases.len();
    let usable = |base: &Base| base.kind == kind && base.generation == generation() && base.edits < MAX_EDITS;
    let base = bases[index].take().filter(usable);
    let edit = base.as_ref().map(|base| Edit::between(base.number, &base.frames, frames));
    let (mut words, edits) = base.map_or((Vec::new(), 0), |base| (base.frames, base.edits + 1));
    let edit = edit.filter(|edit| edit.shared() > 1);
    words.clear();
    let is_written = match edit {
        Some(edit) => {
            words.extend(edit.operands(frames));
            recorder.push_list(Kind::StackEdit, CallId(index as u8), number, &words)
        }
        None => recorder.push_list(kind, CallId(index as u8), number, frames),
    };
    frames.clone_into(&mut words);
    let edits = if edit.is_some() { edits } else { 0 };
    is_written.then(|| bases[index] = Some(Base { kind, generation: generation(), number, frames: words, edits }))
}

/// The last number that was given out.
pub struct Numbering(Guarded<u32>);

impl Numbering {
    /// The number of the stack that a record with these operands defines, unless that record was lost.
    pub fn intern(&'static self, kind: Kind, operands: &[u64]) -> Option<u32> {
        // Each word is mixed with its place, so that no multiplication waits for the one before.
        let placed = operands.iter().zip(1..).map(|(&word, place): (_, u64)| mix(word, place.wrapping_mul(PLACE_STEP)));
        let hash = mix(placed.fold(0, u64::wrapping_add), mix(generation(), kind as u64));
        let known = || NUMBERS.get(hash);
        let define = |held: Held<'_>| {
            let mut last = self.0.borrow_mut(held);
            let number = last.checked_add(1)?;
            // The definition is in the ring before any other thread can learn the number.
            write_definition(held, kind, number, operands)?;
            *last = number;
            NUMBERS.insert(held, hash, number);
            Some(number)
        };
        known().or_else(|| lock::with(|held| known().or_else(|| define(held)))?)
    }
}
