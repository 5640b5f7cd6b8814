//! The summary as a JSON value. `docs/formats.md` describes the fields.

use serde_json::{Value, json};
use trace::message::{Ending, Function, Unhooked};
use trace::record::Events;

use super::leaks::{self, Leaks};
use super::{calls, growth, python};
use crate::caveats::MEMORY_FAMILIES;
use crate::ranks::{self, FIGURES};
use crate::stacks::Stack;
use crate::summary::{Calls, Failure, Ledger, OUTER_SPACES, Resident, SERIES, Summary, TensorFailure, Thread, Totals};
use crate::sums::{Measure, Sums};

fn blocks(totals: Totals, calls: Calls) -> Value {
    json!({
        "allocations": totals.allocations,
        "frees": calls.frees,
        "bytes_allocated": totals.bytes_allocated,
        "peak_bytes": totals.peak_bytes,
        "leaked_bytes": totals.leaked_bytes,
        "leaked_blocks": totals.leaked_blocks,
        "short_lived": totals.short_lived,
        "failures": calls.failures,
        "unmatched_frees": calls.unmatched_frees,
        "earlier_frees": calls.earlier_frees,
    })
}

fn ranges(totals: Totals) -> Value {
    json!({"peak_bytes": totals.peak_bytes, "leaked_bytes": totals.leaked_bytes})
}

/// The GPU totals of one process, or of all.
fn gpu(Summary { gpu, processes, .. }: &Summary, process: Option<usize>) -> Value {
    let totals = |ledger: &Ledger| process.map_or(ledger.whole(), |index| ledger.process(index));
    let places =
        gpu.places.iter().map(|(place, ledger)| (place, totals(ledger))).filter(|(_, totals)| totals.allocations > 0);
    let mut object = blocks(
        totals(&gpu.all),
        process.map_or_else(
            || Calls::sum(processes.iter().map(|process| process.gpu_calls)),
            |index| processes[index].gpu_calls,
        ),
    );
    object["devices"] = Value::from_iter(places.map(|(place, totals)| {
        json!({
            "space": place.space_name(),
            "device": place.device,
            "allocations": totals.allocations,
            "bytes_allocated": totals.bytes_allocated,
            "peak_bytes": totals.peak_bytes,
            "leaked_bytes": totals.leaked_bytes,
        })
    }));
    object
}

/// The totals of Python's own allocator in one process, or in all.
fn objects(summary: &Summary, process: Option<usize>) -> Option<Value> {
    let totals = process.map_or(summary.python.whole(), |index| summary.python.process(index));
    let processes = process.map_or(&summary.processes[..], |index| &summary.processes[index..=index]);
    summary
        .has_recorded(Events::PYTHON)
        .then(|| blocks(totals, Calls::sum(processes.iter().map(|one| one.python_calls))))
}

/// The totals of tensors in one process, or in all.
fn tensors(summary: &Summary, process: Option<usize>) -> Option<Value> {
    summary.has_recorded(Events::TENSOR).then_some(())?;
    let totals = |ledger: &Ledger| process.map_or(ledger.whole(), |index| ledger.process(index));
    let processes = process.map_or(&summary.processes[..], |index| &summary.processes[index..=index]);
    let mut object = blocks(totals(&summary.tensors.all), Calls::sum(processes.iter().map(|one| one.tensors.calls)));
    let devices = summary.tensors.devices.iter().map(|(&device, ledger)| (device, totals(ledger)));
    object["devices"] =
        Value::from_iter(devices.filter(|(_, totals)| totals.allocations > 0).map(|(device, totals)| {
            let reserved = python::reserved(processes, device);
            json!({
                "space": "tensor",
                "device_type": device.kind_name(),
                "device": device.index,
                "allocations": totals.allocations,
                "bytes_allocated": totals.bytes_allocated,
                "peak_bytes": totals.peak_bytes,
                "leaked_bytes": totals.leaked_bytes,
                "peak_reserved_bytes": reserved.map(|reserved| reserved.peak_bytes),
                "last_reserved_bytes": reserved.map(|reserved| reserved.last_bytes),
            })
        }));
    Some(object)
}

