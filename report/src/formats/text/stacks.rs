//! Call stacks as text: one by one, ranked, or as a tree.

use std::io::{self, Write};

use super::{MAX_WIDTH, Page};
use crate::stacks::Stack;
use crate::summary::{Ledger, Totals};
use crate::sums::{Measure, Sums};
use crate::symbols::Frame;
use crate::tree::{Direction, Tree};
use crate::words::{count, printable, shortened, size};

/// Lines shown of one stack.
const MAX_LINES: usize = 12;

/// A frame's function, and where it is.
pub fn describe(frame: &Frame) -> String {
    let function = shortened(&frame.function, MAX_WIDTH);
    match (&frame.file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => format!("{function} at {}:{line}", printable(file)),
        (Some(file), None, _) => format!("{function} at {}", printable(file)),
        (None, _, Some(module)) if !frame.function.starts_with(&format!("{module}+")) => {
            format!("{function} in {}", printable(module))
        }
        _ => function,
    }
}

/// A stack from the user's innermost frame to their outermost, under its heading.
pub fn stack_lines(sums: &Sums<'_>, heading: &str, stack: Stack) -> Vec<String> {
    let frames = sums.frames(stack);
    let is_own = |frame: &std::rc::Rc<Frame>| !frame.is_runtime;
    let (first, last) = (frames.iter().position(is_own), frames.iter().rposition(is_own));
    let through = first.and_then(|first| frames[..first].last());
    let through = through.map(|frame| format!(", through {}", shortened(&frame.function, MAX_WIDTH / 2)));
    let heading = format!("  {heading}{}", through.unwrap_or_default());
    let shown = first.zip(last).map_or(&frames[..], |(first, last)| &frames[first..=last]);
    let runs = shown.chunk_by(|inner, outer| first.is_some() && inner.is_runtime && outer.is_runtime);
    let mut lines: Vec<String> = runs
        .map(|run| match run {
            [frame] => describe(frame),
            _ => format!("({} frames of the runtime)", run.len()),
        })
        .collect();
    if lines.len() > MAX_LINES {
        let rest = lines.drain(MAX_LINES - 1..).count();
        lines.push(format!("({rest} more)"));
    } else if lines.is_empty() {
        lines.push("(no call stack)".into());
    }
    [heading].into_iter().chain(lines.iter().map(|line| format!("      {line}"))).collect()
}

impl Page<'_, '_> {
    pub(super) fn stack(&mut self, heading: &str, stack: Stack) -> io::Result<()> {
        writeln!(self.out, "\n{}", stack_lines(self.sums, heading, stack).join("\n"))
    }

    fn tree(&mut self, rows: Vec<(Stack, Totals)>, measure: Measure, direction: Direction) -> io::Result<()> {
        let path = |(stack, totals): (Stack, Totals)| {
            let frames = self.sums.frames(stack);
            let outermost = frames.iter().rposition(|frame| !frame.is_runtime).map_or(frames.len(), |last| last + 1);
            let mut names =
                Vec::from_iter(frames[..outermost].iter().map(|frame| shortened(&frame.function, MAX_WIDTH)));
            if direction == Direction::TopDown {
                names.reverse();
            }
            (names, measure.of(&totals))
        };
        let (tree, mut whole) = (Tree::of(rows.into_iter().map(path)), 0);
        writeln!(self.out)?;
        // The default of five shows what has a hundredth.
        for node in tree.walk((self.sums.options.top as u64).saturating_mul(20).max(1)) {
            whole = node.amount.max(whole);
            let (amount, share) = (measure.show(node.amount), 100.0 * node.amount as f64 / whole as f64);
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
            let (part, share) = (measure.of(totals), 100.0 * measure.of(totals) as f64 / whole as f64);
            match measure {
                Measure::Leaked => format!("{} ({share:.0}%) in {}", size(part), count(totals.leaked_blocks, piece)),
                Measure::Peak | Measure::Allocated => format!("{} ({share:.0}%)", size(part)),
                Measure::Allocations => {
                    format!("{} ({share:.0}%), {} in all", count(part, "allocation"), size(totals.bytes_allocated))
                }
                Measure::ShortLived => format!("{} ({share:.0}%)", count(part, piece)),
            }
        };
        let sites = self.sums.sites(rows, measure, usize::MAX);
        let (shown, rest) = sites.split_at(self.sums.options.top.min(sites.len()));
        shown.iter().try_for_each(|site| self.stack(&amount(&site.totals), site.example))?;
        if !rest.is_empty() {
            let mut sum = Totals::default();
            rest.iter().for_each(|site| sum.add(&site.totals));
            writeln!(self.out, "\n  {}, from {}", amount(&sum), count(rest.len() as u64, "other call stack"))?;
        }
        Ok(())
    }
}
