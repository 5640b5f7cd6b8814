//! Python's frames as the words of records.
//!
//! A Python stack and a native one are numbered apart, and a mixed stack pairs them.

use crate::record::StackId;

/// A frame of a Python stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The number of its [`Code`](crate::message::Code).
    pub code: u32,
    /// 0 if its instruction has no line.
    pub line: u32,
}

impl Frame {
    /// Encodes it as an operand.
    pub fn to_word(self) -> u64 {
        u64::from(self.code) << 32 | u64::from(self.line)
    }

    /// Undoes [`Frame::to_word`].
    pub fn from_word(word: u64) -> Self {
        Self { code: (word >> 32) as u32, line: word as u32 }
    }
}

/// A native stack and a Python stack that a thread had at one time.
#[derive(Clone, Copy, Debug)]
pub struct MixedStack<'a> {
    /// The native stack.
    pub native: StackId,
    /// The number of the Python stack.
    pub python: u32,
    /// Where the calls of the interpreter's evaluation loop are: two words for every 64 frames, whose lowest bit is for the
    /// innermost. The first has the native frames that run Python frames, and the second the outermost that each of them runs.
    /// One of the two may have more bits than the other, and those mean nothing.
    pub evaluations: &'a [[u64; 2]],
}

impl<'a> MixedStack<'a> {
    /// The first operand. The [`Self::evaluations`] follow.
    pub fn first_word(native: StackId, python: u32) -> u64 {
        u64::from(python) << 32 | u64::from(native.0)
    }

    pub(crate) fn from_words(words: &'a [u64]) -> Option<Self> {
        let (&first, rest) = words.split_first()?;
        let (evaluations, []) = rest.as_chunks() else { return None };
        Some(Self { native: StackId(first as u32), python: (first >> 32) as u32, evaluations })
    }

    /// The index of each frame that has its bit set, in the first or the second word of the evaluations.
    fn marked(&self, side: usize) -> impl Iterator<Item = usize> {
        self.evaluations.iter().enumerate().flat_map(move |(index, words)| {
            let rests = std::iter::successors(Some(words[side]), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |rest| 64 * index + rest.trailing_zeros() as usize)
        })
    }

    /// For each call of the loop from the innermost, the index of its native frame and of its outermost Python frame.
    pub fn calls(&self) -> impl Iterator<Item = (usize, usize)> {
        self.marked(0).zip(self.marked(1))
    }

    /// The frames of both stacks in the order of the calls, innermost first. Python frames come just before the frame of
    /// the loop that runs them, or at the end if the native stack does not reach that.
    pub fn interleave<T: Clone>(&self, native: &[T], python: &[T]) -> Vec<T> {
        let mut all = Vec::with_capacity(native.len() + python.len());
        let mut native_done = 0;
        let mut python_done = 0;
        for (call, outermost) in self.calls() {
            let native_end = call.min(native.len());
            let python_end = (outermost + 1).min(python.len());
            all.extend_from_slice(&native[native_done..native_end]);
            all.extend_from_slice(&python[python_done..python_end]);
            native_done = native_end;
            python_done = python_end;
        }
        all.extend_from_slice(&native[native_done..]);
        all.extend_from_slice(&python[python_done..]);
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mixed(evaluations: &[u64]) -> String {
        let words = [&[0], evaluations].concat();
        MixedStack::from_words(&words).unwrap().interleave(&['a', 'b', 'c', 'd'], &['1', '2', '3']).iter().collect()
    }

    #[test]
    fn each_frame_comes_once_whatever_the_record_says() {
        assert_eq!(mixed(&[0b1010, 0b110]), "a12bc3d");
        assert_eq!(mixed(&[0b1, 0b101]), "1abcd23");
        assert_eq!(mixed(&[]), "abcd123");
        assert_eq!(mixed(&[0b1000, 0b10, u64::MAX, u64::MAX]), "abc12d3");
        assert!(MixedStack::from_words(&[0, 1]).is_none());
    }

    #[test]
    fn each_further_pair_of_words_is_for_64_more_frames() {
        let stack = MixedStack { native: StackId(1), python: 1, evaluations: &[[1 << 63, 0], [0b10, 0b11]] };
        let native = Vec::from_iter(0..70);
        let python = Vec::from_iter(100..166);
        let expected = [&native[..63], &python[..65], &native[63..65], &python[65..], &native[65..]].concat();
        assert_eq!(stack.interleave(&native, &python), expected);
    }
}
