//! All that one process holds, of every kind that a budget covers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::trend::Course;
use super::{Ledger, StackRow, Totals};
use crate::stacks::Stack;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Account {
    pub ledger: Ledger,
    /// The ledger numbers stacks by their index here, so that it does not grow with the stacks of a whole job.
    stacks: indexmap::IndexSet<Stack, foldhash::fast::RandomState>,
    /// Known once an image of the process has ended.
    #[serde(default)]
    pub course: Course,
}

impl Account {
    /// The account's own number for a stack.
    pub fn number(&mut self, stack: Stack) -> Stack {
        Stack(self.stacks.insert_full(stack).0 as u32)
    }

    /// Notes that an image has ended, and that all it held has been released.
    pub fn settle(&mut self) {
        self.ledger.advance(0);
        self.course = self.ledger.trend().course_with_risers();
        self.course.renumber(|own| self.stacks[own.index()]);
    }

    /// How much it has grown in the later half of its life.
    pub fn growth_bytes(&self) -> u64 {
        self.course.rise(None).map_or(0, |rise| rise.bytes)
    }

    pub fn whole(&self) -> Totals {
        self.ledger.whole()
    }

    pub fn rows(&self) -> impl Iterator<Item = StackRow<'_>> {
        self.ledger.rows().filter_map(|row| Some(StackRow { stack: *self.stacks.get_index(row.stack.index())?, ..row }))
    }

    /// Makes this account, of ended processes, stand for one more. It keeps the stacks of the highest peak, the steepest
    /// course, and for each stack the largest leak. So it is over any budget that one of them is over.
    pub fn take_worst_of(&mut self, other: &Self) {
        let is_higher = other.whole().peak_bytes > self.whole().peak_bytes;
        let mut worst = BTreeMap::<Stack, StackRow<'_>>::new();
        for (account, has_peak) in [(&*self, !is_higher), (other, is_higher)] {
            for row in account.rows() {
                let kept = worst.entry(row.stack).or_insert(StackRow { totals: Totals::default(), ..row });
                let peak_bytes = if has_peak { row.totals.peak_bytes } else { kept.totals.peak_bytes };
                if row.totals.leaked_bytes >= kept.totals.leaked_bytes {
                    *kept = row;
                }
                kept.totals.peak_bytes = peak_bytes;
            }
        }
        worst.retain(|_, row| row.totals.peak_bytes > 0 || row.totals.leaked_bytes > 0);
        let ledger =
            Ledger::of((0..).zip(worst.values()).map(|(own, &row)| (0, StackRow { stack: Stack(own), ..row })));
        let course = if other.growth_bytes() >= self.growth_bytes() { &other.course } else { &self.course }.clone();
        *self = Self { ledger, stacks: worst.into_keys().collect(), course };
    }

    pub fn renumber(&mut self, renumbered: impl Fn(Stack) -> Stack) {
        self.course.renumber(&renumbered);
        self.stacks = self.stacks.iter().copied().map(renumbered).collect();
    }
}
