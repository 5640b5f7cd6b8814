//! Joins summaries of different processes of one run.

use trace::read::keep_innermost_ranks;

use super::{Curve, Growing, Ledger, Summary};
use crate::stacks::Stack;

/// How one ledger takes in another: [`Ledger::absorb`] or [`Ledger::add_counts`].
type Addition = fn(&mut Ledger, &Ledger, usize, &dyn Fn(Stack) -> Stack);

/// The parts of a summary that are relative to its own start.
struct Timeline {
    wall_ns: u64,
    duration_ns: u64,
    curve: Curve,
}

impl Summary {
    fn timeline(&self) -> Option<Timeline> {
        let timeline = Timeline { wall_ns: self.wall_ns, duration_ns: self.duration_ns, curve: self.curve.clone() };
        (!self.processes.is_empty()).then_some(timeline)
    }

    /// Adds everything of `other` but its timeline and its stacks, each of which has the number at its index in `numbers`.
    pub(super) fn join(&mut self, mut other: Self, numbers: &[Stack], add: Addition) {
        let first = self.processes.len();
        let renumbered = |stack: Stack| numbers.get(stack.index()).copied().unwrap_or_default();
        for (space, within, ledger) in other.pools() {
            add(self.pool_mut(space, within), ledger, first, &renumbered);
        }
        for process in &mut other.processes {
            let readings = process.resident.iter_mut().chain(&mut process.most_resident);
            let resident = readings
                .flat_map(|resident| resident.mappings.iter_mut().chain(&mut resident.untouched))
                .map(|(stack, _)| stack);
            let failed = process
                .gpu_failures
                .iter_mut()
                .flat_map(|one| one.holders.iter_mut().map(|(stack, _)| stack).chain([&mut one.stack]));
            let failed_tensors = (process.tensors.failures.iter_mut())
                .flat_map(|one| one.holders.iter_mut().map(|(stack, _)| stack).chain([&mut one.stack]));
            let others = process
                .largest_blocks
                .iter_mut()
                .map(|block| &mut block.stack)
                .chain(process.crash.iter_mut().map(|(_, stack)| stack));
            resident.chain(failed).chain(failed_tensors).chain(others).for_each(|stack| *stack = renumbered(*stack));
            process.account.iter_mut().for_each(|account| account.renumber(renumbered));
            process.scan.iter_mut().for_each(|scan| scan.renumber(|stack| renumbered(Stack(stack)).0));
        }
        self.add_growth(other.growing.into_iter().map(|one| Growing { stack: renumbered(one.stack), ..one }));
        self.processes.append(&mut other.processes);
        for history in &mut other.histories {
            history.renumber(|process| process.saturating_add(first as u32), renumbered);
        }
        self.histories.append(&mut other.histories);
        self.running |= other.running;
        self.is_catching_up |= other.is_catching_up;
        self.coverage.absorb(other.coverage);
        self.gaps.append(&mut other.gaps);
        other.remarks.retain(|remark| !self.remarks.contains(remark));
        self.remarks.append(&mut other.remarks);
        self.lost_events = self.lost_events.saturating_add(other.lost_events);
    }

    /// Adds summaries of other processes of the same run.
    pub fn add_all(&mut self, others: Vec<Self>) {
        let mut timelines = Vec::from_iter(self.timeline());
        let first_ns = others.iter().chain([&*self]).filter_map(|one| Some(one.timeline()?.wall_ns)).min();
        let shift = |summary: &mut Self| {
            let offset_ns = summary.wall_ns.saturating_sub(first_ns.unwrap_or(0));
            summary
                .histories
                .iter_mut()
                .for_each(|history| history.offset_ns = history.offset_ns.saturating_add(offset_ns));
        };
        shift(self);
        for mut other in others {
            shift(&mut other);
            let Some(numbers) = self.stacks.absorb(&other.stacks) else {
                self.gaps.push("the stacks in a file of totals are damaged".into());
                continue;
            };
            timelines.extend(other.timeline());
            keep_innermost_ranks(other.processes.iter_mut().map(|process| &mut process.image));
            self.join(other, &numbers, Ledger::absorb);
        }
        let Some(first_ns) = first_ns.filter(|_| !timelines.is_empty()) else { return };
        self.wall_ns = first_ns;
        let start_ns = |timeline: &Timeline| timeline.wall_ns - first_ns;
        self.curve =
            Curve::sum(&Vec::from_iter(timelines.iter().map(|timeline| (start_ns(timeline), &timeline.curve))));
        let ends = timelines.iter().map(|timeline| start_ns(timeline).saturating_add(timeline.duration_ns));
        self.duration_ns = ends.max().unwrap_or(0);
        if timelines.len() > 1 {
            self.remarks.push("the ranks were added up apart, so the peak of the job is the sum of theirs".into());
        }
    }
}
