//! Makes the summary of some processes, or of some time, out of a summary of the whole.

use std::collections::BTreeMap;
use std::ops::Range;

use glob::Pattern;

use super::{Flow, History, Key, Period, Selection};
use crate::stacks::Stack;
use crate::summary::curve::Level;
use crate::summary::growth::growing;
use crate::summary::trend::Span;
use crate::summary::{Curve, Ledger, Process, SERIES, SPACES, Summary, Totals, runs_any_of};
use crate::words::duration;

/// A part of a run. The default is all of it.
#[derive(Clone, Copy, Default)]
pub struct Part<'a> {
    pub pids: &'a [u32],
    pub ranks: &'a [u32],
    pub programs: &'a [Pattern],
    pub from_ns: Option<u64>,
    pub to_ns: Option<u64>,
}

impl Part<'_> {
    fn has(&self, process: &Process) -> bool {
        let info = &process.image.info;
        (self.pids.is_empty() || process.folded == 0 && self.pids.contains(&info.pid))
            && (self.ranks.is_empty() || info.rank.is_some_and(|rank| self.ranks.contains(&rank)))
            && runs_any_of(info, self.programs)
    }

    /// The same part, for a summary that begins this long after the trace.
    pub fn seen_from(self, start_ns: u64) -> Self {
        let [from_ns, to_ns] = [self.from_ns, self.to_ns].map(|time| Some(time?.saturating_sub(start_ns)));
        Self { from_ns, to_ns, ..self }
    }
}

/// A process and a stack.
type Owner = (usize, Stack);

fn owner(key: Key) -> Owner {
    (key.process as usize, key.stack)
}

impl History {
    /// The number of periods before the boundary that is nearest to a time.
    pub(super) fn boundary_near(&self, time_ns: u64) -> usize {
        (0..=self.periods.len()).rev().min_by_key(|&index| self.start_ns(index).abs_diff(time_ns)).unwrap_or(0)
    }

    /// The periods that best match a time. A time that lies within one period gets that.
    fn periods_of(&self, part: &Part<'_>) -> Range<usize> {
        let start = part.from_ns.map_or(0, |from_ns| self.boundary_near(from_ns));
        let end = self.boundary_near(part.to_ns.unwrap_or(u64::MAX));
        let around = self.periods.partition_point(|period| period.end_ns <= part.from_ns.unwrap_or(0));
        if start < end { start..end } else { around..self.periods.len().min(around + 1) }
    }

    /// Keeps only some processes, under new numbers, and only the blocks that were allocated in some periods.
    fn retain(&mut self, number: impl Fn(u32) -> Option<u32>, periods: Range<usize>) {
        self.periods.truncate(periods.end);
        let first_tick = self.periods.get(periods.start).map(|period| period.first_tick);
        let kept = |key: Key| Some(Key { process: number(key.process)?, ..key });
        for period in &mut self.periods {
            let young = period.flows.iter().filter(|(key, _)| first_tick.is_some_and(|tick| key.born >= tick));
            period.flows = Vec::from_iter(young.filter_map(|&(key, flow)| Some((kept(key)?, flow)))).into();
            period.resident =
                period.resident.iter().filter_map(|&(process, bytes)| Some((number(process)?, bytes))).collect();
        }
        for list in [&mut self.peaks, &mut self.peak_times] {
            *list = list.iter().filter_map(|&(key, value)| Some((kept(key)?, value))).collect();
        }
    }

    /// The sum of each owner's flows in a pool, over the first `periods`.
    fn sums(&self, pool: u16, periods: usize) -> BTreeMap<Owner, Flow> {
        let mut sums = BTreeMap::<_, Flow>::new();
        let flows = self.periods[..periods].iter().flat_map(|period| &*period.flows);
        flows
            .filter(|(key, _)| key.pool == pool)
            .for_each(|&(key, flow)| sums.entry(owner(key)).or_default().add(flow));
        sums
    }

