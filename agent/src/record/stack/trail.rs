//! Walks a stack as far as it differs from the one before.
//!
//! A step depends only on its frame and on the words that it reads. So once a walk comes to a frame that the last one had, it
//! only compares the words that were read from there on. Those are independent loads, where each step waits for the one before.

use std::ops::Range;

use hook::Registers;
use trace::record::{MAX_STACK_DEPTH, Owner};

use super::store::RecentRules;
use super::{Start, caller_of};
use crate::record::frame_list::{FrameList, Window};
use crate::record::own_stack::Reader;
use crate::record::python::NativeFrames;
use crate::sys::arch::{Frame, Step, strip_signature};

/// The bound also ends a walk that goes round in circles through frames that are not kept.
const MAX_LEVELS: usize = 2 * MAX_STACK_DEPTH;
/// A walk that shares nothing starts at this index of each array, which leaves room for inner frames to come.
const MIDDLE: usize = 512;
const SLOTS: usize = 2 * MIDDLE + MAX_LEVELS;

/// A word that a walk has read.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Check {
    pub address: usize,
    pub value: usize,
}

/// A frame that a walk has come to.
#[derive(Clone, Copy)]
#[repr(C)]
struct Level {
    frame: Frame,
    /// The index of the first word that the step to its caller reads, and that of its address if that is kept.
    check: u16,
    kept: u16,
}

/// Indices into the three arrays of a [`Path`].
#[derive(Clone, Copy)]
#[repr(C)]
struct Cursor {
    level: usize,
    check: usize,
    kept: usize,
}

/// A walk's frames, the words that it has read and the addresses that it has kept, each from the innermost.
#[repr(C)]
struct Path {
    levels: [Level; SLOTS],
    checks: [Check; SLOTS],
    addresses: FrameList<SLOTS>,
}

/// A thread's latest walk. All zeros is none.
#[repr(C)]
pub struct Trail {
    /// The generation of its rules, or 0 if the next walk cannot build on it.
    generation: u64,
    /// Which of the `paths` it is on. The next walk begins on the other.
    side: usize,
    /// Where it begins, and where it ends: at its last level, and after its last check and address.
    first: Cursor,
    last: Cursor,
    /// The last level that is left of any walk. Those after `last` may be out of date.
    outermost: usize,
    paths: [Path; 2],
}

/// What a walk has found, besides its frames.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub caller: Owner,
    /// Whether it has reached the thread's start.
    pub is_whole: bool,
    /// Whether its checks are all that it depends on, and can be read again as they were.
    pub is_repeatable: bool,
}

impl Path {
    #[inline(always)]
    fn cursor(&self, level: usize) -> Cursor {
        Cursor { level, check: self.levels[level].check.into(), kept: self.levels[level].kept.into() }
    }

    /// The level from `from` on at which `wanted` more addresses are kept, or else the `outermost`. If a word on the way there has
    /// changed, it fails with the first level that does not depend on that word.
    ///
    /// # Safety
    ///
    /// The checks must be of the calling thread's own stack.
    #[inline(always)]
    unsafe fn verify(&self, from: Cursor, wanted: usize, outermost: usize) -> Result<usize, usize> {
        let mut level = outermost.min(from.level + wanted - 1);
        while level < outermost && usize::from(self.levels[level + 1].kept) < from.kept + wanted {
            level += 1;
        }
        let checks = &self.checks[from.check..self.levels[level].check.into()];
        // SAFETY: the thread's own stack stays mapped.
        let read = |check: &Check| strip_signature(unsafe { (check.address as *const usize).read_volatile() });
        let differs = |check: &Check| read(check) != check.value;
        let (blocks, rest) = checks.as_chunks::<4>();
        let equal = 4 * blocks.iter().take_while(|block| !block.iter().any(differs)).count();
        let unsure = if equal == checks.len() - rest.len() { rest } else { &checks[equal..] };
        let Some(changed) = unsure.iter().position(differs) else { return Ok(level) };
        let is_before = |level: &Level| usize::from(level.check) <= from.check + equal + changed;
        Err(from.level + self.levels[from.level..level].iter().take_while(|level| is_before(level)).count())
    }

