//! The few lines that `inject-run` ends with.

use std::collections::BTreeSet;

use trace::message::Ending;

use crate::model::leaks::Leaks;
use crate::model::prose::{
    MAX_WIDTH, attachment_note, blame, blamed_source, function_totals, gpu_failure, gpu_places, sampling_note,
    space_total,
};
use crate::model::python::{suggestions, tensor_devices, tensor_failure};
use crate::model::{calls, growth, holders};
use crate::stacks::Stack;
use crate::summary::Summary;
use crate::sums::{Measure, Sums};
use crate::words::{self, count, duration, printable, shortened, size};

/// How many call sites are named for each measure, and how many functions. Mappings get one call site.
const MAX_LISTED: usize = 3;

/// A line that puts an amount down to a stack, and one with its source.
fn blamed(sums: &Sums<'_>, amount: &str, how: &str, stack: Stack) -> impl Iterator<Item = String> + use<> {
    let culprit = blame(sums, stack).map(|culprit| format!("  {amount:>10} {how}: {culprit}"));
    culprit.into_iter().chain(blamed_source(sums, stack).map(|source| format!("{:17}{source}", "")))
}

/// What keeps growing, what is lost, and what holds the rest.
fn findings(sums: &Sums<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    let mut growing = growth::groups(sums, 1);
    // Python's large objects are in the heap too, and would take two of the few places.
    let mut culprits = BTreeSet::new();
    growing.retain(|one| blame(sums, one.stack).is_none_or(|culprit| culprits.insert(culprit)));
    lines.extend(growing.first().map(|_| "growing all through the run:".into()));
    for one in growing.iter().take(MAX_LISTED) {
        let own = Vec::from_iter(blamed(sums, &growth::rate(one), &growth::extent(one), one.stack));
        lines.extend(if own.is_empty() {
            vec![format!("  {:>10} {}", growth::rate(one), growth::extent(one))]
        } else {
            own
        });
    }
    let Some(leaks) = Leaks::of(sums, &sums.summary.processes) else { return lines };
    lines.push(leaks.total());
    for row in leaks.culprits().take(MAX_LISTED) {
        lines.extend(blamed(sums, &size(row.blamed_bytes()), "lost", row.stack));
    }
    let largest = holders::largest(sums, MAX_LISTED, |_| true);
    for (index, holder) in largest.iter().enumerate() {
        if index == 0 || holder.holder.retained.bytes > largest[0].holder.retained.bytes / 20 {
            lines.push(format!("holder: {}", holder.sentence(sums)));
            lines.extend(holder.part_lines(sums).into_iter().take(if index == 0 { MAX_LISTED + 1 } else { 0 }));
        }
    }
    lines
}

/// The totals of each kind of memory, with the functions to blame.
pub fn memory(sums: &Sums<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    for (space, ledger) in sums.summary.spaces() {
        let Some(total) = space_total(sums.summary, space, ledger) else { continue };
        lines.push(total);
        // A peak that is nearly all still held would name the same call sites twice.
        let has_own_peak = ledger.whole().leaked_bytes < ledger.whole().peak_bytes / 10 * 9;
        for (measure, when) in [(Measure::Peak, "at the peak"), (Measure::Leaked, "still held")]
            .into_iter()
            .skip(usize::from(!has_own_peak))
        {
            let most = if space == "mapped" { 1 } else { MAX_LISTED };
            for group in sums.groups(sums.rows(ledger, measure), measure, 1).into_iter().take(most) {
                lines.extend(blamed(sums, &size(measure.of(&group.totals)), when, group.example));
            }
        }
        match space {
            "gpu" => lines.extend(Some(gpu_places(sums.summary)).filter(|places| places.len() > 1).unwrap_or_default()),
            "tensor" => lines.extend(tensor_devices(sums.summary)),
            _ => {}
        }
    }
    lines.extend(attachment_note(sums.summary));
    lines.extend(sampling_note(sums.summary));
    lines
}

/// The last tensor that there was no memory for, and what held the memory then.
fn last_tensor_failure(sums: &Sums<'_>) -> Vec<String> {
    let all = sums.summary.processes.iter().flat_map(|process| &process.tensors.failures);
    let Some(failure) = all.max_by_key(|failure| failure.time_ns) else { return Vec::new() };
    let holder = |&(stack, bytes): &_| Some(format!("  {:>10} held then: {}", size(bytes), blame(sums, stack)?));
    [tensor_failure(failure)].into_iter().chain(failure.holders.iter().take(MAX_LISTED).filter_map(holder)).collect()
}

/// The slowest call, if it stands out far enough to be felt.
fn slowest_call(summary: &Summary) -> Option<String> {
    const LEAST_NS: u64 = 1_000_000;
    let calls::Outlier { call, median_ns } = calls::slowest(summary, 1).pop()?;
    (call.duration_ns >= LEAST_NS && call.duration_ns / 10 >= median_ns).then(|| {
        let own = calls::describe(&call.own, MAX_WIDTH);
        format!("  {:>10} in one call: {own}, whose median is {}", duration(call.duration_ns), duration(median_ns))
    })
}

/// The whole summary: how the program ended, the findings, its memory, and its slowest functions.
pub fn lines(sums: &Sums<'_>) -> Vec<String> {
    let summary = sums.summary;
    let mut lines = Vec::new();
    if let Some(image) = summary.processes.first().map(|first| &first.image)
        && let Ending::Signal(_) = image.ending
    {
        lines.push(format!("{} was {}", printable(image.to_string()), words::ending(image.ending, true)));
    }
    if summary.process_count() > 1 {
        lines.push(format!("{} processes", summary.process_count()));
    }
    lines.extend(findings(sums));
    lines.extend(memory(sums));
    lines.extend(sums.caveats.iter().map(|warning| format!("warning: {warning}")));
    let last_failure =
        summary.processes.iter().flat_map(|process| &process.gpu_failures).max_by_key(|failure| failure.time_ns);
    lines.extend(last_failure.map(gpu_failure));
    lines.extend(last_tensor_failure(sums));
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
    lines.extend(slowest_call(summary));
    lines.extend(suggestions(summary));
    lines
}