    /// What a pool held at the end of each period. An ended process counts in its last period with what it left.
    fn levels(&self, pool: Option<u16>) -> Vec<u64> {
        let mut sum = Flow::default();
        let level = |period: &Period| {
            let Flow { left_blocks, left_bytes, .. } = sum;
            period.flows.iter().filter(|(key, _)| Some(key.pool) == pool).for_each(|&(_, flow)| sum.add(flow));
            Flow { left_blocks, left_bytes, ..sum }.held(false).1
        };
        self.periods.iter().map(level).collect()
    }

    /// When the highest of a pool's [`Self::levels`] was, and each owner's part of that.
    fn highest_level(&self, pool: u16) -> (u64, BTreeMap<Owner, u64>) {
        let highest = self.levels(Some(pool)).into_iter().enumerate().rev().max_by_key(|&(_, bytes)| bytes);
        let Some((index, _)) = highest else { return Default::default() };
        let before = self.sums(pool, index);
        let part = |(owner, sum): (Owner, Flow)| {
            let Flow { left_blocks, left_bytes, .. } = before.get(&owner).copied().unwrap_or_default();
            (owner, Flow { left_blocks, left_bytes, ..sum }.held(false).1)
        };
        (self.periods[index].end_ns, self.sums(pool, index + 1).into_iter().map(part).collect())
    }

    /// When the last of the processes' own peaks in a pool was, and each owner's part of those.
    fn own_peaks(&self, pool: u16) -> (u64, BTreeMap<Owner, u64>) {
        let times = self.peak_times.iter().filter(|(key, _)| key.pool == pool).map(|&(_, time_ns)| time_ns);
        let peaks = self.peaks.iter().filter(|(key, _)| key.pool == pool).map(|&(key, bytes)| (owner(key), bytes));
        (times.max().unwrap_or(0), peaks.collect())
    }

    /// A pool's ledger. Its leaks are put down to the same allocating functions as in the ledger of the `whole`.
    fn ledger(&self, pool: u16, whole: &Ledger, is_timed: bool) -> Ledger {
        let (peak_time_ns, at_peak) = if is_timed { self.highest_level(pool) } else { self.own_peaks(pool) };
        let rows = self.sums(pool, self.periods.len()).into_iter().map(|((process, stack), flow)| {
            let (leaked_blocks, leaked_bytes) = flow.held(true);
            let totals = Totals {
                allocations: flow.allocations,
                bytes_allocated: flow.bytes,
                peak_bytes: at_peak.get(&(process, stack)).copied().unwrap_or(0),
                leaked_bytes,
                leaked_blocks,
                short_lived: flow.short_lived,
            };
            (process, whole.row_with(stack, totals))
        });
        let mut ledger = Ledger::of(rows);
        ledger.peak_time_ns = peak_time_ns;
        ledger
    }

    fn curve(&self, has_resident: bool) -> Curve {
        let resident = |period: &Period| period.resident.iter().fold(0, |sum, (_, bytes)| bytes.saturating_add(sum));
        let series = SERIES.map(|name| match name {
            "rss" if has_resident => self.periods.iter().map(resident).collect(),
            _ => self.levels(self.pool_of(name)),
        });
        let mut curve = Curve::default();
        for (index, period) in self.periods.iter().enumerate() {
            let levels = series.each_ref().map(|levels| Level { high: levels[index], held: levels[index] });
            curve.extend(period.end_ns, levels, period.end_ns);
        }
        curve
    }

    /// What each stack of a space held in equal steps, and their length. They go from its first allocation to the last
    /// period in which it held more than in the one before.
    fn spans(&self, space: &str) -> (Vec<(Stack, Vec<Span>)>, u64) {
        const STEPS: u64 = 40;
        let levels = self.levels(self.pool_of(space));
        let start_ns = self.start_ns(levels.iter().take_while(|&&bytes| bytes == 0).count());
        let last = levels.iter().rposition(|&bytes| bytes > 0).unwrap_or(0);
        let last = (last - last / 4..=last).max_by_key(|&period| levels.get(period).copied()).unwrap_or(last);
        let step_ns = self.start_ns(last.min(levels.len())).saturating_sub(start_ns) / STEPS;
        let span = |closes: &[u64], step: u64| {
            let time_ns = start_ns + step * step_ns;
            let period = self.periods.partition_point(|period| period.end_ns < time_ns);
            let [before, after] =
                [period.wrapping_sub(1), period].map(|at| closes.get(at).map_or(0.0, |&held| held as f64));
            let share = (time_ns - self.start_ns(period)) as f64
                / (self.start_ns(period + 1) - self.start_ns(period)).max(1) as f64;
            let close = (before + (after - before) * share) as u64;
            Span { floor: close, close }
        };
        let all = self.held_by_stack(&Selection { space, process: None, since_mark: false, with_left: false });
        let spans = |(stack, closes): (Stack, Vec<u64>)| (stack, (1..=STEPS).map(|step| span(&closes, step)).collect());
        (all.into_iter().filter(|_| step_ns > 0).map(spans).collect(), step_ns)
    }