fn tensor_failure(sums: &Sums<'_>, failure: &TensorFailure) -> Value {
    let object = json!({
        "size": failure.size,
        "device_type": failure.device.kind_name(),
        "device": failure.device.index,
        "time_ns": failure.time_ns,
        "reserved_bytes": failure.reserved_bytes,
        "held_bytes": failure.held_bytes,
        "holders": by_stack(sums, &failure.holders, usize::MAX),
    });
    sums.with_stack(failure.stack, object)
}

fn by_stack(sums: &Sums<'_>, rows: &[(Stack, u64)], most: usize) -> Value {
    rows.iter().take(most).map(|&(stack, bytes)| sums.with_stack(stack, json!({"bytes": bytes}))).collect()
}

fn failure(sums: &Sums<'_>, failure: &Failure) -> Value {
    let object = json!({
        "call": failure.call,
        "error": failure.error,
        "size": failure.size,
        "space": failure.place.space_name(),
        "device": failure.place.device,
        "time_ns": failure.time_ns,
        "held_bytes": failure.held_bytes,
        "holders": by_stack(sums, &failure.holders, usize::MAX),
    });
    sums.with_stack(failure.stack, object)
}

fn resident(sums: &Sums<'_>, resident: &Resident) -> Value {
    let mut object = json!({"time_ns": resident.time_ns, "bytes": resident.total});
    resident.parts().into_iter().for_each(|(_, key, bytes)| object[key] = bytes.into());
    object["mappings"] = by_stack(sums, &resident.mappings, sums.options.top);
    object["untouched_mappings"] = by_stack(sums, &resident.untouched, sums.options.top);
    object["untouched_heap_bytes"] = resident.untouched_heap.into();
    object
}

pub fn job(summary: &Summary) -> Option<Value> {
    let all = ranks::of(summary);
    let mut spreads = json!({});
    for (figure, (_, key)) in FIGURES.into_iter().enumerate() {
        let ranks::Spread { least, median, most, outlier } = ranks::spread(&all, figure)?;
        spreads[key] = json!({"minimum": least, "median": median, "maximum": most, "outlier_rank": outlier});
    }
    let describe = |rank: &ranks::Rank| {
        let mut object = json!({"rank": rank.number, "host": rank.host});
        FIGURES.into_iter().zip(rank.figures).for_each(|((_, key), value)| object[key] = value.into());
        object
    };
    Some(json!({"ranks": Value::from_iter(all.iter().map(describe)), "spreads": spreads}))
}

fn unhooked(Unhooked { function, reason }: &Unhooked) -> Value {
    json!({"name": function.name, "module": function.module, "reason": reason})
}

fn thread(thread: &Thread) -> Value {
    json!({
        "tid": thread.tid,
        "name": thread.name,
        "count": thread.count,
        "allocations": thread.allocations,
        "bytes_allocated": thread.bytes_allocated,
    })
}

fn open_calls((tid, calls): (&u32, &Vec<(Function, u64)>)) -> Value {
    let calls = calls.iter().map(|(function, elapsed_ns)| json!({"name": function.name, "elapsed_ns": elapsed_ns}));
    json!({"tid": tid, "calls": Value::from_iter(calls)})
}

fn process(sums: &Sums<'_>, index: usize) -> Value {
    let summary = sums.summary;
    let process = &summary.processes[index];
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let info = &process.image.info;
    let ending = process.image.ending;
    let largest = process.largest_blocks.iter();
    json!({
        "pid": info.pid,
        "parent_pid": info.parent_pid,
        "host": text(&info.host),
        "rank": info.rank,
        "command": Value::from_iter(info.command.iter().map(|word| text(word))),
        "attached": info.attached,
        "ending": process.state(),
        "running": process.image.running,
        "count": process.folded.max(1),
        "exit_code": if let Ending::Exit(code) = ending { Some(code).filter(|_| process.folded == 0) } else { None },
        "signal": if let Ending::Signal(signal) = ending { Some(signal) } else { None },
        "heap": blocks(summary.heap.process(index), process.calls),
        "mapped": ranges(summary.mapped.process(index)),
        "gpu": gpu(summary, Some(index)),
        "gpu_failures": Value::from_iter(process.gpu_failures.iter().map(|one| failure(sums, one))),
        "python": objects(summary, Some(index)),
        "tensor": tensors(summary, Some(index)),
        "tensor_failures": Value::from_iter(process.tensors.failures.iter().map(|one| tensor_failure(sums, one))),
        "leaks": Leaks::of(sums, std::slice::from_ref(process)).map(|leaks| leaks.totals_as_json()),
        "scan_ns": process.scan.as_ref().map(|scan| scan.pause_ns),
        "rss_peak_bytes": process.peak_resident_bytes,
        "rss": process.resident.as_ref().map(|last| resident(sums, last)),
        "rss_highest": process.most_resident.as_ref().map(|most| resident(sums, most)),
        "functions": calls::functions_as_json(std::slice::from_ref(process)),
        "threads": Value::from_iter(process.threads.iter().map(thread)),
        "crash": process.crash.map(|(tid, stack)| sums.with_stack(stack, json!({"tid": tid}))),
        "largest_blocks": Value::from_iter(largest.map(|block| sums.with_stack(block.stack, json!({"size": block.size})))),
        "open_calls": Value::from_iter(process.open_calls.iter().map(open_calls)),
    })
}

