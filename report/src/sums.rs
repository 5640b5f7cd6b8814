//! A summary with its names, for formats to ask questions of.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::rc::Rc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::formats::Options;
use crate::stacks::{Spot, Stack};
use crate::summary::{Ledger, Summary, Totals};
use crate::symbols::{Frame, Symbols};

/// What to rank by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// Bytes still held at the end.
    Leaked,
    /// Bytes held at the peak.
    Peak,
    /// The number of allocations.
    Allocations,
    /// The number of blocks that were freed before their thread allocated another.
    ShortLived,
    /// Bytes allocated in all.
    Allocated,
}

impl Measure {
    /// Each, with what people call it.
    pub const ALL: [(&str, Self); 5] = [
        ("peak", Self::Peak),
        ("leaked", Self::Leaked),
        ("count", Self::Allocations),
        ("short-lived", Self::ShortLived),
        ("allocated", Self::Allocated),
    ];

    pub(crate) fn of(self, totals: &Totals) -> u64 {
        match self {
            Self::Leaked => totals.leaked_bytes,
            Self::Peak => totals.peak_bytes,
            Self::Allocations => totals.allocations,
            Self::ShortLived => totals.short_lived,
            Self::Allocated => totals.bytes_allocated,
        }
    }

    /// An amount of it, for people.
    pub(crate) fn show(self, amount: u64) -> String {
        if matches!(self, Self::Allocations | Self::ShortLived) {
            crate::words::number(amount)
        } else {
            crate::words::size(amount)
        }
    }
}

/// Some stacks, added up.
pub struct Site {
    /// The one that counts most.
    pub example: Stack,
    pub totals: Totals,
}

pub struct Sums<'a> {
    pub summary: &'a Summary,
    pub options: &'a Options,
    pub symbols: RefCell<Symbols>,
}

impl<'a> Sums<'a> {
    pub fn new(summary: &'a Summary, options: &'a Options) -> Self {
        Self { summary, options, symbols: Symbols::new(&options.search).into() }
    }

    /// Innermost first.
    pub fn frames(&self, stack: Stack) -> Vec<Rc<Frame>> {
        self.symbols.borrow_mut().of_stack(&self.summary.stacks, stack)
    }

    /// A stack from the user's innermost code on.
    fn own_spots(&self, stack: Stack) -> &'a [Spot] {
        let (stacks, mut symbols) = (&self.summary.stacks, self.symbols.borrow_mut());
        let spots = stacks.spots(stack);
        &spots[spots.iter().position(|&spot| symbols.is_own(stacks, spot)).unwrap_or(0)..]
    }

    /// The frame that is best to blame for a stack.
    pub fn culprit(&self, stack: Stack) -> Option<Rc<Frame>> {
        let (&spot, mut symbols) = (self.own_spots(stack).first()?, self.symbols.borrow_mut());
        let frames = symbols.frames(&self.summary.stacks, spot);
        frames.iter().find(|frame| !frame.is_runtime).or(frames.first()).cloned()
    }

    /// Whether the user has said that a stack's leaks are none.
    pub fn is_suppressed(&self, stack: Stack) -> bool {
        let suppressions = &self.options.suppressions;
        !suppressions.is_empty() && self.frames(stack).iter().any(|frame| suppressions.matches(frame))
    }

    /// The stacks that have any of `measure`, largest first.
    pub fn rows(&self, ledger: &Ledger, measure: Measure) -> Vec<(Stack, Totals)> {
        let counts = |&(stack, totals): &(Stack, Totals)| {
            measure.of(&totals) > 0 && !(measure == Measure::Leaked && self.is_suppressed(stack))
        };
        let mut rows = Vec::from_iter(ledger.stacks().filter(counts));
        rows.sort_by_key(|(_, totals)| Reverse(measure.of(totals)));
        rows
    }

    /// Gathers rows into sites, largest first. Stacks are one site if they share `depth` spots, from the user's
    /// innermost one on.
    pub fn sites(&self, rows: Vec<(Stack, Totals)>, measure: Measure, depth: usize) -> Vec<Site> {
        let mut sites: IndexMap<&[Spot], Site, RandomState> = IndexMap::default();
        for (stack, totals) in rows {
            let (own, new) = (self.own_spots(stack), Site { example: stack, totals: Totals::default() });
            sites.entry(&own[..own.len().min(depth)]).or_insert(new).totals.add(&totals);
        }
        sites.sort_by_key(|_, site| Reverse(measure.of(&site.totals)));
        sites.into_values().collect()
    }

    /// The leaked bytes of a ledger that are suppressed.
    pub fn suppressed_bytes(&self, ledger: &Ledger) -> u64 {
        let rows = ledger.stacks().filter(|&(stack, totals)| totals.leaked_bytes > 0 && self.is_suppressed(stack));
        rows.fold(0, |sum, (_, totals)| totals.leaked_bytes.saturating_add(sum))
    }

    /// Those of the summary, and of the names that have been looked up.
    pub fn warnings(&self) -> Vec<String> {
        [&self.summary.gaps[..], &self.summary.remarks, &self.symbols.borrow().warnings].concat()
    }
}
