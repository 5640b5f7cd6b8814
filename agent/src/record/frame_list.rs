//! A thread's frames as the trace has them. They stay in place while inner ones come and go, so what a stack shares with the last
//! one that was defined is known without comparing the two.

use std::ops::Range;

use trace::edit::Edit;
use trace::record::TRUNCATED;

/// Damage to a trace costs at most this many further stacks of a thread.
const MAX_EDITS: u32 = 256;

/// The last stack that was defined from a list, in one ring. All zeros is none.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Base {
    pub number: u32,
    /// How many edits lead to it.
    edits: u32,
    /// The index of its first frame, and the range of those that are still there.
    start: usize,
    intact_start: usize,
    intact_end: usize,
}

/// All zeros is an empty one.
#[repr(C)]
pub struct FrameList<const N: usize> {
    /// For the thread's own ring, and for the first ring.
    bases: [Base; 2],
    /// Inner frames come first. Whoever changes any must call [`Self::keep_only`].
    pub words: [u64; N],
}

/// The frames of one stack.
pub struct Window<'a> {
    pub frames: &'a [u64],
    /// Whether outer frames are missing.
    pub is_truncated: bool,
    start: usize,
    pub bases: &'a mut [Base; 2],
}

impl<const N: usize> FrameList<N> {
    /// Notes that the words outside a range may have changed.
    #[inline(always)]
    pub fn keep_only(&mut self, intact: Range<usize>) {
        for base in &mut self.bases {
            base.intact_start = base.intact_start.max(intact.start);
            base.intact_end = base.intact_end.min(intact.end);
        }
    }

    #[inline(always)]
    pub fn window(&mut self, start: usize, count: usize, is_truncated: bool) -> Window<'_> {
        Window { frames: &self.words[start..start + count], is_truncated, start, bases: &mut self.bases }
    }
}

impl<'a> Window<'a> {
    /// For frames that are in no list.
    pub fn whole(frames: &'a [u64], is_truncated: bool, bases: &'a mut [Base; 2]) -> Self {
        Self { frames, is_truncated, start: 0, bases }
    }

    /// Writes the operands that define it as `number` in a ring, and makes it the base there. `last` is the number of the stack that a
    /// reader takes for the base, or 0. Returns how many operands there are, and whether they are an edit.
    #[inline(always)]
    pub fn encode(&mut self, ring: usize, last: u32, number: u32, out: &mut [u64]) -> (usize, bool) {
        let Self { frames, is_truncated, start, .. } = *self;
        let base = self.bases[ring];
        let end = start + frames.len();
        let shared = base.intact_start.max(start)..base.intact_end.min(end);
        let is_edit = shared.len() > 1 && base.number == last && base.edits < MAX_EDITS;
        let edits = if is_edit { base.edits + 1 } else { 0 };
        self.bases[ring] = Base { number, edits, start, intact_start: start, intact_end: end };
        let mut count = 0;
        let mut put = |word: u64| {
            out[count] = word;
            count += 1;
        };
        let mut outer = frames;
        if is_edit {
            put(Edit::new(base.number, shared.start - start, shared.start - base.start, shared.len()).to_word());
            frames[..shared.start - start].iter().copied().for_each(&mut put);
            outer = &frames[shared.end - start..];
        }
        outer.iter().copied().for_each(&mut put);
        if is_truncated {
            put(TRUNCATED);
        }
        (count, is_edit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stack_is_written_as_what_has_changed_since_the_last() {
        let mut list = FrameList { bases: [Base::default(); 2], words: [0, 1, 2, 3, 4, 5, 6, 7] };
        let encode = |list: &mut FrameList<8>, start, last, number| {
            let mut out = [0; 8];
            let (count, _) = list.window(start, 5, true).encode(0, last, number, &mut out);
            out[..count].to_vec()
        };
        assert_eq!(encode(&mut list, 1, 0, 1), [1, 2, 3, 4, 5, TRUNCATED]);
        list.words[2] = 9;
        list.keep_only(3..8);
        assert_eq!(encode(&mut list, 2, 1, 2), [Edit::new(1, 1, 2, 3).to_word(), 9, 6, TRUNCATED]);
        assert_eq!(encode(&mut list, 2, 7, 8), [9, 3, 4, 5, 6, TRUNCATED], "another thread's stack has come between");
    }
}
