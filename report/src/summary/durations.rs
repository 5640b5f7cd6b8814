//! The distribution of a function's durations, as a histogram whose buckets widen with their values.

use serde::{Deserialize, Serialize};

/// Each power of two has 2⁴ buckets, so the middle of one is within 1/32 of all that is in it.
const PRECISION_BITS: u32 = 4;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Durations {
    /// The bucket that the first count is for.
    first: u16,
    counts: Vec<u64>,
    min_ns: u64,
    max_ns: u64,
}

#[inline(always)]
fn bucket_of(nanoseconds: u64) -> u16 {
    let shift = (nanoseconds | 1).ilog2().saturating_sub(PRECISION_BITS);
    (shift << PRECISION_BITS) as u16 + (nanoseconds >> shift) as u16
}

fn middle_of(bucket: u16) -> u64 {
    let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
    (u64::from(bucket - (shift << PRECISION_BITS)) << shift) + (1 << shift >> 1)
}

impl Durations {
    #[cold]
    fn widen(&mut self, bucket: u16) -> &mut u64 {
        if self.counts.is_empty() {
            self.first = bucket;
            self.min_ns = u64::MAX;
        }
        self.counts.splice(..0, std::iter::repeat_n(0, self.first.saturating_sub(bucket).into()));
        self.first = self.first.min(bucket);
        super::ledger::grow_to(&mut self.counts, (bucket - self.first).into())
    }

    #[inline(always)]
    fn count_in(&mut self, bucket: u16) -> &mut u64 {
        let index = usize::from(bucket).wrapping_sub(self.first.into());
        if index < self.counts.len() { &mut self.counts[index] } else { self.widen(bucket) }
    }

    /// Each bucket with its count. A damaged file may have buckets that no duration has, and those are left out.
    fn buckets(&self) -> impl Iterator<Item = (u16, u64)> {
        (self.first..=bucket_of(u64::MAX)).zip(self.counts.iter().copied())
    }

    #[inline(always)]
    pub fn record(&mut self, nanoseconds: u64) {
        *self.count_in(bucket_of(nanoseconds)) += 1;
        self.min_ns = self.min_ns.min(nanoseconds);
        self.max_ns = self.max_ns.max(nanoseconds);
    }

    pub fn add(&mut self, other: &Self) {
        for (bucket, count) in other.buckets() {
            let own = self.count_in(bucket);
            *own = own.saturating_add(count);
            self.min_ns = self.min_ns.min(other.min_ns);
            self.max_ns = self.max_ns.max(other.max_ns);
        }
    }

    /// The duration that this percentage of the calls do not exceed. `None` if no call has ended.
    pub fn percentile_ns(&self, percent: u8) -> Option<u64> {
        let all: u128 = self.buckets().map(|(_, count)| u128::from(count)).sum();
        let rank = (all * u128::from(percent)).div_ceil(100);
        let mut so_far = 0;
        let (bucket, _) = self.buckets().find(|&(_, count)| {
            so_far += u128::from(count);
            so_far >= rank
        })?;
        Some(if rank == all { self.max_ns } else { middle_of(bucket).max(self.min_ns).min(self.max_ns) })
    }

    pub fn median_ns(&self) -> Option<u64> {
        self.percentile_ns(50)
    }

    pub fn max_ns(&self) -> Option<u64> {
        (!self.counts.is_empty()).then_some(self.max_ns)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn percentiles_are_within_a_thirty_second_however_the_calls_were_gathered(
            mut all in prop::collection::vec((any::<u64>(), 0..64).prop_map(|(bits, shift)| bits >> shift), 1..300),
        ) {
            let mut whole = Durations::default();
            for part in all.chunks(70) {
                let mut own = Durations::default();
                part.iter().for_each(|&nanoseconds| own.record(nanoseconds));
                whole.add(&own);
            }
            all.sort_unstable();
            prop_assert_eq!(whole.max_ns(), all.last().copied());
            for percent in [50, 99] {
                let exact = all[(all.len() * usize::from(percent)).div_ceil(100) - 1];
                prop_assert!(whole.percentile_ns(percent).unwrap().abs_diff(exact) <= exact / 32);
            }
        }
    }
}
