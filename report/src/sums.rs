//! A summary together with its symbols and the report's options: what the formats rank and group.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::rc::Rc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::caveats;
use crate::options::Options;
use crate::stacks::{CallSite, Stack};
use crate::summary::{Ledger, StackRow, Summary, Totals};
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
    /// Every measure, with its name for `--by`.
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

    /// Formats an amount of this measure for people.
    pub(crate) fn show(self, amount: u64) -> String {
        if matches!(self, Self::Allocations | Self::ShortLived) {
            crate::words::number(amount)
        } else {
            crate::words::size(amount)
        }
    }
}

/// Stacks that a report shows as one.
pub struct Group {
    /// The stack that contributes most.
    pub example: Stack,
    pub totals: Totals,
}

pub struct Sums<'a> {
    pub summary: &'a Summary,
    pub options: &'a Options,
    pub symbols: RefCell<Symbols>,
    /// Warnings about figures that the recorded events cannot support.
    pub caveats: Vec<String>,
}

impl<'a> Sums<'a> {
    pub fn new(summary: &'a Summary, options: &'a Options) -> Self {
        let mut caveats = Vec::from_iter(caveats::rough_peak(summary));
        if options.by == Some(Measure::ShortLived) && summary.sample_bytes().is_some() {
            caveats.push("short-lived blocks cannot be counted in a heap that was sampled".into());
        }
        Self { summary, options, symbols: Symbols::new(&options.search).into(), caveats }
    }

    /// A stack's frames, innermost first.
    pub fn frames(&self, stack: Stack) -> Vec<Rc<Frame>> {
        self.symbols.borrow_mut().of_stack(&self.summary.stacks, stack)
    }

    /// A stack's call sites, without those of the runtime at its inner end.
    fn own_sites(&self, stack: Stack) -> &'a [CallSite] {
        let stacks = &self.summary.stacks;
        let mut symbols = self.symbols.borrow_mut();
        let sites = stacks.sites(stack);
        &sites[sites.iter().position(|&site| symbols.is_own(stacks, site)).unwrap_or(0)..]
    }

    /// The innermost frame of the user's own code, or else the innermost frame.
    pub fn blamed_frame(&self, stack: Stack) -> Option<Rc<Frame>> {
        let &site = self.own_sites(stack).first()?;
        let mut symbols = self.symbols.borrow_mut();
        let frames = symbols.frames(&self.summary.stacks, site);
        frames.iter().find(|frame| !frame.is_runtime).or(frames.first()).cloned()
    }

    /// A row's totals as they count for a measure. Suppressed leaks are taken out if that is [`Measure::Leaked`].
    pub fn counted(&self, StackRow { stack, mut totals, leaks }: StackRow<'_>, measure: Measure) -> (Stack, Totals) {
        let suppressions = &self.options.suppressions;
        if measure != Measure::Leaked || totals.leaked_bytes == 0 || suppressions.is_empty() {
            return (stack, totals);
        }
        if self.frames(stack).iter().any(|frame| suppressions.matches_frame(frame)) {
            return (stack, Totals { leaked_bytes: 0, leaked_blocks: 0, ..totals });
        }
        for leak in leaks.iter().filter(|leak| suppressions.matches_call(&leak.call)) {
            totals.leaked_bytes = totals.leaked_bytes.saturating_sub(leak.bytes);
            totals.leaked_blocks = totals.leaked_blocks.saturating_sub(leak.blocks);
        }
        (stack, totals)
    }

    /// The stacks that have any of `measure`, largest first.
    pub fn rows(&self, ledger: &Ledger, measure: Measure) -> Vec<(Stack, Totals)> {
        let counted = ledger.rows().map(|row| self.counted(row, measure));
        let mut rows = Vec::from_iter(counted.filter(|(_, totals)| measure.of(totals) > 0));
        rows.sort_by_key(|(_, totals)| Reverse(measure.of(totals)));
        rows
    }

    /// Gathers rows into groups, largest first. Stacks are in one group if they share `depth` call sites, counted from
    /// the user's innermost one.
    pub fn groups(&self, rows: Vec<(Stack, Totals)>, measure: Measure, depth: usize) -> Vec<Group> {
        let mut groups: IndexMap<&[CallSite], Group, RandomState> = IndexMap::default();
        for (stack, totals) in rows {
            let own = self.own_sites(stack);
            let new = Group { example: stack, totals: Totals::default() };
            groups.entry(&own[..own.len().min(depth)]).or_insert(new).totals.add(&totals);
        }
        groups.sort_by_key(|_, group| Reverse(measure.of(&group.totals)));
        groups.into_values().collect()
    }

    /// The leaked bytes that are suppressed, in all kinds of memory.
    pub fn suppressed_bytes(&self) -> u64 {
        let rows = self.summary.spaces().into_iter().flat_map(|(_, ledger)| ledger.rows());
        rows.fold(0, |sum, row| {
            let (_, counted) = self.counted(row, Measure::Leaked);
            sum.saturating_add(row.totals.leaked_bytes - counted.leaked_bytes)
        })
    }

    /// All warnings so far. Those about symbols come only once frames have been looked up.
    pub fn warnings(&self) -> Vec<String> {
        [&self.summary.gaps[..], &self.summary.remarks, &self.caveats, &self.symbols.borrow().warnings].concat()
    }
}
