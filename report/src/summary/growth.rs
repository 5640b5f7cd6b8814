//! Tells the stacks whose held bytes rise all through a run from those that fill once, or rise and fall.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::trend::Span;
use super::{SPACES, Summary};
use crate::stacks::Stack;

/// A shorter run shows no trend, and a smaller rise is of no interest.
const SHORTEST_RUN_NS: u64 = 200_000_000;
const LEAST_BYTES: u64 = 16 << 10;
/// A run is cut into this many parts. The first is its start-up, in which anything may happen.
const PARTS: usize = 5;

/// A stack that keeps growing.
#[derive(Clone, Serialize, Deserialize)]
pub struct Growing {
    /// Its name among the [`SPACES`].
    pub space: String,
    pub stack: Stack,
    pub bytes_per_second: u64,
    /// What it held just before the run's last fall.
    pub held_bytes: u64,
}

/// Whether it is a table that has been doubled again and again, at ever longer intervals, and not long ago.
fn keeps_doubling(spans: &[Span]) -> bool {
    let mut changes = (1..spans.len()).rev().filter(|&step| spans[step].close != spans[step - 1].close);
    let is_leap = |step: &usize| spans[*step].close / 7 >= spans[step - 1].close / 5;
    let last_three = [(); 3].map(|()| changes.next().filter(is_leap));
    matches!(last_three, [Some(last), Some(_), Some(first)] if last * 2 + 1 >= spans.len() && first * 2 <= last)
}

/// By how many bytes in a step a stack rises, if it does so to the end. A sampled one may have a part without a sample.
fn slope(spans: &[Span], is_sampled: bool) -> Option<f64> {
    let start = |part: usize| spans.len() * part / PARTS;
    let floor = |part: usize| spans[start(part)..start(part + 1)].iter().map(|span| span.floor).min();
    let end = spans.last()?.close;
    let marks = (1..PARTS).map(floor).chain([Some(end)]).collect::<Option<Vec<_>>>()?;
    let rise = end.checked_sub(marks[0]).filter(|&rise| rise >= LEAST_BYTES)?;
    let mut highest = 0;
    let falls = spans[start(1)..].iter().map(|span| {
        let fall = u64::saturating_sub(highest, span.floor);
        highest = span.close.max(highest);
        fall
    });
    let deepest_fall = falls.max()?;
    let gains = Vec::from_iter(marks.windows(2).map(|pair| pair[1].saturating_sub(pair[0])));
    let stalls = |gains: &[u64]| gains.iter().filter(|&&gain| gain <= rise / 16).count();
    let is_steady = stalls(&gains) <= usize::from(is_sampled)
        && (is_sampled && deepest_fall == 0 || stalls(&gains[PARTS - 2..]) == 0);
    (deepest_fall < rise / 2 && (is_steady || keeps_doubling(spans)))
        .then(|| rise as f64 / (spans.len() - start(1)) as f64)
}

/// Those of a space's `stacks` that grow. Each has a span for each step.
pub fn growing(space: &str, stacks: Vec<(Stack, Vec<Span>)>, step_ns: u64, is_sampled: bool) -> Vec<Growing> {
    let judge = |(stack, spans): (Stack, Vec<Span>)| {
        (step_ns.saturating_mul(spans.len() as u64) >= SHORTEST_RUN_NS).then_some(())?;
        let bytes_per_second = (slope(&spans, is_sampled)? * 1e9 / step_ns as f64).ceil() as u64;
        Some(Growing { space: space.into(), stack, bytes_per_second, held_bytes: spans.last()?.close })
    };
    stacks.into_iter().filter_map(judge).collect()
}

impl Summary {
    pub(super) fn is_sampled(&self, space: &str) -> bool {
        self.sample_bytes().is_some() && [SPACES[super::HEAP], SPACES[super::PYTHON]].contains(&space)
    }

    /// Finds the stacks that grow, by the ledgers' trends.
    pub(super) fn find_growth(&mut self) {
        let mut all = Vec::new();
        for (space, ledger) in self.spaces() {
            let course = ledger.trend().course();
            let stacks = ledger.trend().spans(course.steps_to_end(), LEAST_BYTES);
            all.extend(growing(space, stacks, course.step_ns(), self.is_sampled(space)));
        }
        self.growing = Vec::new();
        self.add_growth(all);
    }

    /// Adds the growing stacks of other processes.
    pub(super) fn add_growth(&mut self, more: impl IntoIterator<Item = Growing>) {
        let all = &mut self.growing;
        all.extend(more);
        all.sort_by(|one, other| (&one.space, one.stack).cmp(&(&other.space, other.stack)));
        all.dedup_by(|other, first| {
            let is_same = (&other.space, other.stack) == (&first.space, first.stack);
            if is_same {
                first.bytes_per_second = first.bytes_per_second.saturating_add(other.bytes_per_second);
                first.held_bytes = first.held_bytes.saturating_add(other.held_bytes);
            }
            is_same
        });
        all.sort_by_key(|one| Reverse(one.bytes_per_second));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slope_of(held: impl Fn(u64) -> u64) -> Option<u64> {
        let spans = Vec::from_iter((1..=50).map(|step| Span { floor: held(step) << 16, close: held(step) << 16 }));
        slope(&spans, false).map(|slope| (slope / 65_536.0).round() as u64)
    }

    #[test]
    fn only_what_rises_to_the_end_grows() {
        assert_eq!(slope_of(|step| step * 10), Some(10));
        assert_eq!(slope_of(|step| step * 10 + (step + 1) % 3 * 20), Some(10), "a leak under a buffer");
        assert_eq!(slope_of(|step| step * 10 + step % 3 * 20), Some(11), "one under a buffer that ends full");
        assert!(slope_of(|step| step.saturating_sub(15) * 10).is_some(), "a leak after a long start");
        assert!(slope_of(|step| step.next_power_of_two() * 10).is_some(), "a vector");
        for full in [5, 20, 30, 40] {
            assert_eq!(slope_of(|step| step.min(full) * 10), None, "a cache that is full after {full} steps");
        }
        for period in 2..45 {
            assert_eq!(slope_of(|step| step % period * 10), None, "a buffer that is emptied every {period} steps");
        }
        assert_eq!(slope_of(|step| step.saturating_sub(45).pow(3)), None, "a burst at the end");
    }
}