/// The kinds of memory that were recorded, as `--events` names them.
fn recorded(summary: &Summary) -> Value {
    MEMORY_FAMILIES.iter().filter(|&&(family, ..)| summary.has_recorded(family)).map(|&(.., name)| name).collect()
}

/// The stacks that are among the top by any measure.
fn top_stacks(sums: &Sums<'_>, space: &str, ledger: &Ledger) -> Vec<Value> {
    let usual = [Measure::Leaked, Measure::Peak, Measure::Allocations];
    let measures = sums.options.by.as_ref().map_or(&usual[..], std::slice::from_ref).iter();
    let chosen: indexmap::IndexMap<_, _> =
        measures.flat_map(|&measure| sums.rows(ledger, measure).into_iter().take(sums.options.top)).collect();
    let describe = |(stack, totals): (_, Totals)| {
        let object = json!({
            "space": space,
            "allocations": totals.allocations,
            "bytes_allocated": totals.bytes_allocated,
            "peak_bytes": totals.peak_bytes,
            "leaked_bytes": totals.leaked_bytes,
            "leaked_blocks": totals.leaked_blocks,
            "short_lived": totals.short_lived,
            "during_import": sums.purpose(stack).is_import(),
        });
        sums.with_stack(stack, object)
    };
    chosen.into_iter().map(describe).collect()
}

/// The series for Python's objects and tensors come only if one of them was recorded.
fn timeline(summary: &Summary) -> Value {
    let has_inner = summary.has_recorded(Events::PYTHON) || summary.has_recorded(Events::TENSOR);
    let count = if has_inner { SERIES.len() } else { OUTER_SPACES + 1 };
    let names = SERIES[..count].iter().map(|series| format!("{series}_bytes"));
    json!({
        "columns": Vec::from_iter(["time_ns".into()].into_iter().chain(names)),
        "rows": Value::from_iter(summary.curve.points().map(|(time_ns, figures)| [&[time_ns], &figures[..count]].concat())),
    })
}

pub fn of(sums: &Sums<'_>) -> Value {
    let summary = sums.summary;
    json!({
        "complete": summary.is_complete(),
        "running": summary.running,
        "lost_events": summary.lost_events,
        "recorded": recorded(summary),
        "sample_bytes": summary.sample_bytes(),
        "duration_ns": summary.duration_ns,
        "heap": blocks(summary.heap.whole(), summary.calls()),
        "mapped": ranges(summary.mapped.whole()),
        "gpu": gpu(summary, None),
        "python": objects(summary, None),
        "tensor": tensors(summary, None),
        "growing": growth::as_json(sums),
        "leaks": leaks::as_json(sums),
        "imports": python::imports_as_json(sums),
        "suppressed_bytes": sums.suppressed_bytes(),
        "processes": Value::from_iter((0..summary.processes.len()).map(|index| process(sums, index))),
        "job": job(summary),
        "stacks": Value::from_iter(sums.spaces().flat_map(|(space, ledger)| top_stacks(sums, space, ledger))),
        "functions": calls::functions_as_json(&summary.processes),
        "slowest_calls": calls::slowest_as_json(sums),
        "call_cost_ns": calls::Measured::of(&summary.processes).call_cost_ns,
        "hooked_functions": summary.coverage.hooked(),
        "unhooked_functions": Value::from_iter(summary.coverage.unhooked.iter().map(unhooked)),
        "timeline": timeline(summary),
        "warnings": sums.warnings(),
    })
}
