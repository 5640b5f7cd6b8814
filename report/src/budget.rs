//! Checks each process's heap, accessible mappings and GPU memory, taken together, against limits.

use std::cmp::Reverse;

use protocol::settings::Settings;
use trace::record::Events;

use crate::caveats::{self, MEMORY_FAMILIES};
use crate::model::prose::group_lines;
use crate::stacks::Stack;
use crate::summary::{Process, Summary, Totals};
use crate::sums::{Measure, Sums};
use crate::symbols::is_kept_by_runtime;
use crate::words::{count, number, printable, size};

/// If many processes are over a limit, only this many get their stacks shown.
const MAX_BLAMED: usize = 3;

/// The limits, in bytes.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs)]
pub struct Budget {
    pub peak: Option<u64>,
    pub leaked: Option<u64>,
}

/// The result of checking a trace against a budget.
#[derive(Default)]
pub struct Verdict {
    /// Whether the trace is over the budget, or cannot be shown to be within it.
    pub fails: bool,
    /// What to tell the user.
    pub lines: Vec<String>,
}

/// One limit of a budget.
#[derive(Clone, Copy)]
struct Limit {
    flag: &'static str,
    measure: Measure,
    bytes: u64,
}

fn has_memory(events: Events) -> bool {
    MEMORY_FAMILIES.iter().any(|&(family, ..)| events.contains(family))
}

impl Budget {
    fn limits(self) -> impl Iterator<Item = Limit> {
        let all = [("--max-peak", Measure::Peak, self.peak), ("--max-leaked", Measure::Leaked, self.leaked)];
        all.into_iter().filter_map(|(flag, measure, bytes)| Some(Limit { flag, measure, bytes: bytes? }))
    }

    /// Whether it has a limit.
    pub fn is_set(self) -> bool {
        self.limits().next().is_some()
    }

    /// Fails, with the reason, if a run with these settings would record nothing to check the budget against.
    pub fn check_settings(self, settings: &Settings) -> Result<(), String> {
        let Some(Limit { flag, .. }) = self.limits().next().filter(|_| !has_memory(settings.caught_events())) else {
            return Ok(());
        };
        let cause = if has_memory(settings.events) {
            "the hooks for those that --events names are turned off"
        } else {
            "--events names none of them"
        };
        Err(format!("{flag} needs heap, map or gpu events, and {cause}"))
    }

    pub(crate) fn judge(self, sums: &Sums<'_>) -> Verdict {
        let mut verdict = Verdict::default();
        if !self.is_set() {
            return verdict;
        }
        for limit in self.limits() {
            let over = sums.summary.processes.iter().filter_map(|process| excess(sums, process, limit));
            for (index, lines) in over.enumerate() {
                verdict.fails = true;
                verdict.lines.extend(lines.into_iter().take(if index < MAX_BLAMED { usize::MAX } else { 1 }));
            }
        }
        verdict.lines.extend(self.sampling_warning(sums.summary));
        match why_unproven(sums.summary) {
            Some(reason) => {
                verdict.fails = true;
                verdict.lines.push(format!("the budget is not shown to hold, because {reason}"));
            }
            None => verdict.lines.extend(unrecorded_warning(sums.summary)),
        }
        verdict
    }

    fn sampling_warning(self, summary: &Summary) -> Option<String> {
        let interval_bytes = summary.sample_bytes().filter(|_| summary.has_recorded(Events::HEAP))?;
        let mut warning = String::from("warning: the budget is held against estimates, because the heap was sampled");
        for Limit { flag, bytes, .. } in self.limits().filter(|limit| caveats::is_too_fine(limit.bytes, interval_bytes))
        {
            warning += &format!("; they are too rough for {flag} {}", size(bytes));
        }
        Some(warning)
    }
}

/// Why staying under the limits would prove nothing.
fn why_unproven(summary: &Summary) -> Option<&'static str> {
    if summary.processes.is_empty() {
        Some("there is no process to judge")
    } else if !summary.gaps.is_empty() {
        Some("the trace is incomplete")
    } else if summary.running {
        Some("the run has not ended")
    } else if summary.processes.iter().any(|process| !has_memory(Events(process.image.info.events))) {
        Some("no heap, map or gpu events were recorded")
    } else {
        None
    }
}

fn unrecorded_warning(summary: &Summary) -> Option<String> {
    let is_lacking = |family| summary.processes.iter().any(|process| !process.image.info.has_recorded(family));
    let names =
        Vec::from_iter(MEMORY_FAMILIES.iter().filter(|&&(family, ..)| is_lacking(family)).map(|&(_, name, _)| name));
    (!names.is_empty()).then(|| format!("warning: the budget leaves out what was not recorded: {}", names.join(", ")))
}

/// The lines about a process, if it is over a limit.
fn excess(sums: &Sums<'_>, process: &Process, Limit { flag, measure, bytes: limit }: Limit) -> Option<Vec<String>> {
    let account = process.account.as_ref().filter(|account| measure.of(&account.whole()) > limit)?;
    let is_leak = measure == Measure::Leaked;
    let counts = |&(stack, totals): &(Stack, Totals)| {
        measure.of(&totals) > 0 && !(is_leak && is_kept_by_runtime(&sums.all_frames(stack)))
    };
    let mut rows = Vec::from_iter(account.rows().map(|row| sums.counted(row, measure)).filter(counts));
    let amount = rows.iter().fold(0, |sum, (_, totals)| measure.of(totals).saturating_add(sum));
    if amount <= limit {
        return None;
    }
    rows.sort_by_key(|(_, totals)| Reverse(measure.of(totals)));
    let lacks_stack = rows.iter().any(|&(stack, _)| sums.summary.stacks.sites(stack).is_empty());
    let name = printable(process.to_string());
    let verb = match is_leak {
        // The account of folded processes has each stack's largest leak, and those need not be from one process.
        true if process.folded > 0 => "may have leaked",
        true => "leaked",
        false => "peaked at",
    };
    let mut lines = vec![format!(
        "over budget: {name} {verb} {} ({} bytes), and {flag} is {}",
        size(amount),
        number(amount),
        size(limit)
    )];
    for group in sums.groups(rows, measure, usize::MAX).iter().take(sums.options.top) {
        let mut heading = size(measure.of(&group.totals));
        if is_leak {
            heading += &format!(" in {}", count(group.totals.leaked_blocks, "block"));
        }
        lines.extend(group_lines(sums, &heading, group.example));
    }
    if is_leak && lacks_stack {
        lines.push("warning: without call stacks, libc's own buffers and suppressed callers count as leaks".into());
    }
    Some(lines)
}
