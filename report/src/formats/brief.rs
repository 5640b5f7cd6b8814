//! The few lines that `inject-run` ends with.

use trace::message::Ending;

use crate::caveats;
use crate::model::prose::{MAX_WIDTH, describe, function_totals, gpu_failure, gpu_places, totals};
use crate::summary::Summary;
use crate::sums::{Measure, Sums};
use crate::words::{self, count, duration, printable, shortened, size};

/// How many call sites are named for each measure, and how many functions. Mappings get one call site.
const MAX_LISTED: usize = 3;

/// The totals of each kind of memory, with the functions to blame.
pub fn memory(sums: &Sums<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    let mut totals = totals(sums.summary).into_iter();
    for (space, ledger) in
        sums.summary.spaces().into_iter().filter(|&(space, _)| space != "gpu" || sums.summary.uses_gpu())
    {
        lines.extend(totals.next());
        // A peak that is nearly all still held would name the same call sites twice.
        let has_own_peak = ledger.whole().leaked_bytes < ledger.whole().peak_bytes / 10 * 9;
        for (measure, when) in [(Measure::Peak, "at the peak"), (Measure::Leaked, "still held")]
            .into_iter()
            .skip(usize::from(!has_own_peak))
        {
            let most = if space == "mapped" { 1 } else { MAX_LISTED };
            for group in sums.groups(sums.rows(ledger, measure), measure, 1).into_iter().take(most) {
                let amount = size(measure.of(&group.totals));
                lines.extend(
                    sums.blamed_frame(group.example)
                        .map(|frame| format!("  {amount:>10} {when}: {}", describe(&frame))),
                );
            }
        }
    }
    lines.extend(Some(gpu_places(sums.summary)).filter(|places| places.len() > 1).into_iter().flatten().chain(totals));
    lines
}

/// The whole summary: how the program ended, its memory, and its slowest functions.
pub fn lines(sums: &Sums<'_>) -> Vec<String> {
    let summary = sums.summary;
    let mut lines = Vec::new();
    if let Some(image) = summary.processes.first().map(|first| &first.image)
        && let Ending::Signal(_) = image.ending
    {
        lines.push(format!("{} was {}", printable(image.to_string()), words::ending(image.ending, true)));
    }
    if summary.processes.len() > 1 {
        lines.push(format!("{} processes", summary.processes.len()));
    }
    lines.extend(memory(sums));
    lines.extend(caveats::rough_peak(summary).map(|warning| format!("warning: {warning}")));
    let last_failure =
        summary.processes.iter().flat_map(|process| &process.gpu_failures).max_by_key(|failure| failure.time_ns);
    lines.extend(last_failure.map(gpu_failure));
    if summary.calls().failures > 0 {
        lines.push(format!("{} failed", count(summary.calls().failures, "allocation")));
    }
    lines.extend(function_totals(summary));
    let mut functions = Summary::functions(&summary.processes);
    functions.sort_by_key(|(_, usage)| std::cmp::Reverse(usage.self_ns));
    for (function, usage) in functions.into_iter().take(MAX_LISTED) {
        let name = shortened(&function.name, MAX_WIDTH);
        let calls = count(usage.calls, "call");
        lines.push(format!("  {:>10} of its own: {name}, in {calls}", duration(usage.self_ns)));
    }
    lines
}
