//! Keeps the calling thread's Python frames from one event to the next, and reads only those anew that have changed.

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
    /// A bit for each of the innermost 64 that the trace has, if it is the outermost of a call of the evaluation loop.
    entries: u64,
    /// How many of them the trace has.
    kept: u16,
    /// How many levels there are up to the last one with which such a call begins.
    to_entry: u16,
    /// How many calls have begun since the last frame that the trace has.
    open: u16,
    /// How many earlier calls have no frame that the trace has.
    empty: u16,
}

/// The calls of the evaluation loop that run a stack's frames, in short.
#[derive(Clone, Copy)]
pub struct Calls {
    /// How many calls within the innermost frame have no frame yet, or none left.
    pub open: u32,
    /// A bit for the outermost frame of each other call.
    pub entries: u64,
}

/// A call of the evaluation loop.
#[derive(Clone, Copy)]
pub struct Call {
    /// The address of its first frame.
    pub frame: usize,
    level: usize,
    /// The index of its outermost frame in the stack, if it has any there.
    pub outermost: Option<usize>,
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
        let below = usize::from(self.sums[level].kept).checked_sub(wanted)?;
        let mut bottom = (level + 1).saturating_sub(wanted.max(1));
        while bottom > 0 && usize::from(self.sums[bottom - 1].kept) > below {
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
        self.words.keep_only(MAX_LEVELS - usize::from(sums.kept)..MAX_LEVELS);
        for (level, &Newcomer { frame, word, is_entry }) in (shared..).zip(self.newcomers[..new].iter().rev()) {
            sums.hash = mix(sums.hash.wrapping_add(is_entry.into()), word);
            sums.to_entry = if is_entry { level as u16 + 1 } else { sums.to_entry };
            sums.open += u16::from(is_entry);
            if word != 0 {
                sums.entries = sums.entries << 1 | u64::from(sums.open > 0);
                sums.empty += std::mem::take(&mut sums.open).saturating_sub(1);
                sums.kept += 1;
                self.words.words[MAX_LEVELS - usize::from(sums.kept)] = word;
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

    /// The calls that run the innermost `depth` frames, if they can be told in short.
    #[inline(always)]
    pub fn calls_in_short(&self, depth: usize) -> Option<Calls> {
        let Sums { entries, kept, open, empty, .. } = self.top();
        let bits = depth.min(kept.into()) as u32;
        (bits <= u64::BITS && empty == 0)
            .then(|| Calls { open: open.into(), entries: entries & !u64::MAX.unbounded_shl(bits) })
    }

    /// The address of the frame that the innermost call of the loop begins with, or 0.
    #[inline(always)]
    pub fn innermost_entry(&self) -> usize {
        self.frames[..self.top().to_entry.into()].last().map_or(0, |frame| frame.address)
    }

    /// The innermost `depth` frames, as the trace has them.
    #[inline(always)]
    pub fn words(&mut self, depth: usize) -> Window<'_> {
        let all = usize::from(self.top().kept);
        self.words.window(MAX_LEVELS - all, all.min(depth), all > depth)
    }

    /// The calls of the loop that lie within the innermost `depth` frames, from the innermost.
    #[inline(always)]
    pub fn calls(&mut self, depth: usize) -> EachCall<'_> {
        let top = self.top();
        EachCall { kept: top.kept, inside: top, depth, trail: self }
    }
}

pub struct EachCall<'a> {
    trail: &'a mut Trail,
    depth: usize,
    kept: u16,
    /// Up to the frame before those of the last call.
    inside: Sums,
}

impl EachCall<'_> {
    /// Where a call was last found among the native frames.
    #[inline(always)]
    pub fn hint(&mut self, call: Call) -> &mut u16 {
        &mut self.trail.places[call.level]
    }
}

impl Iterator for EachCall<'_> {
    type Item = Call;

    #[inline(always)]
    fn next(&mut self) -> Option<Call> {
        let level = usize::from(self.inside.to_entry).checked_sub(1)?;
        let outside = self.trail.sums[..level].last().copied().unwrap_or_default();
        let frames = Some(usize::from(self.kept - outside.kept)).filter(|&frames| frames <= self.depth)?;
        let outermost = (outside.kept < self.inside.kept).then(|| frames - 1);
        self.inside = outside;
        Some(Call { frame: self.trail.frames[level].address, level, outermost })
    }
}
