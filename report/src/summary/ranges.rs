//! The ranges that an image has mapped, as parts of them come and go.

use std::ops::Range;

use rangemap::RangeMap;

use trace::record::{CallId, Owner};

use super::history::Tick;
use crate::stacks::Stack;

/// The addresses that a call on `size` bytes affects, when the kernel works in units of `grain`.
pub fn extent(address: u64, size: u64, grain: u64) -> Range<u64> {
    address..address.saturating_add(size.checked_next_multiple_of(grain.max(1)).unwrap_or(u64::MAX))
}

/// What is known about a range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    pub owner: Owner,
    pub stack: Stack,
    /// The system call that mapped it.
    pub call: CallId,
    /// Whether it can be read, written or run.
    pub is_accessible: bool,
    /// Numbers the call that mapped it, so that adjacent mappings from one stack do not merge.
    pub serial: u64,
    pub born: Tick,
}

#[derive(Default)]
pub struct Ranges {
    pieces: RangeMap<u64, Piece>,
    serial: u64,
}

impl Ranges {
    /// Adds a range that overlaps no other.
    pub fn insert(
        &mut self,
        range: Range<u64>,
        owner: Owner,
        stack: Stack,
        call: CallId,
        is_accessible: bool,
        born: Tick,
    ) {
        self.serial += 1;
        self.put(range, Piece { owner, stack, call, is_accessible, serial: self.serial, born });
    }

    pub fn put(&mut self, range: Range<u64>, piece: Piece) {
        if !range.is_empty() {
            self.pieces.insert(range, piece);
        }
    }

    /// The parts of a range that are mapped.
    pub fn within(&self, range: Range<u64>) -> Vec<(Range<u64>, Piece)> {
        let all = self
            .pieces
            .overlapping(&range)
            .map(|(held, &piece)| (held.start.max(range.start)..held.end.min(range.end), piece));
        all.filter(|(part, _)| !part.is_empty()).collect()
    }

    /// Takes a range out, and returns the parts that were mapped.
    pub fn remove(&mut self, range: Range<u64>) -> Vec<(Range<u64>, Piece)> {
        let lost = self.within(range.clone());
        if !lost.is_empty() {
            self.pieces.remove(range);
        }
        lost
    }

    /// Whether the mapping of a piece has this address.
    pub fn continues_at(&self, piece: &Piece, address: u64) -> bool {
        self.pieces.get(&address).is_some_and(|there| there.serial == piece.serial)
    }

    /// The ranges that the program has mapped for itself.
    pub fn own(&self) -> impl Iterator<Item = (&Range<u64>, &Piece)> {
        self.pieces.iter().filter(|(_, piece)| piece.owner == Owner::Program)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PAGE: u64 = 4096;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn ranges_agree_with_a_table_of_pages(
            steps in prop::collection::vec((0..48u64, 0..16 * PAGE, prop::option::of(0..4u32)), 0..60),
        ) {
            let mut ranges = Ranges::default();
            let mut pages = [None; 64];
            let mut held = [0; 4];
            for (first, size, owner) in steps {
                let range = extent(first * PAGE, size, PAGE);
                for (part, piece) in ranges.remove(range.clone()) {
                    held[piece.stack.index()] -= part.end - part.start;
                }
                if let Some(owner) = owner {
                    held[owner as usize] += range.end - range.start;
                    ranges.insert(range, Owner::Program, Stack(owner), CallId(0), true, 0);
                }
                pages[first as usize..][..size.div_ceil(PAGE) as usize].fill(owner);
            }
            for owner in 0..4 {
                let expected = pages.iter().filter(|&&page| page == Some(owner)).count() as u64 * PAGE;
                let left: u64 = ranges.own().filter(|(_, piece)| piece.stack == Stack(owner)).map(|(part, _)| part.end - part.start).sum();
                prop_assert_eq!((held[owner as usize], left), (expected, expected));
            }
        }
    }

    #[test]
    fn an_extent_stops_at_the_last_address() {
        assert_eq!(extent(PAGE, u64::MAX - 1, PAGE), PAGE..u64::MAX);
    }
}
