//! The figures that a page selects from, and the stacks that they are of.
//!
//! A page has a bound on its size. Past that, the stacks that matter least become one, which says so.

use std::rc::Rc;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use serde_json::{Value, json};

use super::Origin;
use super::calls::{CALLS, Calls};
use super::columns::Columns;
use super::forest::{FrameTable, Tree};
use crate::Frames;
use crate::stacks::Stack;
use crate::summary::{CallTree, Cell, Summary};
use crate::sums::{Measure, Sums};
use crate::symbols::Frame;
use crate::words::count;

const MAX_CELLS: usize = 1_250_000;
const MAX_NODES: usize = 2_500_000;
/// The most periods that the numbers in a [`Cell`] can tell apart.
const MAX_PERIODS: usize = u8::MAX as usize;

/// The kinds of stack. Each has its own numbers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Memory,
    Calls,
    OldMemory,
    OldCalls,
}

/// Bytes at a peak, of one process or of all.
struct Peak {
    space: usize,
    process: Option<u32>,
    stack: Stack,
    bytes: u64,
}

/// How much a stack matters, and how much room it takes.
#[derive(Clone, Copy, Default)]
struct Claim {
    share: f32,
    cells: u32,
}

pub struct Figures {
    moments_ns: Vec<u64>,
    cells: Vec<Cell>,
    peaks: Vec<Peak>,
    calls: Calls,
    /// The other trace's, all in one period.
    old_cells: Vec<Cell>,
    old_peaks: Vec<Peak>,
    old_tree: CallTree,
    /// By kind and stack: its number in the page. 0 stands for all that are left out.
    numbers: [Vec<u32>; 4],
    left_out: usize,
}

fn kind_of(space: usize, is_old: bool) -> Kind {
    [[Kind::Memory, Kind::Calls], [Kind::OldMemory, Kind::OldCalls]][usize::from(is_old)][usize::from(space == CALLS)]
}

/// The cells of a summary as if it had one process and one period.
fn whole_cells(summary: &Summary) -> Vec<Cell> {
    let rows = summary.spaces().into_iter().enumerate().flat_map(|(space, (_, ledger))| {
        ledger.stacks().map(move |(stack, totals)| {
            let gone_bytes = totals.bytes_allocated.wrapping_sub(totals.leaked_bytes);
            let amounts = [totals.allocations, totals.bytes_allocated, gone_bytes, 0, totals.short_lived];
            Cell { space, stack, amounts, ..Cell::default() }
        })
    });
    rows.collect()
}

fn whole_peaks(summary: &Summary) -> Vec<Peak> {
    let rows = summary.spaces().into_iter().enumerate().flat_map(|(space, (_, ledger))| {
        ledger.stacks().map(move |(stack, totals)| Peak { space, process: None, stack, bytes: totals.peak_bytes })
    });
    rows.filter(|peak| peak.bytes > 0).collect()
}

fn made_up(name: String) -> Rc<Frame> {
    Rc::new(Frame { function: name, is_runtime: true, ..Frame::default() })
}

/// The stacks all of whose leaks are suppressed.
fn suppressed(sums: &Sums<'_>) -> HashSet<Stack> {
    let ledgers = sums.summary.spaces().into_iter().filter(|_| !sums.options.suppressions.is_empty());
    let rows = ledgers.flat_map(|(_, ledger)| ledger.rows()).filter(|row| row.totals.leaked_bytes > 0);
    rows.map(|row| sums.counted(row, Measure::Leaked))
        .filter(|(_, totals)| totals.leaked_bytes == 0)
        .map(|(stack, _)| stack)
        .collect()
}

impl Figures {
    pub fn of(sums: &Sums<'_>, origin: &Origin<'_>) -> Self {
        let summary = sums.summary;
        let all_moments = summary.histories.iter().map(|history| history.moments_ns());
        let longest = all_moments.max_by_key(|moments| moments[moments.len() - 1] - moments[0]);
        let mut moments_ns = longest.filter(|moments| moments.len() > 1).unwrap_or(vec![0, 0]);
        moments_ns.truncate(MAX_PERIODS + 1);
        let last = moments_ns.len() - 1;
        moments_ns[0] = origin.filter.from_ns.filter(|_| origin.view.is_some()).unwrap_or(0).min(moments_ns[1]);
        moments_ns[last] = moments_ns[last].max(summary.duration_ns);
        let mut cells = Vec::new();
        summary.histories.iter().for_each(|history| cells.append(&mut history.cells(&moments_ns)));
        if summary.histories.is_empty() {
            cells = whole_cells(summary);
        }
        let mut calls = Calls::of(sums, origin.view, &moments_ns);
        cells.append(&mut calls.cells);
        let mut peaks = whole_peaks(summary);
        let own_peaks =
            summary.histories.iter().filter(|_| summary.processes.len() > 1).flat_map(|history| history.peaks());
        peaks.extend(own_peaks.map(|(space, process, stack, bytes)| Peak {
            space,
            process: Some(process),
            stack,
            bytes,
        }));
        let old = origin.old.map(|old| old.sums.summary);
        let Calls { tree: old_tree, cells: mut old_cells, .. } = old.map(Calls::of_whole).unwrap_or_default();
        old_cells.extend(old.into_iter().flat_map(whole_cells));
        let old_peaks = old.map(whole_peaks).unwrap_or_default();
        Self {
            moments_ns,
            cells,
            peaks,
            calls,
            old_cells,
            old_peaks,
            old_tree,
            numbers: Default::default(),
            left_out: 0,
        }
    }

