//! Adds up calls, by function and by path. Time and bytes count for a call only while it is on a thread, and not suspended.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use trace::message::{Function, Info};
use trace::read::{Event, Leaving, What};

use super::call_tree::{CallTree, Paths, ROOT};
use super::durations::Durations;
use super::ledger::grow_to;
use super::slow_calls::{Invocation, KeptValues, MAX_CALLERS, MAX_FOR_A_PROCESS, SlowCall, Slowest};
use crate::stopwatch::Stopwatch;

/// The sums for a function. Within a recursion, only the outermost call adds to the total time, the time off the CPU and the bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub calls: u64,
    pub total_ns: u64,
    pub self_ns: u64,
    /// The heap bytes that it and its callees allocated.
    pub bytes_allocated: u64,
    /// The part of `total_ns` for which its thread was off the CPU.
    pub off_cpu_ns: u64,
    /// The part of `self_ns` that tracing is estimated to have added.
    pub tracer_ns: u64,
    pub durations: Durations,
}

impl Usage {
    pub fn add(&mut self, other: &Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.self_ns = self.self_ns.saturating_add(other.self_ns);
        self.bytes_allocated = self.bytes_allocated.saturating_add(other.bytes_allocated);
        self.off_cpu_ns = self.off_cpu_ns.saturating_add(other.off_cpu_ns);
        self.tracer_ns = self.tracer_ns.saturating_add(other.tracer_ns);
        self.durations.add(&other.durations);
    }
}

/// What is known of a process's calls besides each function's [`Usage`].
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Timing {
    pub tree: CallTree,
    pub slowest: Vec<SlowCall>,
    /// What tracing adds to a call, if that was measured.
    pub call_cost_ns: Option<u32>,
    /// Whether time off the CPU was recorded.
    pub has_off_cpu: bool,
}

impl Timing {
    /// Adds slow calls, and keeps those that stand out most from the process's `usage`.
    fn add_slow<'a>(&mut self, others: impl Iterator<Item = &'a SlowCall>, usage: &BTreeMap<Function, Usage>) {
        let medians: HashMap<_, _> =
            usage.iter().map(|(function, usage)| (function, usage.durations.median_ns())).collect();
        let mut all = Vec::from_iter(self.slowest.iter());
        others.for_each(|call| all.push(call));
        all.sort_by_cached_key(|call| call.rank_by(medians.get(&*call.own.function).copied().flatten()));
        self.slowest = all.into_iter().take(MAX_FOR_A_PROCESS).cloned().collect();
    }

    /// Adds another process's. `usage` is that of both.
    pub fn add(&mut self, other: &Self, usage: &BTreeMap<Function, Usage>) {
        self.tree.add_paths(&other.tree.paths, |function| other.tree.name(function));
        self.add_slow(other.slowest.iter(), usage);
        self.call_cost_ns = self.call_cost_ns.or(other.call_cost_ns);
        self.has_off_cpu |= other.has_off_cpu;
    }
}

/// What a call keeps while it is suspended.
struct Progress {
    tid: u32,
    start_ns: u64,
    arguments: Option<KeptValues>,
    /// The times of its earlier laps.
    elapsed_ns: u64,
    off_cpu_ns: u64,
}

struct Open {
    callee: usize,
    node: u32,
    bytes_before: u64,
    watch: Stopwatch,
    progress: Progress,
}

#[derive(Default)]
struct Thread {
    open: Vec<Open>,
    /// For each callee, how many of the open calls are of it.
    depths: Vec<u32>,
    /// When its innermost call last changed.
    changed_ns: u64,
    bytes: u64,
}

#[derive(Default)]
struct Sums {
    usage: Usage,
    /// How many recorded calls its own calls have made.
    inner_calls: u64,
    slowest: Slowest,
}

