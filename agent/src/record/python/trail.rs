//! Keeps the calling thread's Python frames from one event to the next, and reads only those anew that have changed.

use trace::python::Evaluation;
use trace::record::MAX_STACK_DEPTH;

use super::code::Reader;
use super::frames::{RawFrame, Resolved, Shape};
use crate::record::frame_list::{FrameList, Window};
use crate::sys::word_map::mix;

/// A walk that shares nothing goes this far past the depth, so that the next need not start afresh if some calls have returned.
const SPARE_FRAMES: usize = 16;
/// A frame that runs code may have a shim before it.
const MAX_LEVELS: usize = 2 * (MAX_STACK_DEPTH + 1 + SPARE_FRAMES);
const HINTS: usize = 512;

/// What the frames up to one add up to, from the outermost.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Sums {
    hash: u64,
    /// A bit for each that the trace has, from bit 1 on, if a call of the evaluation loop begins with it. Bit 0 is for one to come.
    entries: u64,
    /// How many of them the trace has.
    kept: usize,
    /// How many levels there are up to the last one with which such a call begins.
    to_entry: usize,
}

/// A frame that is new.
#[derive(Clone, Copy)]
#[repr(C)]
struct Newcomer {
    frame: RawFrame,
    /// The frame as the trace has it, or 0.
    word: u64,
    is_entry: bool,
}

/// A thread's frames at its latest event. All zeros is none.
#[repr(C)]
pub struct Trail {
    /// Stands for all that they were read under.
    conditions: u64,
    count: usize,
    /// By a hash of a frame's address, the level at which it may be.
    hints: [u16; HINTS],
    /// By level, from the outermost. Only those within the depth are up to date.
    frames: [RawFrame; MAX_LEVELS],
    sums: [Sums; MAX_LEVELS],
    /// Where each one's call of the loop was last found among the native frames.
    places: [u16; MAX_LEVELS],
    newcomers: [Newcomer; MAX_LEVELS],
    /// Those that the trace has. The outermost is the last.
    words: FrameList<MAX_LEVELS>,
}

#[inline(always)]
fn hint_of(address: usize) -> usize {
    address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - HINTS.ilog2())
}

impl Trail {
    pub fn invalidate(&mut self) {
        self.count = 0;
    }

    /// The outermost level that is needed for `wanted` frames of the trace's, from `level` outwards.
    #[inline(always)]
    fn bottom(&self, level: usize, wanted: usize) -> Option<usize> {
        let below = self.sums[level].kept.checked_sub(wanted)?;
        let mut bottom = (level + 1).saturating_sub(wanted.max(1));
        while bottom > 0 && self.sums[bottom - 1].kept > below {
            bottom -= 1;
        }
        Some(bottom)
    }

    /// Whether the frames outside `level`, which is as it was, are so too, as far as the `wanted` ones from it on go. If
    /// not, it fails with the level below which they still may be.
    #[inline(always)]
    fn verify(&self, shape: Shape, level: usize, wanted: usize) -> Result<(), usize> {
        let is_whole = self.frames[0].previous == 0;
        let bottom = self.bottom(level, wanted).or(is_whole.then_some(0)).ok_or(0usize)?;
        // SAFETY: a frame that is as it was leads to the last of them, and all were readable under the same conditions.
        let changed = unsafe { RawFrame::last_changed(&self.frames[bottom..level], shape) };
        changed.map_or(Ok(()), |changed| Err(bottom + changed))
    }

