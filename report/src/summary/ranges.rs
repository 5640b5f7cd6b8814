//! The ranges that an image has mapped for itself, as parts of them come and go.

use std::ops::Range;

use rangemap::RangeMap;

use crate::stacks::Stack;

/// The addresses that a call on `size` bytes affects, when the kernel works in units of `grain`.
pub fn extent(address: u64, size: u64, grain: u64) -> Range<u64> {
    address..address.saturating_add(size.checked_next_multiple_of(grain.max(1)).unwrap_or(u64::MAX))
}

#[derive(Default)]
pub struct Ranges {
    /// With a serial number, which keeps neighbours from one stack apart.
    owners: RangeMap<u64, (Stack, u64)>,
    serial: u64,
}

impl Ranges {
    /// Adds a range that overlaps no other.
    pub fn insert(&mut self, range: Range<u64>, stack: Stack) {
        if !range.is_empty() {
            self.serial += 1;
            self.owners.insert(range, (stack, self.serial));
        }
    }

    /// Takes a range out, and shows `lost` how many bytes each mapping there loses.
    pub fn remove(&mut self, range: Range<u64>, mut lost: impl FnMut(Stack, u64)) {
        if !range.is_empty() {
            for (held, &(stack, _)) in self.owners.overlapping(&range) {
                lost(stack, held.end.min(range.end) - held.start.max(range.start));
            }
            self.owners.remove(range);
        }
    }

    pub fn pieces(&self) -> impl Iterator<Item = (Stack, u64)> {
        self.owners.iter().map(|(range, &(stack, _))| (stack, range.end - range.start))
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
            let (mut ranges, mut pages, mut held) = (Ranges::default(), [None; 64], [0; 4]);
            for (first, size, owner) in steps {
                let range = extent(first * PAGE, size, PAGE);
                ranges.remove(range.clone(), |stack, bytes| held[stack.0 as usize] -= bytes);
                if let Some(owner) = owner {
                    held[owner as usize] += range.end - range.start;
                    ranges.insert(range, Stack(owner));
                }
                pages[first as usize..][..size.div_ceil(PAGE) as usize].fill(owner);
            }
            for owner in 0..4 {
                let expected = pages.iter().filter(|&&page| page == Some(owner)).count() as u64 * PAGE;
                let left: u64 = ranges.pieces().filter(|piece| piece.0 == Stack(owner)).map(|piece| piece.1).sum();
                prop_assert_eq!((held[owner as usize], left), (expected, expected));
            }
        }
    }

    #[test]
    fn an_extent_stops_at_the_last_address() {
        assert_eq!(extent(PAGE, u64::MAX - 1, PAGE), PAGE..u64::MAX);
    }
}