    /// Every stack that has a figure or is `named`, from the one that matters most, with its number of cells.
    fn ranked(&self, named: &[Stack]) -> Vec<((Kind, Stack), u32)> {
        let mut claims: [Vec<Claim>; 4] = Default::default();
        let mut claim = |kind: Kind, stack: Stack, share: f32| {
            let all = &mut claims[kind as usize];
            all.resize(all.len().max(stack.index() + 1), Claim::default());
            all[stack.index()] = Claim { share: all[stack.index()].share + share, cells: all[stack.index()].cells + 1 };
        };
        for (cells, peaks, is_old) in [(&self.cells, &self.peaks, false), (&self.old_cells, &self.old_peaks, true)] {
            let mut wholes = [[1.0; 3]; CALLS + 1];
            for cell in cells {
                wholes[cell.space][0] += cell.amounts[0] as f64;
                wholes[cell.space][1] += cell.amounts[1] as f64;
            }
            peaks.iter().for_each(|peak| wholes[peak.space][2] += peak.bytes as f64);
            for &Cell { space, stack, amounts: [blocks, bytes, _, left_bytes, _], .. } in cells {
                let shares =
                    [blocks, bytes, left_bytes].into_iter().zip(wholes[space]).map(|(part, whole)| part as f64 / whole);
                claim(kind_of(space, is_old), stack, shares.sum::<f64>() as f32);
            }
            for peak in peaks {
                claim(kind_of(peak.space, is_old), peak.stack, (peak.bytes as f64 / wholes[peak.space][2]) as f32);
            }
        }
        named.iter().for_each(|&stack| claim(Kind::Memory, stack, f32::INFINITY));
        let kinds = [Kind::Memory, Kind::Calls, Kind::OldMemory, Kind::OldCalls].into_iter().zip(&claims);
        let all = kinds
            .flat_map(|(kind, claims)| (0..).zip(claims).map(move |(stack, &claim)| ((kind, Stack(stack)), claim)));
        let mut all = Vec::from_iter(all.filter(|(_, claim)| claim.cells > 0));
        all.sort_by(|(_, one), (_, other)| other.share.total_cmp(&one.share));
        all.into_iter().map(|(key, claim)| (key, claim.cells)).collect()
    }

