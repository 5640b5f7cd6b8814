//! What a page shows as it is: the command, the warnings, the processes, the ranks, and the whole run's calls.

use serde_json::{Value, json};
use trace::record::Events;

use super::Origin;
use crate::model::leaks::Leaks;
use crate::model::prose::{attachment_note, gpu_places, sampling_note};
use crate::model::python::tensor_devices;
use crate::model::{calls, comparison, document};
use crate::stacks::Stack;
use crate::summary::{Process, Resident, SERIES};
use crate::sums::{Measure, Sums};
use crate::words::{quoted_path, shortened};
use crate::{Direction, Frames, ranks};

/// How many of a process's mappings are named beside its RSS.
const MAX_MAPPINGS: usize = 3;
const MAX_COMMAND_CHARACTERS: usize = 1000;

/// The last reading of RSS, unless an earlier one was much higher.
fn reading(process: &Process) -> Option<&Resident> {
    let last = process.resident.as_ref()?;
    Some(process.most_resident.as_ref().filter(|most| most.total / 5 > last.total / 4).unwrap_or(last))
}

fn largest(mappings: &[(Stack, u64)]) -> &[(Stack, u64)] {
    &mappings[..mappings.len().min(MAX_MAPPINGS)]
}

/// The stacks that it names.
pub fn stacks(sums: &Sums<'_>) -> Vec<Stack> {
    let readings = sums.summary.processes.iter().filter_map(reading);
    readings
        .flat_map(|one| largest(&one.mappings).iter().chain(largest(&one.untouched)))
        .map(|&(stack, _)| stack)
        .collect()
}

fn process(process: &Process, number_of: &impl Fn(Stack) -> u32) -> Value {
    let info = &process.image.info;
    let numbered =
        |rows: &[(Stack, u64)]| Vec::from_iter(largest(rows).iter().map(|&(stack, bytes)| (number_of(stack), bytes)));
    let resident = |one: &Resident| {
        json!({
            "time": one.time_ns,
            "bytes": one.total,
            "parts": one.parts().map(|(heading, _, bytes)| (heading, bytes)),
            "mappings": numbered(&one.mappings),
            "untouched": numbered(&one.untouched),
        })
    };
    let names = process.threads.iter().filter_map(|thread| Some((thread.tid.to_string(), thread.name.clone()?)));
    json!({
        "pid": info.pid,
        "rank": info.rank,
        "host": String::from_utf8_lossy(&info.host),
        "command": shortened(info.command.join(&b' '), MAX_COMMAND_CHARACTERS),
        "ending": process.state(),
        "count": process.folded.max(1),
        "peakResident": Some(process.peak_resident_bytes).filter(|&bytes| bytes > 0),
        "resident": reading(process).map(resident),
        "threadNames": Value::from_iter(names),
    })
}

fn name_in<T: PartialEq>(all: &[(&'static str, T)], wanted: T) -> Option<&'static str> {
    all.iter().find(|(_, one)| *one == wanted).map(|&(name, _)| name)
}

/// The view that the options ask the page to open with.
fn start(sums: &Sums<'_>) -> Value {
    let options = sums.options;
    json!({
        "space": if sums.shows_time() { Some("calls") } else { options.spaces.first().copied() },
        "measure": options.by.and_then(|by| name_in(&Measure::ALL, by)),
        "direction": name_in(&Direction::ALL, options.tree.unwrap_or(Direction::TopDown)),
        "frames": name_in(&Frames::ALL, options.frames),
    })
}

pub fn of(sums: &Sums<'_>, origin: &Origin<'_>, number_of: impl Fn(Stack) -> u32) -> Value {
    let summary = sums.summary;
    let families = [Events::HEAP, Events::MAP, Events::GPU, Events::PYTHON, Events::TENSOR];
    let incomplete = (!summary.gaps.is_empty()).then(|| "This trace is incomplete.".to_owned());
    let old_warnings = origin.old.iter().flat_map(|old| comparison::warnings(sums, old, origin.filter));
    let notes = attachment_note(summary).into_iter().chain(sampling_note(summary));
    let devices = [Vec::new(), Vec::new(), gpu_places(summary), Vec::new(), tensor_devices(summary)];
    let highest = |series: usize| Vec::from_iter(summary.curve.points().map(|(_, figures)| figures[series]));
    json!({
        "trace": quoted_path(origin.trace),
        "filters": origin.filter.arguments(),
        "isCompared": origin.old.is_some(),
        "isRunning": summary.running,
        "isSampled": summary.sample_bytes().is_some(),
        "warnings": Vec::from_iter(incomplete.into_iter().chain(sums.warnings()).chain(old_warnings).chain(notes)),
        "recorded": families.map(|family| summary.has_recorded(family)),
        "devices": devices,
        "leaks": Leaks::of(sums, &summary.processes).map(|leaks| leaks.total()),
        "curveTimes": Vec::from_iter(summary.curve.points().map(|(time_ns, _)| time_ns)),
        "curves": Value::from_iter(SERIES.iter().enumerate().map(|(index, &name)| (name, highest(index)))),
        "processes": Value::from_iter(summary.processes.iter().map(|one| process(one, &number_of))),
        "job": document::job(summary),
        "rankFigures": ranks::FIGURES,
        "functions": calls::functions_as_json(&summary.processes),
        "slowest": calls::slowest_as_json(sums),
        "start": start(sums),
    })
}
