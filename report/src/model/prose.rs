//! Totals and call stacks as lines for people.

use std::rc::Rc;

use trace::record::Events;

use crate::stacks::Stack;
use crate::summary::{Failure, Ledger, Resident, Summary};
use crate::sums::Sums;
use crate::symbols::{Frame, Outline};
use crate::words::{count, number, printable, shortened, size};

/// Characters shown of a function's name or a command.
pub const MAX_WIDTH: usize = 120;
/// Lines shown of one stack, without `--full-stacks`.
const MAX_LINES: usize = 12;

/// The line for one of the summary's spaces, unless the program has none of that. What was not recorded is never shown as zero.
pub fn space_total(summary: &Summary, space: &str, ledger: &Ledger) -> Option<String> {
    let (family, piece, call) = match space {
        "heap" => (Events::HEAP, "block", "allocation"),
        "mapped" => (Events::MAP, "range", "mapping"),
        "gpu" if summary.uses_gpu() => (Events::GPU, "block", "allocation"),
        "python" if summary.has_recorded(Events::PYTHON) => (Events::PYTHON, "block", "allocation"),
        "tensor" if summary.has_recorded(Events::TENSOR) => (Events::TENSOR, "block", "allocation"),
        _ => return None,
    };
    let name = format!("{:<7}", format!("{space}:"));
    if !summary.has_recorded(family) {
        return Some(format!("{name} not recorded"));
    }
    let totals = ledger.whole();
    let peak = size(totals.peak_bytes);
    let held = size(totals.leaked_bytes);
    let pieces = count(totals.leaked_blocks, piece);
    let calls = count(totals.allocations, call);
    let line = format!("{name} peak {peak}, still held {held} in {pieces}, {calls}");
    if family != Events::MAP || totals.allocations == 0 {
        return Some(line);
    }
    let readings = summary.processes.iter().filter_map(|process| process.resident.as_ref());
    let resident = readings.map(Resident::mapped_bytes).reduce(u64::saturating_add);
    let resident = resident.map(|bytes| format!("; {} resident at the end", size(bytes))).unwrap_or_default();
    Some(format!("{name} address space, not use: peak {peak}, still held {held} in {pieces}, {calls}{resident}"))
}

pub fn sampling_note(summary: &Summary) -> Option<String> {
    let whose = if summary.has_recorded(Events::PYTHON) { "heap's and Python's" } else { "heap's" };
    Some(format!(
        "The {whose} figures are estimates, from one sample in about every {}.",
        size(summary.sample_bytes()?)
    ))
}

/// Says that the figures are not those of a whole run.
pub fn attachment_note(summary: &Summary) -> Option<String> {
    let is_attached = summary.processes.iter().any(|process| process.image.info.attached);
    is_attached.then(|| "Memory that was allocated before attaching is not in these figures.".into())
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

/// What a stack's memory is put down to, in a few words.
pub fn blame(sums: &Sums<'_>, stack: Stack) -> Option<String> {
    let purpose = sums.purpose(stack);
    let during = if purpose.is_import() { ", during an import" } else { "" };
    purpose.name().map(String::from).or_else(|| Some(describe(&*sums.blamed_frame(stack)?) + during))
}

/// The text of the line that [`blame`] names.
pub fn blamed_source(sums: &Sums<'_>, stack: Stack) -> Option<String> {
    let frame = sums.blamed_frame(stack).filter(|_| sums.purpose(stack).name().is_none())?;
    sums.source_line(&frame).map(|line| shortened(line, MAX_WIDTH))
}

/// [`stack_lines`] for a stack that stands for its group.
pub fn group_lines(sums: &Sums<'_>, heading: &str, example: Stack) -> Vec<String> {
    match sums.purpose(example).name() {
        Some(name) => vec![format!("  {heading}"), format!("      ({name})")],
        None => stack_lines(sums, heading, example),
    }
}

/// A stack from the user's innermost frame to their outermost, under its heading.
pub fn stack_lines(sums: &Sums<'_>, heading: &str, stack: Stack) -> Vec<String> {
    let Outline { sites, lead, has_python, is_truncated } = sums.outline(stack);
    let frames = sums.frames_at(&sites);
    let is_own = |frame: &Rc<Frame>| !frame.is_runtime;
    let first = if has_python { Some(sums.frames_at(&sites[..lead]).len()) } else { frames.iter().position(is_own) };
    let inner = &frames[..first.unwrap_or(0)];
    let mut heading = format!("  {heading}");
    if let Some(through) = inner.last().filter(|frame| frame.is_runtime) {
        heading += &format!(", through {}", shortened(&through.function, MAX_WIDTH / 2));
    }
    if let Some(extension) = inner.iter().find(|frame| is_own(frame)) {
        heading += &format!(", in {}", describe(extension));
    }
    if sums.purpose(stack).is_import() {
        heading += ", during an import";
    }
    let shown = &frames[inner.len()..];
    let last = shown.iter().rposition(is_own);
    let shown = last.map_or(shown, |last| &shown[..=last]);
    let is_full = sums.options.full_stacks;
    let folds = !is_full && last.is_some() && is_own(&shown[0]);
    let whose = if has_python { "libraries" } else { "the runtime" };
    let mut lines: Vec<String> = shown
        .chunk_by(|inner, outer| folds && inner.is_runtime && outer.is_runtime)
        .map(|run| match run {
            [frame] => describe(frame),
            _ => format!("({} frames of {whose})", run.len()),
        })
        .collect();
    if let Some(source) = shown.first().and_then(|frame| sums.source_line(frame)) {
        lines.insert(1, format!("    {}", shortened(source, MAX_WIDTH)));
    }
    if lines.len() > MAX_LINES && !is_full {
        let rest = lines.drain(MAX_LINES - 1..).count();
        lines.push(format!("({rest} more; --full-stacks shows them)"));
    } else if lines.is_empty() {
        lines.push("(no call stack)".into());
    }
    lines.extend(is_truncated.then(|| Frame::truncated().function));
    [heading].into_iter().chain(lines.iter().map(|line| format!("      {line}"))).collect()
}