/// The calls of one image so far.
#[derive(Default)]
pub struct ImageCalls {
    /// By [`Callee::index`](trace::read::Callee::index).
    sums: Vec<Sums>,
    paths: Paths,
    /// By stack pointer and callee. Regions all have the same stack pointer, and the last to be suspended is the first to resume.
    suspended: HashMap<(u64, usize), Vec<Progress>>,
    pub call_cost_ns: Option<u32>,
    has_off_cpu: bool,
}

/// Follows the open calls of every thread. Each image has its [`ImageCalls`], which are passed in.
#[derive(Default)]
pub struct Functions {
    /// By [`Callee::index`](trace::read::Callee::index).
    names: Vec<Arc<Function>>,
    /// By [`Event::track`]. A thread is here only while it has a call open.
    threads: Vec<Option<Box<Thread>>>,
    spare: Option<Box<Thread>>,
}

impl Functions {
    #[inline(always)]
    pub fn allocated(&mut self, track: usize, bytes: u64) {
        if let Some(Some(thread)) = self.threads.get_mut(track) {
            thread.bytes = thread.bytes.wrapping_add(bytes);
        }
    }

    /// Charges a wait to a thread's innermost call.
    pub fn waited(&mut self, calls: &mut ImageCalls, track: usize, nanoseconds: u64) {
        calls.has_off_cpu = true;
        if let Some(innermost) = self.threads.get_mut(track).and_then(|thread| thread.as_mut()?.open.last_mut()) {
            innermost.watch.wait(nanoseconds);
        }
    }

    #[inline(always)]
    pub fn enter(&mut self, calls: &mut ImageCalls, event: &Event<'_>) {
        let What::Enter { callee, resumed, stack_pointer, arguments } = event.what else { return };
        let own = &mut grow_to(&mut calls.sums, callee.index).usage;
        if own.calls == 0 {
            *grow_to(&mut self.names, callee.index) = Arc::new(callee.function.clone());
        }
        own.calls += u64::from(!resumed);
        let thread =
            grow_to(&mut self.threads, event.track).get_or_insert_with(|| self.spare.take().unwrap_or_default());
        if let Some(caller) = thread.open.last() {
            calls.add_own_time(caller, event.time_ns - thread.changed_ns);
            calls.sums[caller.callee].inner_calls += u64::from(!resumed);
        }
        thread.changed_ns = event.time_ns;
        *grow_to(&mut thread.depths, callee.index) += 1;
        let node = calls.paths.child(thread.open.last().map_or(ROOT, |caller| caller.node), callee.index as u32);
        calls.paths.nodes[node as usize].calls += u64::from(!resumed);
        let earlier = if resumed { calls.resume((stack_pointer, callee.index)) } else { None };
        let progress = earlier.unwrap_or_else(|| Progress {
            tid: event.tid,
            start_ns: event.time_ns,
            arguments: arguments.map(KeptValues::of),
            elapsed_ns: 0,
            off_cpu_ns: 0,
        });
        let watch = Stopwatch::start(event.time_ns);
        thread.open.push(Open { callee: callee.index, node, bytes_before: thread.bytes, watch, progress });
    }

