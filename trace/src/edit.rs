//! Defines a stack by what it shares with the one before it. A program's new stacks mostly differ in a few frames.

use crate::record::MAX_RECORD_WORDS;

/// How many places in the earlier stack are tried for each end. Only recursion has more than one.
const MAX_TRIES: usize = 4;

/// A stack that is some new `inner` frames, then `count` frames of the `base` from index `from` on, and then new outer ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Edit {
    /// The low bits of the earlier stack's number.
    base: u16,
    inner: u16,
    from: u16,
    count: u16,
}

impl Edit {
    /// A long run that `new` shares with the stack `old`, whose number is `base`.
    pub fn between(base: u32, old: &[u64], new: &[u64]) -> Self {
        let ending_at = |(old_end, new_end): (usize, usize)| {
            let equal = |(one, other): &(&u64, &u64)| one == other;
            let before = old[..old_end].iter().rev().zip(new[..new_end].iter().rev()).take_while(equal).count();
            let count = before + old[old_end..].iter().zip(&new[new_end..]).take_while(equal).count();
            Self {
                base: base as u16,
                inner: (new_end - before) as u16,
                from: (old_end - before) as u16,
                count: count as u16,
            }
        };
        // Stacks that are cut at a depth end in different places, so the outer end of either is looked for in the other.
        let (Some(old_anchor), Some(new_anchor)) = (old.len().checked_sub(2), new.len().checked_sub(2)) else {
            return Self::default();
        };
        let in_old = places(old, new[new_anchor]).map(|index| (index, new_anchor));
        let in_new = places(new, old[old_anchor]).map(|index| (old_anchor, index));
        in_old.chain(in_new).map(ending_at).max_by_key(|edit| edit.count).unwrap_or_default()
    }

    /// How many frames it takes from the earlier stack.
    pub fn shared(self) -> usize {
        self.count.into()
    }

    /// The operands of the record that defines `new`.
    pub fn operands(self, new: &[u64]) -> impl Iterator<Item = u64> {
        let Self { base, inner, from, count } = self;
        let first = u64::from(base) << 48 | u64::from(count) << 32 | u64::from(from) << 16 | u64::from(inner);
        let (inner, rest) = new.split_at(inner.into());
        std::iter::once(first).chain(inner.iter().chain(&rest[count.into()..]).copied())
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

/// The outermost places of a frame in a stack.
fn places(stack: &[u64], frame: u64) -> impl Iterator<Item = usize> {
    (0..stack.len()).rev().filter(move |&index| stack[index] == frame).take(MAX_TRIES)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::record::TRUNCATED;

    proptest! {
        #[test]
        fn an_edit_gives_the_new_stack(mut old in prop::collection::vec(0..4u64, 0..40), new in prop::collection::vec(0..4u64, 0..40)) {
            let edit = Edit { base: 7, ..Edit::between(7, &old, &new) };
            let operands = Vec::from_iter(edit.operands(&new));
            prop_assert_eq!(Edit::apply(&operands, 8, &mut old), None);
            prop_assert_eq!(Edit::apply(&operands, 7, &mut old), Some(()));
            prop_assert_eq!(old, new);
        }
    }

    #[test]
    fn stacks_that_are_cut_at_one_depth_share_their_middle() {
        let deeper = [1, 2, 3, 4, 5, 6, TRUNCATED];
        let shallower = [9, 4, 5, 6, 7, 8, TRUNCATED];
        assert_eq!(Edit::between(1, &deeper, &shallower), Edit { base: 1, inner: 1, from: 3, count: 3 });
        assert_eq!(Edit::between(1, &shallower, &deeper), Edit { base: 1, inner: 3, from: 1, count: 3 });
    }
}