    /// Puts the walk on `inner` that ends at `end` in front of the level `at`. Returns where it begins now, if there is room.
    #[inline(always)]
    fn prepend(&mut self, at: Cursor, inner: &Self, end: Cursor) -> Option<Cursor> {
        let first = Cursor {
            level: at.level.checked_sub(end.level - MIDDLE)?,
            check: at.check.checked_sub(end.check - MIDDLE)?,
            kept: at.kept.checked_sub(end.kept - MIDDLE)?,
        };
        let moved = |index: u16, first: usize| index.wrapping_add(first.wrapping_sub(MIDDLE) as u16);
        for (place, level) in self.levels[first.level..].iter_mut().zip(&inner.levels[MIDDLE..end.level]) {
            *place = Level { check: moved(level.check, first.check), kept: moved(level.kept, first.kept), ..*level };
        }
        self.checks[first.check..at.check].copy_from_slice(&inner.checks[MIDDLE..end.check]);
        self.addresses.words[first.kept..at.kept].copy_from_slice(&inner.addresses.words[MIDDLE..end.kept]);
        self.addresses.keep_only(at.kept..SLOTS);
        (first.level.max(first.check).max(first.kept) < 2 * MIDDLE - 1).then_some(first)
    }
}

impl Trail {
    pub fn invalidate(&mut self) {
        self.generation = 0;
    }

    /// Walks the stack that `registers` lead to, until it has kept `depth` frames and knows the caller.
    #[inline(never)]
    pub fn walk(
        &mut self,
        rules: &mut RecentRules,
        generation: u64,
        registers: Registers,
        start: Start,
        depth: usize,
    ) -> Outcome {
        let mut reader = Reader::from_frame(registers.frame_pointer_slot);
        let is_own_stack = reader.is_on_own_stack();
        let is_current = std::mem::take(&mut self.generation) == generation;
        let [one, other] = &mut self.paths;
        let (mut path, old) = if self.side == 0 { (other, one) } else { (one, other) };
        let mut old = Some(old).filter(|_| is_own_stack && is_current);
        // The old level that the walk may come to next. The first may have been kept or not for being the first.
        let mut candidate = self.first.level + 1;
        self.side ^= 1;
        path.addresses.keep_only(0..0);
        let mut first = Cursor { level: MIDDLE, check: MIDDLE, kept: MIDDLE };
        let mut at = first;
        // The level of the old walk that this one has gone on from, and the last that is left of the old one.
        let mut resumed = None;
        let mut frame = Frame::of(registers);
        let mut caller = None;
        let mut is_whole;
        let mut is_repeatable = true;
        let mut is_by_steps = true;
        loop {
            if let Some(known) = old.as_mut().filter(|_| caller.is_some()) {
                let is_passed = |level: &Level| level.frame.stack_pointer() < frame.stack_pointer();
                while candidate <= self.outermost && is_passed(&known.levels[candidate]) {
                    candidate += 1;
                }
                if candidate <= self.outermost && known.levels[candidate].frame == frame {
                    let join = known.cursor(candidate);
                    // SAFETY: a walk is built on only if all its checks are of this thread's own stack.
                    match unsafe { known.verify(join, depth - (at.kept - first.kept), self.outermost) } {
                        Err(unaffected) => candidate = unaffected,
                        Ok(level) => {
                            if let Some((known, moved)) = old.take().and_then(|known| {
                                let moved = known.prepend(join, path, at)?;
                                Some((known, moved))
                            }) {
                                path = known;
                                self.side ^= 1;
                                first = moved;
                                at = path.cursor(level);
                                frame = path.levels[level].frame;
                                resumed = Some(level);
                            }
                        }
                    }
                }
            }
            path.levels[at.level] = Level { frame, check: at.check as u16, kept: at.kept as u16 };
            let rule = rules.at(frame.address, generation);
            is_whole = rule.step() == Step::OUTERMOST;
            if start.keeps(at.level - first.level, rule) {
                caller = caller.or((!rule.is_interposer()).then(|| rule.owner()));
                path.addresses.words[at.kept] = frame.address as u64;
                at.kept += 1;
                let count = at.kept - first.kept;
                if count >= depth && caller.is_some() || count == MAX_STACK_DEPTH {
                    break;
                }
            }
            if at.level - first.level + 1 >= MAX_LEVELS {
                break;
            }
            // Such a step may depend on where inner frames have saved a register.
            is_by_steps &= rule.step() != Step::BY_TABLE;
            if std::mem::take(&mut resumed).is_some() {
                path.addresses.keep_only(0..at.kept);
            }
            // Unwind tables can be wrong, and a coroutine's stack ends without saying so.
            let read = |address: usize| {
                let value = reader.read(address).map(strip_signature);
                match (path.checks.get_mut(at.check), value) {
                    (Some(check), Some(value)) if !is_own_stack || reader.trusts(address) => {
                        *check = Check { address, value };
                        at.check += 1;
                    }
                    _ => is_repeatable = false,
                }
                value
            };
            let Some(next) = caller_of(frame, rule.step(), read) else { break };
            frame = next;
            at.level += 1;
        }
        self.first = first;
        self.last = at;
        self.outermost = if resumed.is_some() { self.outermost } else { at.level };
        self.generation = if is_own_stack && is_repeatable && is_by_steps { generation } else { 0 };
        Outcome { caller: caller.unwrap_or(Owner::Program), is_whole, is_repeatable }
    }

