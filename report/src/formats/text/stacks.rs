//! Call stacks as text: one by one, ranked, or as a tree.

use std::io::{self, Write};

use super::Page;
use crate::model::prose::{MAX_WIDTH, group_lines, stack_lines};
use crate::stacks::Stack;
use crate::summary::{Ledger, Totals};
use crate::sums::Measure;
use crate::tree::{Direction, Tree};
use crate::words::{count, shortened, size};

impl Page<'_, '_> {
    pub(super) fn stack(&mut self, heading: &str, stack: Stack) -> io::Result<()> {
        writeln!(self.out, "\n{}", stack_lines(self.sums, heading, stack).join("\n"))
    }

    fn tree(&mut self, rows: Vec<(Stack, Totals)>, measure: Measure, direction: Direction) -> io::Result<()> {
        let path = |(stack, totals): (Stack, Totals)| {
            let mut frames = self.sums.path(stack);
            if direction == Direction::TopDown {
                frames.reverse();
            }
            (frames, measure.of(&totals))
        };
        let tree = Tree::of(rows.into_iter().map(path), |frame| shortened(&*frame.label(), MAX_WIDTH));
        let mut whole = 0;
        writeln!(self.out)?;
        // With the default `--top` of five, nodes down to a hundredth of the whole are shown.
        for node in tree.walk((self.sums.options.top as u64).saturating_mul(20).max(1)) {
            whole = node.amount.max(whole);
            let amount = measure.show(node.amount);
            let share = 100.0 * node.amount as f64 / whole as f64;
            writeln!(
                self.out,
                "  {amount:>13} {share:3.0}%  {}{}",
                "  ".repeat(node.depth),
                if node.depth == 0 { "all" } else { node.name }
            )?;
        }
        Ok(())
    }

    pub(super) fn ranking(&mut self, title: &str, ledger: &Ledger, measure: Measure, piece: &str) -> io::Result<()> {
        let rows = self.sums.rows(ledger, measure);
        if rows.is_empty() {
            return Ok(());
        }
        writeln!(self.out, "\n{title}")?;
        if let Some(direction) = self.sums.options.tree {
            return self.tree(rows, measure, direction);
        }
        let whole = measure.of(&ledger.whole());
        let amount = |totals: &Totals| {
            let part = measure.of(totals);
            let share = 100.0 * measure.of(totals) as f64 / whole as f64;
            match measure {
                Measure::Leaked => format!("{} ({share:.0}%) in {}", size(part), count(totals.leaked_blocks, piece)),
                Measure::Peak | Measure::Allocated => format!("{} ({share:.0}%)", size(part)),
                Measure::Allocations => {
                    format!("{} ({share:.0}%), {} in all", count(part, "allocation"), size(totals.bytes_allocated))
                }
                Measure::ShortLived => format!("{} ({share:.0}%)", count(part, piece)),
            }
        };
        let groups = self.sums.groups(rows, measure, usize::MAX);
        let (shown, rest) = groups.split_at(self.sums.options.top.min(groups.len()));
        for group in shown {
            writeln!(self.out, "\n{}", group_lines(self.sums, &amount(&group.totals), group.example).join("\n"))?;
        }
        if !rest.is_empty() {
            let mut sum = Totals::default();
            rest.iter().for_each(|group| sum.add(&group.totals));
            writeln!(self.out, "\n  {}, from {}", amount(&sum), count(rest.len() as u64, "other call stack"))?;
        }
        Ok(())
    }
}
