//! The few lines that `inject-run` ends with.

use trace::message::Ending;

use super::text::{MAX_WIDTH, describe, function_totals, gpu_failure, gpu_places, totals};
use crate::summary::Summary;
use crate::sums::{Measure, Sums};
use crate::words::{self, count, duration, printable, shortened, size};

/// How many call sites are named for the heap by each measure, and how many functions. The mappings get one.
const HEAP_SITES: usize = 3;

/// The totals of each kind of memory, with the functions to blame.
pub fn memory(sums: &Sums<'_>) -> Vec<String> {
    let (mut lines, mut totals) = (Vec::new(), totals(sums.summary).into_iter());
    for (space, ledger) in
        sums.summary.spaces().into_iter().filter(|&(space, _)| space != "gpu" || sums.summary.uses_gpu())
    {
        lines.extend(totals.next());
        // A peak that is nearly all still held would name the same sites twice.
        let has_own_peak = ledger.whole().leaked_bytes < ledger.whole().peak_bytes / 10 * 9;
        for (measure, when) in [(Measure::Peak, "at the peak"), (Measure::Leaked, "still held")]
            .into_iter()
            .skip(usize::from(!has_own_peak))
        {
            for site in sums.sites(sums.rows(ledger, measure), measure, 1).into_iter().take(if space == "mapped" {
                1
            } else {
                HEAP_SITES
            }) {
                let amount = size(measure.of(&site.totals));
                lines.extend(
                    sums.culprit(site.example).map(|frame| format!("  {amount:>10} {when}: {}", describe(&frame))),
                );
            }
        }
    }
    lines.extend(Some(gpu_places(sums.summary)).filter(|places| places.len() > 1).into_iter().flatten().chain(totals));
    lines
}

pub fn lines(sums: &Sums<'_>) -> Vec<String> {
    let (summary, mut lines) = (sums.summary, Vec::new());
    if let Some(image) = summary.processes.first().map(|first| &first.image)
        && let Ending::Signal(_) = image.ending
    {
        lines.push(format!("{} was {}", printable(image.to_string()), words::ending(image.ending, true)));
    }
    if summary.processes.len() > 1 {
        lines.push(format!("{} processes", summary.processes.len()));
    }
    lines.extend(memory(sums));
    let last_failure =
        summary.processes.iter().flat_map(|process| &process.gpu_failures).max_by_key(|failure| failure.time_ns);
    lines.extend(last_failure.map(gpu_failure));
    if summary.calls().failures > 0 {
        lines.push(format!("{} failed", count(summary.calls().failures, "allocation")));
    }
    lines.extend(function_totals(summary));
    let mut functions = Summary::functions(&summary.processes);
    functions.sort_by_key(|(_, usage)| std::cmp::Reverse(usage.self_ns));
    for (function, usage) in functions.into_iter().take(HEAP_SITES) {
        let (name, calls) = (shortened(&function.name, MAX_WIDTH), count(usage.calls, "call"));
        lines.push(format!("  {:>10} of its own: {name}, in {calls}", duration(usage.self_ns)));
    }
    lines
}
