//! The summary as one JSON object. `docs/reports.md` describes the fields.

use std::cmp::Reverse;
use std::io::{self, Write};

use serde_json::{Value, json};
use trace::message::{Ending, Function, Unhooked};
use trace::read::Trace;

use super::{Options, write_json};
use crate::sites::Measure;
use crate::summary::{Calls, Failure, Gpu, Ledger, Summary, Totals, Usage};
use crate::symbols::Symbols;
use crate::words;

fn blocks(totals: Totals, calls: Calls) -> Value {
    json!({
        "allocations": totals.allocations,
        "frees": calls.frees,
        "bytes_allocated": totals.bytes_allocated,
        "peak_bytes": totals.peak_bytes,
        "leaked_bytes": totals.leaked_bytes,
        "leaked_blocks": totals.leaked_blocks,
        "failures": calls.failures,
        "unmatched_frees": calls.unmatched_frees,
    })
}

fn ranges(totals: Totals) -> Value {
    json!({"peak_bytes": totals.peak_bytes, "leaked_bytes": totals.leaked_bytes})
}

/// For all processes, or for one.
fn gpu(gpu: &Gpu, process: Option<usize>) -> Value {
    let totals = |ledger: &Ledger| process.map_or(ledger.whole(), |index| ledger.process(index));
    let places =
        gpu.places.iter().map(|(place, ledger)| (place, totals(ledger))).filter(|(_, totals)| totals.allocations > 0);
    let mut object = blocks(totals(&gpu.all), process.map_or(Calls::sum(&gpu.calls), |index| gpu.calls[index]));
    object["devices"] = Value::from_iter(places.map(|(place, totals)| {
        json!({
            "space": place.space.name(),
            "device": place.device,
            "allocations": totals.allocations,
            "bytes_allocated": totals.bytes_allocated,
            "peak_bytes": totals.peak_bytes,
            "leaked_bytes": totals.leaked_bytes,
        })
    }));
    object
}

fn failure(summary: &Summary<'_>, failure: &Failure, symbols: &mut Symbols) -> Value {
    let mut named = |stack| json!(symbols.of_stack(&summary.stacks, stack));
    json!({
        "call": failure.call,
        "error": failure.error,
        "size": failure.size,
        "space": failure.place.space.name(),
        "device": failure.place.device,
        "time_ns": failure.time_ns,
        "stack": named(failure.stack),
        "held_bytes": failure.held_bytes,
        "holders": Value::from_iter(failure.holders.iter().map(|&(stack, bytes)| json!({"bytes": bytes, "stack": named(stack)}))),
    })
}

fn function((function, usage): (&Function, Usage)) -> Value {
    json!({
        "name": function.name,
        "module": (!function.module.is_empty()).then_some(&function.module),
        "calls": usage.calls,
        "total_ns": usage.total_ns,
        "self_ns": usage.self_ns,
        "bytes_allocated": usage.bytes_allocated,
    })
}

fn unhooked(Unhooked { function, reason }: &Unhooked) -> Value {
    json!({"name": function.name, "module": function.module, "reason": reason})
}

fn open_calls((tid, calls): (&u32, &Vec<(Function, u64)>)) -> Value {
    let calls = calls.iter().map(|(function, elapsed_ns)| json!({"name": function.name, "elapsed_ns": elapsed_ns}));
    json!({"tid": tid, "calls": Value::from_iter(calls)})
}

fn process(summary: &Summary<'_>, index: usize, symbols: &mut Symbols) -> Value {
    let (process, text) = (&summary.processes[index], |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned());
    let (info, ending) = (&process.image.info, process.image.ending);
    let largest = process.largest_blocks.iter();
    json!({
        "pid": info.pid,
        "parent_pid": info.parent_pid,
        "host": text(&info.host),
        "rank": info.rank,
        "command": Value::from_iter(info.command.iter().map(|word| text(word))),
        "ending": words::ending(ending, process.image.sealed),
        "exit_code": if let Ending::Exit(code) = ending { Some(code) } else { None },
        "signal": if let Ending::Signal(signal) = ending { Some(signal) } else { None },
        "heap": blocks(summary.heap.process(index), process.calls),
        "mapped": ranges(summary.mapped.process(index)),
        "gpu": gpu(&summary.gpu, Some(index)),
        "gpu_failures": Value::from_iter(summary.gpu.failures[index].iter().map(|one| failure(summary, one, symbols))),
        "largest_blocks": Value::from_iter(
            largest.map(|block| json!({"size": block.size, "stack": symbols.of_stack(&summary.stacks, block.stack)}))
        ),
        "open_calls": Value::from_iter(process.open_calls.iter().map(open_calls)),
    })
}

/// The stacks that are among the `top` by any measure.
fn top_stacks(summary: &Summary<'_>, space: &str, ledger: &Ledger, top: usize, symbols: &mut Symbols) -> Vec<Value> {
    let mut rows: Vec<_> = ledger.stacks().map(|(stack, totals)| (stack, totals, false)).collect();
    for measure in [Measure::Allocations, Measure::Peak, Measure::Leaked] {
        rows.sort_by_key(|(_, totals, _)| Reverse(measure.of(totals)));
        rows.iter_mut().take(top).for_each(|(_, totals, chosen)| *chosen |= measure.of(totals) > 0);
    }
    let describe = |(stack, totals, _): (_, Totals, _)| {
        json!({
            "space": space,
            "allocations": totals.allocations,
            "bytes_allocated": totals.bytes_allocated,
            "peak_bytes": totals.peak_bytes,
            "leaked_bytes": totals.leaked_bytes,
            "leaked_blocks": totals.leaked_blocks,
            "stack": symbols.of_stack(&summary.stacks, stack),
        })
    };
    rows.into_iter().filter(|&(_, _, chosen)| chosen).map(describe).collect()
}

/// Writes the object.
pub fn write(trace: &Trace, options: &Options, out: &mut impl Write) -> io::Result<Vec<String>> {
    let (summary, mut symbols) = (Summary::of(trace), Symbols::default());
    let processes: Vec<_> = (0..summary.processes.len()).map(|index| process(&summary, index, &mut symbols)).collect();
    let spaces = [("heap", &summary.heap), ("mapped", &summary.mapped), ("gpu", &summary.gpu.all)];
    let stacks = spaces.map(|(space, ledger)| top_stacks(&summary, space, ledger, options.top, &mut symbols)).concat();
    let warnings = [&summary.warnings[..], &symbols.warnings].concat();
    let object = json!({
        "complete": summary.gaps.is_empty(),
        "lost_events": summary.lost_events,
        "heap": blocks(summary.heap.whole(), summary.calls()),
        "mapped": ranges(summary.mapped.whole()),
        "gpu": gpu(&summary.gpu, None),
        "processes": processes,
        "stacks": stacks,
        "functions": Value::from_iter(summary.functions(&summary.processes).into_iter().map(function)),
        "hooked_functions": summary.coverage.hooked(),
        "unhooked_functions": Value::from_iter(summary.coverage.unhooked.iter().map(unhooked)),
        "warnings": warnings,
    });
    write_json(out, &object)?;
    writeln!(out)?;
    Ok(warnings)
}
