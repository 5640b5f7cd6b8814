//! Gathers the stacks that look the same from the user's code outwards, and ranks them.

use std::cmp::Reverse;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::stacks::{Spot, Stack, Stacks};
use crate::summary::{Ledger, Totals};
use crate::symbols::Symbols;

/// What to rank by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    Leaked,
    Peak,
    Allocations,
}

impl Measure {
    pub fn of(self, totals: &Totals) -> u64 {
        match self {
            Self::Leaked => totals.leaked_bytes,
            Self::Peak => totals.peak_bytes,
            Self::Allocations => totals.allocations,
        }
    }
}

/// Some stacks, added up.
pub struct Site {
    /// The one that counts most.
    pub example: Stack,
    pub totals: Totals,
}

/// The sites that have any of `measure`, largest first. Stacks are one site if they share `depth`
/// spots, from the user's innermost one on.
pub fn rank(ledger: &Ledger, measure: Measure, depth: usize, stacks: &Stacks, symbols: &mut Symbols) -> Vec<Site> {
    let mut rows: Vec<_> = ledger.stacks().filter(|(_, totals)| measure.of(totals) > 0).collect();
    rows.sort_by_key(|(_, totals)| Reverse(measure.of(totals)));
    let mut sites: IndexMap<&[Spot], Site, RandomState> = IndexMap::default();
    for (stack, totals) in rows {
        let spots = stacks.spots(stack);
        let own = &spots[spots.iter().position(|&spot| symbols.is_own(stacks, spot)).unwrap_or(0)..];
        let new = Site { example: stack, totals: Totals::default() };
        sites.entry(&own[..own.len().min(depth)]).or_insert(new).totals.add(&totals);
    }
    sites.sort_by_key(|_, site| Reverse(measure.of(&site.totals)));
    sites.into_values().collect()
}