    /// Comes up to date, as far as `depth` frames go and whether there are more. `innermost` is the address of the first.
    /// `conditions` must change whenever an address may have come to mean other code or no memory, and in a new image.
    #[inline(always)]
    pub fn update(
        &mut self,
        reader: &mut Reader<'_>,
        resolved: &mut Resolved,
        innermost: usize,
        depth: usize,
        conditions: u64,
    ) {
        let shape = Shape::of(reader.layout);
        let is_current = std::mem::replace(&mut self.conditions, conditions) == conditions;
        // The levels below this may be as they were.
        let mut unchanged = std::mem::take(&mut self.count) * usize::from(is_current);
        let mut shared = 0;
        let mut new = 0;
        let mut kept = 0;
        let mut address = innermost;
        while address != 0
            && kept <= depth + SPARE_FRAMES
            && new < MAX_LEVELS
            && let Some(structure) = reader.memory.structure(address, shape.bytes)
        {
            let frame = RawFrame::read(address, structure, shape);
            let level = usize::from(self.hints[hint_of(address)]);
            if level < unchanged && self.frames[level] == frame && level + new < MAX_LEVELS {
                match self.verify(shape, level, (depth + 1).saturating_sub(kept)) {
                    Ok(()) => {
                        shared = level + 1;
                        break;
                    }
                    Err(below) => unchanged = below,
                }
            }
            let is_shim = shape.is_shim(structure);
            let word = if is_shim { 0 } else { resolved.word(frame, reader).unwrap_or(0) };
            self.newcomers[new] = Newcomer { frame, word, is_entry: is_shim || shape.is_entry(structure) };
            new += 1;
            kept += usize::from(word != 0);
            address = frame.previous;
        }
        let mut sums = self.sums[..shared].last().copied().unwrap_or_default();
        self.words.keep_only(MAX_LEVELS - sums.kept..MAX_LEVELS);
        for (level, &Newcomer { frame, word, is_entry }) in (shared..).zip(self.newcomers[..new].iter().rev()) {
            sums.hash = mix(sums.hash.wrapping_add(is_entry.into()), word);
            sums.to_entry = if is_entry { level + 1 } else { sums.to_entry };
            sums.entries |= u64::from(is_entry);
            if word != 0 {
                sums.entries <<= 1;
                sums.kept += 1;
                self.words.words[MAX_LEVELS - sums.kept] = word;
            }
            self.frames[level] = frame;
            self.sums[level] = sums;
            self.hints[hint_of(frame.address)] = level as u16;
        }
        self.count = shared + new;
    }

    #[inline(always)]
    fn top(&self) -> Sums {
        self.sums[..self.count].last().copied().unwrap_or_default()
    }

    /// Stands for its frames and for how they are run, unless it has none. Equal stacks that are cut can have different ones.
    #[inline(always)]
    pub fn hash(&self) -> Option<u64> {
        Some(self.top()).filter(|top| top.kept > 0).map(|top| top.hash)
    }

    /// Says which of the frames that bear on the [evaluations](Self::evaluations) begin a call of the loop, if a word can.
    #[inline(always)]
    pub fn entries(&self, depth: usize) -> Option<u64> {
        let Sums { entries, kept, .. } = self.top();
        let bits = 1 + kept.min(depth + 1) as u32;
        (bits <= u64::BITS).then(|| entries & !u64::MAX.unbounded_shl(bits))
    }

    /// The innermost `depth` frames, as the trace has them.
    #[inline(always)]
    pub fn words(&mut self, depth: usize) -> Window<'_> {
        let all = self.top().kept;
        self.words.window(MAX_LEVELS - all, all.min(depth), all > depth)
    }

    /// Writes an [`Evaluation`] for each call of the loop that `place` finds, innermost first, and returns how many there are.
    /// That gets the address of the call's first frame and a hint of its own, and returns the index of the native frame.
    #[inline(always)]
    pub fn evaluations(
        &mut self,
        depth: usize,
        out: &mut [u64],
        mut place: impl FnMut(usize, &mut u16) -> Option<usize>,
    ) -> usize {
        let top = self.top();
        let mut outside = top;
        let mut count = 0;
        while let Some((level, word)) = outside.to_entry.checked_sub(1).zip(out.get_mut(count))
            && top.kept - self.sums[level].kept <= depth
            && let Some(native_index) = place(self.frames[level].address, &mut self.places[level])
        {
            outside = self.sums[..level].last().copied().unwrap_or_default();
            let python_frames = depth.min(top.kept - outside.kept) as u32;
            *word = Evaluation { native_index: native_index as u32, python_frames }.to_word();
            count += 1;
        }
        count
    }
}
