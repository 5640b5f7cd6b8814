//! Judges each process's heap, accessible mappings and GPU memory, taken together, against limits.

use std::cmp::Reverse;

use trace::record::Events;

use crate::formats::text::stack_lines;
use crate::summary::Process;
use crate::sums::{Measure, Sums};
use crate::symbols::is_runtimes_own;
use crate::words::{count, number, printable, size};

/// Of many processes that are over a limit, this many get their stacks shown.
const MAX_BLAMED: usize = 3;

/// The limits, in bytes.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs)]
pub struct Budget {
    pub peak: Option<u64>,
    pub leaked: Option<u64>,
}

/// How a trace has fared.
#[derive(Default)]
pub struct Verdict {
    /// Whether it is over the budget, or cannot be shown to be within it.
    pub fails: bool,
    /// What to tell the user.
    pub lines: Vec<String>,
}

impl Budget {
    /// Whether it has a limit.
    pub fn is_set(self) -> bool {
        self.peak.or(self.leaked).is_some()
    }

    pub(crate) fn judge(self, sums: &Sums<'_>) -> Verdict {
        let (mut verdict, summary) = (Verdict::default(), sums.summary);
        for (flag, measure, limit) in
            [("--max-peak", Measure::Peak, self.peak), ("--max-leaked", Measure::Leaked, self.leaked)]
        {
            let over = limit.map_or_else(Vec::new, |limit| {
                Vec::from_iter(
                    summary.processes.iter().filter_map(|process| excess(sums, process, flag, measure, limit)),
                )
            });
            verdict.fails |= !over.is_empty();
            for (index, lines) in over.into_iter().enumerate() {
                verdict.lines.extend(lines.into_iter().take(if index < MAX_BLAMED { usize::MAX } else { 1 }));
            }
        }
        if self.is_set() {
            let lacks =
                |family| summary.processes.iter().any(|process| !Events(process.image.info.events).contains(family));
            let families = [("the heap", Events::HEAP), ("mappings", Events::MAP), ("GPU memory", Events::GPU)];
            let unseen =
                Vec::from_iter(families.into_iter().filter(|&(_, family)| lacks(family)).map(|(name, _)| name));
            if summary.sample_bytes().is_some() {
                verdict
                    .lines
                    .push("warning: the budget is held against estimates, because the heap was sampled".into());
            }
            if summary.processes.is_empty() {
                verdict.fails = true;
                verdict.lines.push("the budget is not shown to hold, because there is no process to judge".into());
            } else if !summary.gaps.is_empty() || unseen.len() == families.len() {
                verdict.fails = true;
                verdict.lines.push("the budget is not shown to hold, because the trace is incomplete".into());
            } else if !unseen.is_empty() {
                verdict
                    .lines
                    .push(format!("warning: the budget leaves out what was not recorded: {}", unseen.join(", ")));
            }
        }
        verdict
    }
}

/// The lines about a process that is over a limit.
fn excess(sums: &Sums<'_>, process: &Process, flag: &str, measure: Measure, limit: u64) -> Option<Vec<String>> {
    let account = process.account.as_ref().filter(|account| measure.of(&account.whole()) > limit)?;
    let is_excused =
        |stack| measure == Measure::Leaked && (sums.is_suppressed(stack) || is_runtimes_own(&sums.frames(stack)));
    let mut rows =
        Vec::from_iter(account.stacks().filter(|&(stack, totals)| measure.of(&totals) > 0 && !is_excused(stack)));
    let amount = Some(rows.iter().fold(0, |sum, (_, totals)| measure.of(totals).saturating_add(sum)))
        .filter(|&amount| amount > limit)?;
    rows.sort_by_key(|(_, totals)| Reverse(measure.of(totals)));
    let (name, verb) = (printable(process.to_string()), if measure == Measure::Peak { "peaked at" } else { "leaked" });
    let mut lines = vec![format!(
        "over budget: {name} {verb} {} ({} bytes), and {flag} is {}",
        size(amount),
        number(amount),
        size(limit)
    )];
    for site in sums.sites(rows, measure, usize::MAX).iter().take(sums.options.top) {
        let blocks = if measure == Measure::Leaked {
            format!(" in {}", count(site.totals.leaked_blocks, "block"))
        } else {
            String::new()
        };
        lines.extend(stack_lines(sums, &(size(measure.of(&site.totals)) + &blocks), site.example));
    }
    Some(lines)
}