    /// Ends the thread's innermost call, and returns how long it has run since it was entered or resumed.
    #[inline(always)]
    pub fn leave(&mut self, calls: &mut ImageCalls, info: &Info, event: &Event<'_>) -> Option<u64> {
        let What::Leave { how, stack_pointer, result, .. } = event.what else { return None };
        let thread = self.threads.get_mut(event.track)?.as_mut()?;
        let open = thread.open.pop()?;
        calls.add_own_time(&open, event.time_ns - thread.changed_ns);
        thread.changed_ns = event.time_ns;
        let Open { callee, node, bytes_before, watch, mut progress } = open;
        let lap = watch.stop(event.time_ns, thread.open.last_mut().map(|caller| &mut caller.watch));
        let node = &mut calls.paths.nodes[node as usize];
        node.off_cpu_ns = node.off_cpu_ns.saturating_add(lap.own_off_cpu_ns);
        let Sums { usage, slowest, .. } = &mut calls.sums[callee];
        thread.depths[callee] -= 1;
        if thread.depths[callee] == 0 {
            usage.total_ns = usage.total_ns.saturating_add(lap.elapsed_ns);
            usage.off_cpu_ns = usage.off_cpu_ns.saturating_add(lap.off_cpu_ns);
            usage.bytes_allocated = usage.bytes_allocated.saturating_add(thread.bytes.wrapping_sub(bytes_before));
        }
        progress.elapsed_ns += lap.elapsed_ns;
        progress.off_cpu_ns += lap.off_cpu_ns;
        if how == Leaving::Suspended {
            calls.suspended.entry((stack_pointer, callee)).or_default().push(progress);
        } else {
            usage.durations.record(progress.elapsed_ns);
            if progress.elapsed_ns > slowest.floor_ns {
                slowest.insert(SlowCall {
                    result: result.map(KeptValues::of),
                    pid: info.pid,
                    rank: info.rank,
                    end_ns: event.time_ns,
                    is_open: how == Leaving::Ended,
                    ..slow_call(&self.names, callee, progress, &thread.open)
                });
            }
        }
        if thread.open.is_empty() {
            self.spare = self.threads[event.track].take();
        }
        Some(lap.elapsed_ns)
    }

    /// Adds an image's calls to those of its process.
    pub fn settle(&self, calls: &ImageCalls, usage: &mut BTreeMap<Function, Usage>, timing: &mut Timing) {
        for (function, sums) in self.names.iter().zip(&calls.sums).filter(|(_, sums)| sums.usage.calls > 0) {
            // About half of a call's cost falls between its two stamps, and the rest to its caller.
            let halves = sums.usage.calls + sums.inner_calls;
            let added_ns = halves.saturating_mul(calls.call_cost_ns.unwrap_or(0).into()) / 2;
            let own = Usage { tracer_ns: added_ns.min(sums.usage.self_ns), ..sums.usage.clone() };
            usage.entry(Function::clone(function)).or_default().add(&own);
        }
        timing.tree.add_paths(&calls.paths, |callee| &self.names[callee as usize].name);
        timing.tree.put_away();
        timing.add_slow(calls.sums.iter().flat_map(|sums| &sums.slowest.calls), usage);
        timing.call_cost_ns = calls.call_cost_ns.or(timing.call_cost_ns);
        timing.has_off_cpu |= calls.has_off_cpu;
    }
}

#[cold]
fn slow_call(names: &[Arc<Function>], callee: usize, progress: Progress, callers: &[Open]) -> SlowCall {
    let invocation = |callee: usize, arguments| Invocation { function: Arc::clone(&names[callee]), arguments };
    let innermost = callers.iter().rev().take(MAX_CALLERS);
    SlowCall {
        own: invocation(callee, progress.arguments),
        callers: innermost.map(|caller| invocation(caller.callee, caller.progress.arguments.clone())).collect(),
        has_more_callers: callers.len() > MAX_CALLERS,
        tid: progress.tid,
        start_ns: progress.start_ns,
        duration_ns: progress.elapsed_ns,
        off_cpu_ns: progress.off_cpu_ns,
        ..SlowCall::default()
    }
}

impl ImageCalls {
    #[inline(always)]
    fn add_own_time(&mut self, open: &Open, nanoseconds: u64) {
        for own in [&mut self.sums[open.callee].usage.self_ns, &mut self.paths.nodes[open.node as usize].self_ns] {
            *own = own.saturating_add(nanoseconds);
        }
    }

    #[cold]
    fn resume(&mut self, key: (u64, usize)) -> Option<Progress> {
        let mut all = self.suspended.remove(&key)?;
        let last = all.pop();
        self.suspended.extend((!all.is_empty()).then_some((key, all)));
        last
    }
}
