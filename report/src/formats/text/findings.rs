//! What keeps growing, what is lost, and what holds the rest.

use std::io::{self, Write};

use super::Page;
use crate::model::leaks::{Leaks, amount};
use crate::model::prose::{group_lines, stack_lines};
use crate::model::{growth, holders};
use crate::words::count;

impl Page<'_, '_> {
    /// The first of some `entries` under a title, and the number of the others.
    fn section<T>(&mut self, title: &str, entries: &[T], lines: impl Fn(&T) -> Vec<String>) -> io::Result<()> {
        let (shown, rest) = entries.split_at(self.sums.options.top.min(entries.len()));
        if !entries.is_empty() {
            writeln!(self.out, "\n{title}")?;
        }
        shown.iter().try_for_each(|entry| writeln!(self.out, "\n{}", lines(entry).join("\n")))?;
        if !rest.is_empty() {
            writeln!(self.out, "\n  and {}; --top shows more", count(rest.len() as u64, "other call stack"))?;
        }
        Ok(())
    }

    pub(super) fn findings(&mut self, leaks: Option<&Leaks>) -> io::Result<()> {
        let sums = self.sums;
        self.section("GROWING all through the run", &growth::groups(sums, usize::MAX), |one| {
            group_lines(sums, &format!("{}, {}", growth::rate(one), growth::extent(one)), one.stack)
        })?;
        let Some(leaks) = leaks else { return Ok(()) };
        self.section("LOST: nothing points to these", &Vec::from_iter(leaks.culprits()), |row| row.lines(sums))?;
        let mut doubtful = Vec::from_iter(leaks.rows.iter().filter(|row| row.own.possible.blocks > 0));
        doubtful.sort_by_key(|row| std::cmp::Reverse(row.own.possible.bytes));
        self.section("POSSIBLY LOST: only their middle is pointed to", &doubtful, |row| {
            stack_lines(sums, &amount(row.own.possible, row.piece()), row.stack)
        })?;
        self.section("HOLDERS of what is not lost", &holders::largest(sums, sums.options.top, |_| true), |holder| {
            [vec![format!("  {}", holder.sentence(sums))], holder.part_lines(sums)].concat()
        })
    }
}