    /// A tree of these stacks for each way to show frames. Fails with the number that there is room for.
    fn trees(
        &self,
        sides: [&Sums<'_>; 2],
        stacks: &[(Kind, Stack)],
        modes: &[Frames],
        frames: &mut FrameTable,
    ) -> Result<Vec<Tree>, usize> {
        let suppressed = sides.map(suppressed);
        let rest = frames.number(&made_up(format!("({})", count(self.left_out as u64, "smaller stack"))), sides[0]);
        let mut trees = Vec::from_iter(modes.iter().map(|_| Tree::default()));
        trees.iter_mut().for_each(|tree| tree.add([rest].into_iter()));
        let mut functions = HashMap::default();
        for (done, &(kind, stack)) in stacks.iter().enumerate() {
            let side = usize::from(kind >= Kind::OldMemory);
            for (tree, &mode) in trees.iter_mut().zip(modes) {
                let mut path = match kind {
                    Kind::Memory | Kind::OldMemory => sides[side].path_with(stack, mode),
                    Kind::Calls | Kind::OldCalls => {
                        let calls = [&self.calls.tree, &self.old_tree][side];
                        let names = calls
                            .paths
                            .outwards(stack.0)
                            .map(|node| calls.name(calls.paths.nodes[node as usize].function));
                        let new = |name: &str| Rc::new(Frame { function: name.into(), ..Frame::default() });
                        names.map(|name| Rc::clone(functions.entry(name).or_insert_with(|| new(name)))).collect()
                    }
                };
                if path.is_empty() {
                    path.push(made_up(
                        if mode == Frames::Python { "(no Python frame)" } else { "(no call stack)" }.into(),
                    ));
                }
                if matches!(kind, Kind::Memory | Kind::OldMemory) && suppressed[side].contains(&stack) {
                    path.push(made_up("(suppressed)".into()));
                }
                tree.add(path.iter().rev().map(|frame| frames.number(frame, sides[side])));
            }
            if trees.iter().map(Tree::nodes).sum::<usize>() > MAX_NODES {
                return Err(done);
            }
        }
        Ok(trees)
    }

    /// Chooses the stacks that the page has, numbers them, and stores their trees. Returns the frames.
    pub fn plant(
        &mut self,
        sums: &Sums<'_>,
        old: Option<&Sums<'_>>,
        named: Vec<Stack>,
        columns: &mut Columns,
    ) -> Value {
        let all_modes = Frames::ALL.map(|(_, mode)| mode);
        let modes = if sums.summary.stacks.has_any_python() { &all_modes[..] } else { &all_modes[..1] };
        let ranked = self.ranked(&named);
        // A peak takes less room than a cell, and a stack has about as many of either.
        let mut room = 2 * MAX_CELLS;
        let mut kept = ranked
            .iter()
            .take_while(|&&(_, cells)| room.checked_sub(cells as usize).map(|rest| room = rest).is_some())
            .count();
        loop {
            let mut stacks = Vec::from_iter(ranked[..kept].iter().map(|&(key, _)| key));
            stacks.sort_unstable();
            self.left_out = ranked.len() - kept;
            let mut frames = FrameTable::default();
            match self.trees([sums, old.unwrap_or(sums)], &stacks, modes, &mut frames) {
                Err(done) => kept = done / 4 * 3,
                Ok(trees) => {
                    for (number, (kind, stack)) in (1..).zip(stacks) {
                        self.numbers[kind as usize].resize(stack.index(), 0);
                        self.numbers[kind as usize].push(number);
                    }
                    trees.iter().zip(Frames::ALL).for_each(|(tree, (name, _))| tree.store(name, columns));
                    return frames.as_json(old.is_some());
                }
            }
        }
    }

    fn number(&self, kind: Kind, stack: Stack) -> u32 {
        self.numbers[kind as usize].get(stack.index()).copied().unwrap_or(0)
    }

    /// The page's number for a stack of the summary.
    pub fn number_of(&self, stack: Stack) -> u32 {
        self.number(Kind::Memory, stack)
    }

    fn store_cells(
        &self,
        mut cells: Vec<Cell>,
        is_old: bool,
        owners: &mut IndexSet<(u32, Option<u32>), RandomState>,
        columns: &mut Columns,
    ) {
        cells.iter_mut().for_each(|cell| cell.stack = Stack(self.number(kind_of(cell.space, is_old), cell.stack)));
        let key = |cell: &Cell| (cell.space, cell.stack, cell.process, cell.tid, cell.born, cell.period);
        cells.sort_unstable_by_key(key);
        cells.dedup_by(|cell, first| {
            let is_same = key(cell) == key(first);
            first
                .amounts
                .iter_mut()
                .zip(cell.amounts)
                .filter(|_| is_same)
                .for_each(|(sum, more)| *sum = sum.wrapping_add(more));
            is_same
        });
        let name = |column: &str| format!("{}.{column}", if is_old { "old.cells" } else { "cells" });
        columns.add(&name("space"), cells.iter().map(|cell| cell.space as u64));
        columns.add_rising(&name("stack"), cells.iter().map(|cell| cell.stack.0.into()));
        let mut owner = |cell: &Cell| if is_old { 0 } else { owners.insert_full((cell.process, cell.tid)).0 as u64 };
        columns.add(&name("owner"), cells.iter().map(&mut owner));
        columns.add(&name("born"), cells.iter().map(|cell| cell.born.into()));
        columns.add(&name("period"), cells.iter().map(|cell| cell.period.into()));
        for (index, amount) in ["blocks", "bytes", "goneBytes", "leftBytes", "shortLived"].into_iter().enumerate() {
            columns.add(&name(amount), cells.iter().map(|cell| cell.amounts[index]));
        }
    }

    fn store_peaks(&self, peaks: &[Peak], is_old: bool, columns: &mut Columns) {
        let name = |column: &str| format!("{}.{column}", if is_old { "old.peaks" } else { "peaks" });
        columns.add(&name("space"), peaks.iter().map(|peak| peak.space as u64));
        columns.add(&name("process"), peaks.iter().map(|peak| peak.process.map_or(u64::MAX, u64::from)));
        columns.add_rising(
            &name("stack"),
            peaks.iter().map(|peak| self.number(kind_of(peak.space, is_old), peak.stack).into()),
        );
        columns.add(&name("bytes"), peaks.iter().map(|peak| peak.bytes));
    }

    /// Stores the figures, and returns what is needed to read them.
    pub fn finish(&mut self, sums: &Sums<'_>, columns: &mut Columns) -> Value {
        let summary = sums.summary;
        let mut owners = IndexSet::default();
        for (cells, is_old) in [(std::mem::take(&mut self.cells), false), (std::mem::take(&mut self.old_cells), true)] {
            self.store_cells(cells, is_old, &mut owners, columns);
            self.store_peaks(if is_old { &self.old_peaks } else { &self.peaks }, is_old, columns);
        }
        let span = |span: &super::calls::Span| {
            let stack = self.number(Kind::Calls, Stack(span.node));
            json!([span.process, span.tid, span.depth, stack, span.start_ns, span.end_ns])
        };
        json!({
            "moments": self.moments_ns,
            "owners": owners,
            "hasProcesses": !summary.histories.is_empty(),
            "hasTimedCalls": self.calls.are_timed,
            "spans": Value::from_iter(self.calls.spans.iter().map(span)),
            "resident": Vec::from_iter(summary.histories.iter().flat_map(|history| history.resident_at(&self.moments_ns))),
            "leftOut": self.left_out,
        })
    }
}
