//! What the reports say about calls: each function's figures, and the slowest calls.

use foldhash::HashMap;
use serde_json::{Value, json};
use trace::message::Function;

use super::values;
use crate::summary::{Invocation, KeptValues, Process, SlowCall, Summary, Usage};
use crate::sums::Sums;

/// What holds for the calls of some processes.
#[derive(Clone, Copy)]
pub struct Measured {
    /// What tracing adds to a call: the median of the processes that know it.
    pub call_cost_ns: Option<u32>,
    pub has_off_cpu: bool,
}

impl Measured {
    pub fn of(processes: &[Process]) -> Self {
        let mut costs = Vec::from_iter(processes.iter().filter_map(|process| process.timing.call_cost_ns));
        costs.sort_unstable();
        let has_off_cpu = processes.iter().any(|process| process.timing.has_off_cpu);
        Self { call_cost_ns: costs.get(costs.len() / 2).copied(), has_off_cpu }
    }
}

/// A function's figures.
pub fn usage_as_json(usage: &Usage, measured: Measured) -> Value {
    json!({
        "calls": usage.calls,
        "total_ns": usage.total_ns,
        "self_ns": usage.self_ns,
        "bytes_allocated": usage.bytes_allocated,
        "p50_ns": usage.durations.median_ns(),
        "p99_ns": usage.durations.percentile_ns(99),
        "max_ns": usage.durations.max_ns(),
        "off_cpu_ns": measured.has_off_cpu.then_some(usage.off_cpu_ns),
        "tracer_ns": measured.call_cost_ns.map(|_| usage.tracer_ns),
    })
}

fn named(function: &Function) -> Value {
    json!({
        "name": function.name,
        "module": (!function.module.is_empty()).then_some(&function.module),
        "addr": (function.address != 0).then(|| format!("{:#x}", function.address)),
    })
}

fn joined(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}

/// The functions that these processes have called.
pub fn functions_as_json(processes: &[Process]) -> Value {
    let measured = Measured::of(processes);
    let describe = |(function, usage)| joined(named(function), usage_as_json(&usage, measured));
    Summary::functions(processes).into_iter().map(describe).collect()
}

/// A slow call, and the median duration of its function.
pub struct Outlier<'a> {
    pub call: &'a SlowCall,
    pub median_ns: u64,
}

/// The calls that are furthest over the median of their function. Of several that tell of one delay, only the first is listed.
pub fn slowest(summary: &Summary, most: usize) -> Vec<Outlier<'_>> {
    let functions = Summary::functions(&summary.processes).into_iter();
    let medians: HashMap<_, _> = functions.map(|(function, usage)| (function, usage.durations.median_ns())).collect();
    let median_ns = |call: &SlowCall| medians.get(&*call.own.function).copied().flatten();
    let mut all = Vec::from_iter(summary.processes.iter().flat_map(|process| &process.timing.slowest));
    all.sort_by_cached_key(|call| call.rank_by(median_ns(call)));
    let mut listed: Vec<Outlier<'_>> = Vec::new();
    for call in all {
        if listed.len() < most && !listed.iter().any(|other| other.call.tells_of_the_same_delay_as(call)) {
            listed.push(Outlier { call, median_ns: median_ns(call).unwrap_or(0) });
        }
    }
    listed
}

/// The command that replays one call, if the trace has its events.
pub fn replay_command(sums: &Sums<'_>, call: &SlowCall) -> Option<String> {
    let path = crate::words::quoted_path(sums.replayable?);
    let SlowCall { pid, tid, start_ns, end_ns, .. } = call;
    let mut process = call.rank.map(|rank| format!(" --rank {rank}")).unwrap_or_default();
    if sums.summary.processes.len() > 1 {
        process += &format!(" --pid {pid}");
    }
    Some(format!("inject-report {path} --format replay{process} --thread {tid} --from {start_ns}ns --to {end_ns}ns"))
}

fn invocation_as_json(Invocation { function, arguments }: &Invocation) -> Value {
    let arguments = arguments.as_ref().map(|kept| values::arguments_as_json(kept.get()));
    joined(named(function), json!({"args": arguments}))
}

pub fn slowest_as_json(sums: &Sums<'_>) -> Value {
    let has_off_cpu = Measured::of(&sums.summary.processes).has_off_cpu;
    let describe = |Outlier { call, median_ns }| {
        let result = call.result.as_ref().map(KeptValues::get).and_then(|values| values.result());
        let figures = json!({
            "result": result.as_ref().map(values::as_json),
            "duration_ns": call.duration_ns,
            "off_cpu_ns": has_off_cpu.then_some(call.off_cpu_ns),
            "p50_ns": median_ns,
            "time_ns": call.start_ns,
            "pid": call.pid,
            "tid": call.tid,
            "rank": call.rank,
            "open": call.is_open,
            "callers": Value::from_iter(call.callers.iter().map(invocation_as_json)),
            "callers_truncated": call.has_more_callers,
            "replay": replay_command(sums, call),
        });
        joined(invocation_as_json(&call.own), figures)
    };
    slowest(sums.summary, sums.options.top).into_iter().map(describe).collect()
}

/// A call with its arguments, for people. Its name has at most `most` characters.
pub fn describe(Invocation { function, arguments }: &Invocation, most: usize) -> String {
    values::invocation(&function.name, arguments.as_ref().map(KeptValues::get), most)
}