    /// Gives processes the figures of the periods that are left, and takes away those that are not kept by time.
    fn recount(&self, processes: &mut [Process]) {
        for process in &mut *processes {
            *process = Process { folded: process.folded, ..Process::new(process.image.clone(), None) };
            process.image.info.wants_scan = false;
        }
        for &(key, flow) in self.periods.iter().flat_map(|period| &*period.flows) {
            if let Some(pool) = self.pools.get(key.pool as usize).filter(|pool| pool.within.is_none())
                && let Some(calls) = processes[key.process as usize].calls_in(&pool.space)
            {
                calls.frees = calls.frees.wrapping_add(flow.frees);
            }
        }
    }
}

impl Summary {
    /// The summary of a part. It must be one launcher's, as it was before any other was added to it.
    pub fn narrowed(mut self, part: &Part<'_>) -> Self {
        let is_timed = part.from_ns.or(part.to_ns).is_some();
        let chosen = Vec::from_iter((0..self.processes.len()).filter(|&index| part.has(&self.processes[index])));
        let is_found = |&pid: &u32| chosen.iter().any(|&index| self.processes[index].image.info.pid == pid);
        if self.processes.iter().any(|process| process.folded > 0) && !part.pids.iter().all(is_found) {
            self.remarks
                .push("some ended processes are counted only with their program, and --pid cannot find those".into());
        }
        if self.processes.is_empty() || chosen.len() == self.processes.len() && !is_timed {
            return self;
        }
        let Some(mut history) = self.histories.pop().filter(|_| !chosen.is_empty()) else {
            let gaps =
                Vec::from_iter((!chosen.is_empty()).then(|| "totals of an earlier release cannot be narrowed".into()));
            return Self { gaps, remarks: self.remarks, ..Self::default() };
        };
        let periods = if is_timed { history.periods_of(part) } else { 0..history.periods.len() };
        let [from, to] = [periods.start, periods.end].map(|boundary| duration(history.start_ns(boundary)));
        history.retain(|process| chosen.binary_search(&(process as usize)).ok().map(|new| new as u32), periods);

        self.processes = chosen.iter().map(|&index| self.processes[index].clone()).collect();
        for (number, pool) in history.pools.iter().enumerate() {
            if let Some(ledger) = self.ledger_mut(&pool.space, pool.within) {
                *ledger = history.ledger(number as u16, ledger, is_timed);
            }
        }
        self.gpu.places.retain(|_, ledger| ledger.whole().allocations > 0);
        self.tensors.devices.retain(|_, ledger| ledger.whole().allocations > 0);
        self.curve = history.curve(part.from_ns.is_none());
        self.growing.clear();
        for space in SPACES {
            let (stacks, step_ns) = history.spans(space);
            self.add_growth(growing(space, stacks, step_ns, self.is_sampled(space)));
        }
        self.running &= self.processes.iter().any(|process| process.image.running);
        if is_timed {
            history.recount(&mut self.processes);
            self.duration_ns = history.end_ns();
            self.remarks.push(format!(
                "totals are kept by periods, and these are from {from} to {to}: a peak is the most that was held at the \
                 end of a period, and calls, failures and the parts of RSS are left out"
            ));
        } else if self.processes.len() > 1 {
            self.remarks.push("in totals, the peak of some of the processes is the sum of their own peaks".into());
        }
        self.histories = vec![history];
        self
    }
}
