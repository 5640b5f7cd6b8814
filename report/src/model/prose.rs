//! Totals and call stacks as lines for people.

use trace::record::Events;

use crate::stacks::Stack;
use crate::summary::{Failure, Ledger, Summary, Totals};
use crate::sums::Sums;
use crate::symbols::Frame;
use crate::words::{count, number, printable, shortened, size};

/// Characters shown of a function's name or a command.
pub const MAX_WIDTH: usize = 120;
/// Lines shown of one stack.
const MAX_LINES: usize = 12;

/// One line each for the heap, the mappings and GPUs that were used. What was not recorded is never shown as zero.
pub fn totals(summary: &Summary) -> Vec<String> {
    let line = |name: &str, family: Events, totals: Totals, [piece, call]: [&str; 2]| {
        if !summary.has_recorded(family) {
            return format!("{name} not recorded");
        }
        let peak = size(totals.peak_bytes);
        let held = size(totals.leaked_bytes);
        let pieces = count(totals.leaked_blocks, piece);
        let calls = count(totals.allocations, call);
        format!("{name} peak {peak}, still held {held} in {pieces}, {calls}")
    };
    let mut lines = vec![
        line("heap:  ", Events::HEAP, summary.heap.whole(), ["block", "allocation"]),
        line("mapped:", Events::MAP, summary.mapped.whole(), ["range", "mapping"]),
    ];
    lines.extend(
        summary.uses_gpu().then(|| line("gpu:   ", Events::GPU, summary.gpu.all.whole(), ["block", "allocation"])),
    );
    lines.extend(
        summary
            .sample_bytes()
            .map(|bytes| format!("The heap's figures are estimates, from one sample in about every {}.", size(bytes))),
    );
    lines
}

/// A line for each device and space.
pub fn gpu_places(summary: &Summary) -> Vec<String> {
    let line = |(place, ledger): (&_, &Ledger)| {
        format!("  {place}: peak {}, still held {}", size(ledger.whole().peak_bytes), size(ledger.whole().leaked_bytes))
    };
    summary.gpu.places.iter().map(line).collect()
}

pub fn gpu_failure(Failure { call, error, size: wanted, place, held_bytes, .. }: &Failure) -> String {
    format!(
        "{} of {} failed with error {error}, while {} was held in {place}",
        printable(call),
        size(*wanted),
        size(*held_bytes)
    )
}

/// A line on the functions, if any was asked for or called.
pub fn function_totals(summary: &Summary) -> Option<String> {
    let rows = Summary::functions(&summary.processes);
    let coverage = &summary.coverage;
    let calls = count(rows.iter().fold(0, |sum, (_, usage)| usage.calls.saturating_add(sum)), "call");
    let hooked = number(coverage.hooked());
    let unhooked = coverage.unhooked.len() as u64;
    let line = format!("calls:  {calls} of {}", count(rows.len() as u64, "function"));
    match (coverage.hooked(), unhooked) {
        (0, 0) => (!rows.is_empty()).then_some(line),
        (_, 0) => Some(format!("{line}; {hooked} hooked")),
        _ => Some(format!("{line}; {hooked} hooked, and {} that could not be", number(unhooked))),
    }
}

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
    let first = frames.iter().position(is_own);
    let last = frames.iter().rposition(is_own);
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