    /// The words that the walk has read, in order.
    pub fn checks(&self) -> &[Check] {
        &self.paths[self.side].checks[self.first.check..self.last.check]
    }

    /// At most `depth` addresses of the walk.
    #[inline(always)]
    pub fn addresses(&mut self, depth: usize, is_whole: bool) -> Window<'_> {
        let count = self.last.kept - self.first.kept;
        self.paths[self.side].addresses.window(self.first.kept, count.min(depth), !is_whole || count > depth)
    }

    /// At most `depth` of the frames that the walk from `registers` has kept.
    #[inline(always)]
    pub fn frames(
        &self,
        rules: &mut RecentRules,
        generation: u64,
        registers: Registers,
        depth: usize,
    ) -> KeptFrames<'_> {
        let levels = &self.paths[self.side].levels[..=self.last.level];
        let frame = levels[self.last.level].frame;
        let mut reader = Reader::from_frame(registers.frame_pointer_slot);
        let step = rules.at(frame.address, generation).step();
        let outer = caller_of(frame, step, |address| reader.read(address).map(strip_signature)).unwrap_or(frame);
        let end = Level { frame: outer, check: 0, kept: self.last.kept as u16 };
        KeptFrames { levels, end, next: self.first.level, first_kept: self.first.kept, depth }
    }
}

/// The frames that a walk has kept.
pub struct KeptFrames<'a> {
    levels: &'a [Level],
    /// Stands for the level after those.
    end: Level,
    /// The level at which the next search begins.
    next: usize,
    first_kept: usize,
    depth: usize,
}

impl KeptFrames<'_> {
    /// The index of a level's frame, if that is kept and passes a test. The next search then begins after it.
    #[inline(always)]
    fn try_level(&mut self, level: usize, test: impl Fn(usize, Range<usize>) -> bool) -> Option<usize> {
        let own = self.levels.get(level)?;
        let outer = self.levels.get(level + 1).unwrap_or(&self.end);
        let index = usize::from(own.kept).wrapping_sub(self.first_kept);
        let passes = test(own.frame.address, own.frame.stack_pointer()..outer.frame.stack_pointer());
        (passes && own.kept != outer.kept && index < self.depth).then(|| {
            self.next = level + 1;
            index
        })
    }
}

impl NativeFrames for KeptFrames<'_> {
    #[inline(always)]
    fn find(&mut self, test: impl Fn(usize, Range<usize>) -> bool) -> Option<usize> {
        (self.next..self.levels.len()).find_map(|level| self.try_level(level, &test))
    }

    #[inline(always)]
    fn find_around(&mut self, address: usize, hint: &mut u16) -> Option<usize> {
        let has_it = |_, memory: Range<usize>| memory.contains(&address);
        let hinted = Some(usize::from(*hint)).filter(|&level| level >= self.next);
        let index = hinted.and_then(|level| self.try_level(level, has_it)).or_else(|| self.find(has_it))?;
        *hint = self.next as u16 - 1;
        Some(index)
    }
}
