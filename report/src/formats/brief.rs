//! The few lines that `inject-run` ends with.

use trace::message::Ending;
use trace::read::Trace;

use super::text::{MAX_WIDTH, describe, function_totals, gpu_failure, gpu_places, totals};
use crate::coverage::Coverage;
use crate::sites::{self, Measure};
use crate::summary::Summary;
use crate::symbols::Symbols;
use crate::words::{self, count, duration, printable, shortened, size};

/// How many call sites are named for the heap by each measure, and how many functions. The mappings get one.
const HEAP_SITES: usize = 3;

/// The warnings alone. This reads little of the trace.
pub fn warnings(trace: &Trace) -> Vec<String> {
    let mut coverage = Coverage::default();
    let gaps = trace.check(|event| coverage.observe(&trace.images()[event.image], &event.what));
    [gaps, coverage.warnings(trace.images())].concat()
}

/// The lines, and then the warnings.
pub fn lines(trace: &Trace) -> (Vec<String>, Vec<String>) {
    let (summary, mut symbols) = (Summary::of(trace), Symbols::default());
    let (stacks, mut lines) = (&summary.stacks, Vec::new());
    if let Some(image) = summary.processes.first().map(|first| first.image)
        && let Ending::Signal(_) = image.ending
    {
        lines.push(format!("{} was {}", printable(image.to_string()), words::ending(image.ending, true)));
    }
    if summary.processes.len() > 1 {
        lines.push(format!("{} processes", summary.processes.len()));
    }
    for (line, (ledger, most)) in totals(&summary).into_iter().zip([
        (&summary.heap, HEAP_SITES),
        (&summary.mapped, 1),
        (&summary.gpu.all, HEAP_SITES),
    ]) {
        lines.push(line);
        // A peak that is nearly all still held would name the same sites twice.
        let has_own_peak = ledger.whole().leaked_bytes < ledger.whole().peak_bytes / 10 * 9;
        let measures = [Measure::Peak, Measure::Leaked].into_iter().skip(usize::from(!has_own_peak));
        let top = |measure| {
            sites::rank(ledger, measure, 1, stacks, &mut symbols)
                .into_iter()
                .take(most)
                .map(move |site| (measure, site))
        };
        for (measure, site) in measures.flat_map(top).collect::<Vec<_>>() {
            let spots = stacks.spots(site.example);
            let Some(&spot) = spots.iter().find(|&&spot| symbols.is_own(stacks, spot)).or(spots.first()) else {
                continue;
            };
            let frames = symbols.frames(stacks, spot);
            let frame = describe(frames.iter().find(|frame| !frame.is_runtime).unwrap_or(&frames[0]));
            let when = if measure == Measure::Leaked { "still held" } else { "at the peak" };
            lines.push(format!("  {:>10} {when}: {frame}", size(measure.of(&site.totals))));
        }
    }
    lines.extend(Some(gpu_places(&summary)).filter(|places| places.len() > 1).unwrap_or_default());
    let last_failure = summary.gpu.failures.iter().flatten().max_by_key(|failure| failure.time_ns);
    lines.extend(last_failure.map(gpu_failure));
    if summary.calls().failures > 0 {
        lines.push(format!("{} failed", count(summary.calls().failures, "allocation")));
    }
    lines.extend(function_totals(&summary));
    let mut functions = summary.functions(&summary.processes);
    functions.sort_by_key(|(_, usage)| std::cmp::Reverse(usage.self_ns));
    for (function, usage) in functions.into_iter().take(HEAP_SITES) {
        let (name, calls) = (shortened(&function.name, MAX_WIDTH), count(usage.calls, "call"));
        lines.push(format!("  {:>10} of its own: {name}, in {calls}", duration(usage.self_ns)));
    }
    (lines, summary.warnings)
}
