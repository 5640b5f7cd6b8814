//! Defines a stack by what it shares with the one before it. A program's new stacks mostly differ in a few frames.

use crate::record::MAX_RECORD_WORDS;

/// A stack that is some new `inner` frames, then `count` frames of the `base` from index `from` on, and then new outer ones.
#[derive(Clone, Copy, Debug)]
pub struct Edit {
    /// The low bits of the earlier stack's number.
    base: u16,
    inner: u16,
    from: u16,
    count: u16,
}

impl Edit {
    /// The edit that keeps `count` frames of the stack numbered `base`, from index `from` on, after `inner` new ones.
    pub fn new(base: u32, inner: usize, from: usize, count: usize) -> Self {
        Self { base: base as u16, inner: inner as u16, from: from as u16, count: count as u16 }
    }

    /// The first operand of its record. The new inner frames follow, and then the new outer ones.
    pub fn to_word(self) -> u64 {
        let Self { base, inner, from, count } = self;
        u64::from(base) << 48 | u64::from(count) << 32 | u64::from(from) << 16 | u64::from(inner)
    }

    /// Turns the stack numbered `base` into the one that a record's operands define. Fails if they are of another.
    pub(crate) fn apply(operands: &[u64], base: u32, frames: &mut Vec<u64>) -> Option<()> {
        let (&first, new) = operands.split_first()?;
        let [inner, from, count, stated_base] = [0, 16, 32, 48].map(|shift| usize::from((first >> shift) as u16));
        let (inner, outer) = new.split_at_checked(inner)?;
        let fits = from + count <= frames.len() && count + new.len() <= MAX_RECORD_WORDS;
        (stated_base == usize::from(base as u16) && fits).then(|| {
            frames.truncate(from + count);
            frames.splice(..from, inner.iter().copied());
            frames.extend_from_slice(outer);
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_applies_to_its_own_base_only() {
        let operands = [Edit::new(7, 1, 3, 2).to_word(), 10, 11, 12];
        let mut frames = vec![1, 2, 3, 4, 5, 6];
        assert_eq!(Edit::apply(&operands, 8, &mut frames), None);
        assert_eq!(Edit::apply(&operands, 7, &mut frames), Some(()));
        assert_eq!(frames, [10, 4, 5, 11, 12]);
        assert_eq!(Edit::apply(&operands, 7, &mut vec![1, 2, 3, 4]), None);
    }
}
