//! The own time of each path of calls in each period, and the calls that are long enough to draw.

use std::cmp::Reverse;
use std::convert::Infallible;

use foldhash::HashMap;
use trace::read::{Event, Image, What};

use crate::View;
use crate::stacks::Stack;
use crate::summary::{CallTree, Cell, ROOT, SPACES, Summary};
use crate::sums::Sums;

/// The number of the space that calls have among the cells. Their stacks are nodes of a tree, their blocks are calls, and
/// their bytes are nanoseconds.
pub const CALLS: usize = SPACES.len();
/// A call is drawn if it takes one in this many parts of the run, and is nested less deeply than this.
const PARTS: u64 = 2000;
const MAX_DEPTH: usize = 8;
const MAX_SPANS: usize = 40_000;

/// One call, in a lane under the timeline.
pub struct Span {
    pub process: u32,
    pub tid: u32,
    pub depth: usize,
    pub node: u32,
    pub start_ns: u64,
    pub end_ns: u64,
}

#[derive(Default)]
pub struct Calls {
    pub tree: CallTree,
    pub cells: Vec<Cell>,
    pub spans: Vec<Span>,
    /// Whether the cells have their periods.
    pub are_timed: bool,
}

struct Open {
    node: u32,
    born: u8,
    start_ns: u64,
}

struct Thread {
    process: u32,
    /// Its ID, if its memory is told apart too.
    own_tid: Option<u32>,
    open: Vec<Open>,
    changed_ns: u64,
}

struct Slicer<'a> {
    summary: &'a Summary,
    moments_ns: &'a [u64],
    /// The period of the latest event.
    period: usize,
    threads: HashMap<usize, Thread>,
    /// By [`Callee::index`](trace::read::Callee::index).
    functions: HashMap<usize, u32>,
    /// Calls and nanoseconds.
    sums: HashMap<CellKey, [u64; 2]>,
    calls: Calls,
}

/// A process, thread and node, the period of the call's entry, and the period that is counted.
type CellKey = (u32, Option<u32>, u32, u8, u8);

fn thread_of(summary: &Summary, image: &Image, tid: u32) -> Thread {
    let is_its = |last: &Image| {
        (last.name.space, last.name.pid) == (image.name.space, image.name.pid) && last.start_ns >= image.start_ns
    };
    let process = summary.processes.iter().position(|process| is_its(&process.image)).unwrap_or(0);
    let is_apart = summary.histories.iter().any(|history| history.threads_of(process).contains(&tid));
    Thread { process: process as u32, own_tid: is_apart.then_some(tid), open: Vec::new(), changed_ns: 0 }
}

impl Slicer<'_> {
    fn add(&mut self, images: &[Image], event: &Event<'_>) {
        let (What::Enter { callee, .. } | What::Leave { callee, .. }) = event.what else { return };
        let Self { moments_ns, sums, calls, .. } = self;
        while self.period + 2 < moments_ns.len() && event.time_ns >= moments_ns[self.period + 1] {
            self.period += 1;
        }
        let thread =
            self.threads.entry(event.track).or_insert_with(|| thread_of(self.summary, &images[event.image], event.tid));
        if let Some(&Open { node, born, .. }) = thread.open.last() {
            let mut end_ns = event.time_ns;
            for period in (usize::from(born)..=self.period).rev() {
                let start_ns = if period == usize::from(born) {
                    thread.changed_ns
                } else {
                    thread.changed_ns.max(moments_ns[period])
                };
                sums.entry((thread.process, thread.own_tid, node, born, period as u8)).or_default()[1] +=
                    end_ns.saturating_sub(start_ns);
                end_ns = start_ns;
                if start_ns == thread.changed_ns {
                    break;
                }
            }
        }
        thread.changed_ns = event.time_ns;
        if let What::Enter { resumed, .. } = event.what {
            let function =
                *self.functions.entry(callee.index).or_insert_with(|| calls.tree.number_of(&callee.function.name));
            let node = calls.tree.paths.child(thread.open.last().map_or(ROOT, |caller| caller.node), function);
            let born = self.period as u8;
            sums.entry((thread.process, thread.own_tid, node, born, born)).or_default()[0] += u64::from(!resumed);
            thread.open.push(Open { node, born, start_ns: event.time_ns });
        } else if let Some(Open { node, start_ns, .. }) = thread.open.pop()
            && thread.open.len() < MAX_DEPTH
            && event.time_ns.saturating_sub(start_ns) > (moments_ns[moments_ns.len() - 1] - moments_ns[0]) / PARTS
        {
            let depth = thread.open.len();
            calls.spans.push(Span {
                process: thread.process,
                tid: event.tid,
                depth,
                node,
                start_ns,
                end_ns: event.time_ns,
            });
        }
    }
}

impl Calls {
    /// Those of a summary, all in the first period.
    pub fn of_whole(summary: &Summary) -> Self {
        let mut calls = Self::default();
        for (process, own) in (0..).zip(summary.processes.iter().map(|process| &process.timing.tree)) {
            let numbers = calls.tree.add_paths(&own.paths, |function| own.name(function));
            calls.cells.extend(own.paths.nodes.iter().zip(numbers).map(|(node, number)| Cell {
                space: CALLS,
                stack: Stack(number),
                process,
                amounts: [node.calls, node.self_ns, 0, 0, 0],
                ..Cell::default()
            }));
        }
        calls
    }

    /// Reads the events again, if there are calls among them.
    pub fn of(sums: &Sums<'_>, view: Option<&View>, moments_ns: &[u64]) -> Self {
        let summary = sums.summary;
        let Some(view) = view.filter(|_| summary.processes.iter().any(|process| !process.usage.is_empty())) else {
            return Self::of_whole(summary);
        };
        let mut slicer = Slicer {
            summary,
            moments_ns,
            period: 0,
            threads: HashMap::default(),
            functions: HashMap::default(),
            sums: HashMap::default(),
            calls: Self { are_timed: true, ..Self::default() },
        };
        let Ok(_) = view.replay(&sums.options.search, &mut |event| {
            slicer.add(view.images(), event);
            Ok::<_, Infallible>(())
        });
        let mut calls = slicer.calls;
        calls.cells.extend(slicer.sums.into_iter().map(|((process, tid, node, born, period), [count, self_ns])| {
            Cell { space: CALLS, stack: Stack(node), process, tid, born, period, amounts: [count, self_ns, 0, 0, 0] }
        }));
        calls.spans.sort_by_key(|span| Reverse(span.end_ns - span.start_ns));
        calls.spans.truncate(MAX_SPANS);
        calls
    }
}
