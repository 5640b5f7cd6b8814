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

/// One call of the interpreter's evaluation loop.
#[derive(Clone, Copy)]
pub struct Evaluation {
    /// The index of the loop's own frame in the native stack.
    pub native_index: u32,
    /// How many Python frames it and the calls within it are running.
    pub python_frames: u32,
}

impl Evaluation {
    /// Encodes it as an operand.
    pub fn to_word(self) -> u64 {
        u64::from(self.native_index) << 32 | u64::from(self.python_frames)
    }
}

/// A native stack and a Python stack that a thread had at one time.
#[derive(Clone, Copy, Debug)]
pub struct MixedStack<'a> {
    /// The native stack.
    pub native: StackId,
    /// The number of the Python stack.
    pub python: u32,
    /// The word of each [`Evaluation`], innermost first.
    pub evaluations: &'a [u64],
}

impl<'a> MixedStack<'a> {
    /// The first operand. An [`Evaluation`] follows for each call of the loop, innermost first.
    pub fn first_word(native: StackId, python: u32) -> u64 {
        u64::from(python) << 32 | u64::from(native.0)
    }

    pub(crate) fn from_words(words: &'a [u64]) -> Option<Self> {
        let (&first, evaluations) = words.split_first()?;
        Some(Self { native: StackId(first as u32), python: (first >> 32) as u32, evaluations })
    }

    /// The frames of both stacks in the order of the calls, innermost first. Python frames come just before the frame of
    /// the loop that runs them, or at the end if the native stack does not reach that.
    pub fn interleave<T: Clone>(&self, native: &[T], python: &[T]) -> Vec<T> {
        let mut all = Vec::with_capacity(native.len() + python.len());
        let mut native_done = 0;
        let mut python_done = 0;
        for &word in self.evaluations {
            let native_end = ((word >> 32) as usize).clamp(native_done, native.len());
            let python_end = (word as u32 as usize).clamp(python_done, python.len());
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

    fn mixed(evaluations: &[(u32, u32)]) -> String {
        let word = |&(native_index, python_frames)| Evaluation { native_index, python_frames }.to_word();
        let words = Vec::from_iter([0].into_iter().chain(evaluations.iter().map(word)));
        MixedStack::from_words(&words).unwrap().interleave(&['a', 'b', 'c', 'd'], &['1', '2', '3']).iter().collect()
    }

    #[test]
    fn each_frame_comes_once_whatever_the_record_says() {
        assert_eq!(mixed(&[(1, 2), (3, 3)]), "a12bc3d");
        assert_eq!(mixed(&[(0, 1)]), "1abcd23");
        assert_eq!(mixed(&[]), "abcd123");
        assert_eq!(mixed(&[(3, 2), (1, 1), (99, 99)]), "abc12d3");
    }
}
