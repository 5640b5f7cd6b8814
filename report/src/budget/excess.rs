//! Measures one process against one limit, and says what to mend if it is over.

use std::cmp::Reverse;

use crate::model::leaks::Leaks;
use crate::model::prose::group_lines;
use crate::stacks::Stack;
use crate::summary::{Process, Totals};
use crate::sums::{Measure, Sums};
use crate::symbols::is_kept_by_runtime;
use crate::words::{count, elapsed, size};

/// A process's figure, which is over a limit.
pub struct Excess {
    /// What the process has done: "peaked at".
    pub verb: String,
    pub bytes: u64,
    pub details: Vec<String>,
}

/// An entry for folded processes has the worst of each stack, or their sum, and that need not be from one process.
fn hedged(process: &Process, verb: &str) -> String {
    format!("{}{verb}", if process.folded > 0 { "may have " } else { "" })
}

fn stack_details(sums: &Sums<'_>, mut rows: Vec<(Stack, Totals)>, measure: Measure) -> Vec<String> {
    rows.sort_by_key(|(_, totals)| Reverse(measure.of(totals)));
    let groups = sums.groups(rows, measure, usize::MAX).into_iter().take(sums.options.top);
    let lines = groups.flat_map(|group| {
        let mut heading = size(measure.of(&group.totals));
        if measure == Measure::Leaked {
            heading += &format!(" in {}", count(group.totals.leaked_blocks, "block"));
        }
        group_lines(sums, &heading, group.example)
    });
    lines.collect()
}

fn as_peaks(rows: &[(Stack, u64)]) -> Vec<(Stack, Totals)> {
    rows.iter().map(|&(stack, peak_bytes)| (stack, Totals { peak_bytes, ..Totals::default() })).collect()
}

/// For what it held at its peak, or at its end.
pub fn of_held(sums: &Sums<'_>, process: &Process, measure: Measure, limit: u64) -> Option<Excess> {
    let account = process.account.as_ref().filter(|account| measure.of(&account.whole()) > limit)?;
    let is_at_end = measure == Measure::Leaked;
    let counts = |&(stack, totals): &(Stack, Totals)| {
        measure.of(&totals) > 0 && !(is_at_end && is_kept_by_runtime(&sums.all_frames(stack)))
    };
    let rows = Vec::from_iter(account.rows().map(|row| sums.counted(row, measure)).filter(counts));
    let bytes = Some(rows.iter().fold(0, |sum, (_, totals)| measure.of(totals).saturating_add(sum)))
        .filter(|&bytes| bytes > limit)?;
    let lacks_stack = rows.iter().any(|&(stack, _)| sums.summary.stacks.sites(stack).is_empty());
    let mut details = stack_details(sums, rows, measure);
    if is_at_end && lacks_stack {
        details.push("warning: without call stacks, libc's own buffers and suppressed callers count as leaks".into());
    }
    Some(Excess { verb: if is_at_end { hedged(process, "still held") } else { "peaked at".into() }, bytes, details })
}

pub fn of_lost(sums: &Sums<'_>, process: &Process, limit: u64) -> Option<Excess> {
    let leaks = Leaks::of(sums, std::slice::from_ref(process))?;
    let bytes = Some(leaks.blocks.certain().bytes.saturating_add(leaks.mappings.certain().bytes))
        .filter(|&bytes| bytes > limit)?;
    let details = leaks.culprits().take(sums.options.top).flat_map(|row| row.lines(sums)).collect();
    Some(Excess { verb: hedged(process, "lost"), bytes, details })
}

pub fn of_resident(sums: &Sums<'_>, process: &Process, limit: u64) -> Option<Excess> {
    let reading = process.most_resident.as_ref().or(process.resident.as_ref());
    let bytes = process.peak_resident_bytes.saturating_sub(reading.map_or(0, |reading| reading.agent));
    (bytes > limit).then_some(())?;
    // A reading that has missed the peak explains little. What was held at the peak does.
    let details = match reading.filter(|reading| reading.total >= bytes / 4 * 3 && reading.live_heap < bytes / 2) {
        Some(reading) => {
            let parts = reading.parts().into_iter().filter(|&(_, key, part)| part > bytes / 20 && key != "agent_bytes");
            let parts = Vec::from_iter(parts.map(|(heading, _, part)| format!("  {:>10} {heading}", size(part))));
            [parts, stack_details(sums, as_peaks(&reading.mappings), Measure::Peak)].concat()
        }
        None => match of_held(sums, process, Measure::Peak, 0) {
            Some(held) => [vec!["what it held at its peak, resident or not:".into()], held.details].concat(),
            None => Vec::new(),
        },
    };
    Some(Excess { verb: "had an RSS of".into(), bytes, details })
}

pub fn of_growth(sums: &Sums<'_>, process: &Process, warm_up_ns: Option<u64>, limit: u64) -> Option<Excess> {
    let mut rise = process.account.as_ref()?.course.rise(warm_up_ns).filter(|rise| rise.bytes > limit)?;
    rise.stacks.retain(|&(_, bytes)| bytes >= rise.bytes / 100);
    let details = match rise.stacks.is_empty() {
        true => of_held(sums, process, Measure::Peak, 0).map(|held| held.details).unwrap_or_default(),
        false => stack_details(sums, as_peaks(&rise.stacks), Measure::Peak),
    };
    let verb = format!("grew from {} to {} of its life by", elapsed(rise.from_ns), elapsed(rise.to_ns));
    Some(Excess { verb, bytes: rise.bytes, details })
}
