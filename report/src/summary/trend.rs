//! What a ledger and each of its stacks have held, in a bounded number of equal steps.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::curve::Level;
use crate::stacks::Stack;

const MAX_STEPS: usize = 64;
const FIRST_STEP_NS: u64 = 50_000;
/// How many stacks a [`Course`] keeps.
const MAX_RISERS: usize = 16;

/// What one stack held in one step.
#[derive(Clone, Copy, Default)]
pub struct Span {
    /// The least that it held after an allocation, or at the end. So the two halves of a `realloc` are no fall.
    pub floor: u64,
    /// What it held at the end.
    pub close: u64,
}

/// The total of a ledger over time.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Course {
    step_ns: u64,
    /// For each step, the most that was held, and what was held at its end.
    levels: Vec<(u64, u64)>,
    /// The stacks that have risen most, with what they held at the end of each step.
    risers: Vec<(Stack, Vec<u64>)>,
}

/// How much more is held at the end of a [`Course`] than after its warm-up.
pub struct Rise {
    pub bytes: u64,
    pub from_ns: u64,
    pub to_ns: u64,
    pub stacks: Vec<(Stack, u64)>,
}

impl Course {
    pub fn step_ns(&self) -> u64 {
        self.step_ns
    }

    /// The step in which its last fall begins, of those from `earliest` on.
    fn last_fall(&self, earliest: usize) -> usize {
        let levels = &self.levels;
        let last = levels.len().saturating_sub(1);
        let tolerance = levels.iter().map(|&(high, _)| high / 64).max().unwrap_or(0);
        let mut top = last;
        for step in (earliest + 1..=last).rev() {
            let (high, held) = levels[step];
            let (high_before, before) = levels[step - 1];
            // A program may allocate a little after it has freed everything, to say goodbye.
            let is_farewell = step >= last - last / 8 && before.saturating_add(tolerance) >= levels[top].0;
            if !(held < before || high == before || is_farewell) {
                break;
            }
            let has_fallen = step >= 2 && before < levels[step - 2].1;
            if (has_fallen || is_farewell) && high_before > levels[top].0.saturating_add(tolerance) {
                top = step - 1;
            }
        }
        top
    }

    /// How many steps there are before the last fall.
    pub fn steps_to_end(&self) -> usize {
        self.last_fall(self.levels.len() / 2)
    }

    /// The warm-up is half of the course unless it is given. `None` if the course ends within it.
    pub fn rise(&self, warm_up_ns: Option<u64>) -> Option<Rise> {
        let steps = |time_ns: u64| time_ns.div_ceil(self.step_ns.max(1)) as usize;
        let first = Some(warm_up_ns.map_or(self.levels.len() / 2, steps)).filter(|&first| first < self.levels.len())?;
        let end = self.last_fall(first);
        let warm = first.checked_sub(1).map_or(0, |before| self.levels[before].1);
        let at = |closes: &[u64], step: usize| step.checked_sub(1).and_then(|before| closes.get(before).copied());
        let rise_of = |closes: &[u64]| at(closes, end).unwrap_or(0).saturating_sub(at(closes, first).unwrap_or(0));
        let stacks = self.risers.iter().map(|(stack, closes)| (*stack, rise_of(closes)));
        Some(Rise {
            bytes: self.levels[end].0.saturating_sub(warm),
            from_ns: self.step_ns.saturating_mul(first as u64),
            to_ns: self.step_ns.saturating_mul(end as u64 + 1),
            stacks: stacks.filter(|&(_, bytes)| bytes > 0).collect(),
        })
    }

    pub fn renumber(&mut self, renumbered: impl Fn(Stack) -> Stack) {
        self.risers.iter_mut().for_each(|(stack, _)| *stack = renumbered(*stack));
    }
}

#[derive(Clone, Default)]
pub struct Trend {
    start_ns: u64,
    /// Its last level is of the step that has not ended.
    course: Course,
    /// For each step that has ended, the stacks that did not stay level in it.
    steps: Vec<Vec<(Stack, Span)>>,
}

/// The changes in two steps that follow each other, as those of one. `closes` has what the stacks held before them.
fn merge(mut earlier: Vec<(Stack, Span)>, later: Vec<(Stack, Span)>, closes: &mut Vec<u64>) -> Vec<(Stack, Span)> {
    earlier.iter().for_each(|&(stack, span)| *super::ledger::grow_to(closes, stack.index()) = span.close);
    for (stack, Span { floor, close }) in later {
        let between = std::mem::replace(super::ledger::grow_to(closes, stack.index()), close);
        earlier.push((stack, Span { floor: floor.min(between), close }));
    }
    earlier.sort_by_key(|&(stack, _)| stack);
    earlier.dedup_by(|(stack, later), (first, span)| {
        if stack == first {
            *span = Span { floor: span.floor.min(later.floor), close: later.close };
        }
        stack == first
    });
    earlier
}

impl Trend {
    /// When its current step ends.
    pub fn due_ns(&self) -> u64 {
        self.start_ns.saturating_add(self.course.step_ns.saturating_mul(self.course.levels.len() as u64))
    }

    fn halve(&mut self) {
        let Course { step_ns, levels, .. } = &mut self.course;
        *step_ns = step_ns.saturating_mul(2);
        *levels = levels.as_chunks().0.iter().map(|[one, other]| (one.0.max(other.0), other.1)).collect();
        let mut closes = Vec::new();
        let mut steps = std::mem::take(&mut self.steps).into_iter();
        while let Some((earlier, later)) = steps.next().zip(steps.next()) {
            self.steps.push(merge(earlier, later, &mut closes));
        }
    }

    /// Notes the `level` since the last call, and goes on to `time_ns`. If that ends a step, it asks for its `changes`.
    pub fn advance(&mut self, level: Level, time_ns: u64, changes: impl FnOnce() -> Vec<(Stack, Span)>) {
        let Some(current) = self.course.levels.last_mut() else {
            self.start_ns = time_ns;
            return self.course =
                Course { step_ns: FIRST_STEP_NS, levels: vec![(level.high, level.held)], risers: Vec::new() };
        };
        *current = (current.0.max(level.high), level.held);
        let mut changes = Some(changes);
        while time_ns >= self.due_ns() && self.due_ns() < u64::MAX {
            self.steps.push(changes.take().map(|changes| changes()).unwrap_or_default());
            if self.steps.len() == MAX_STEPS {
                self.halve();
            }
            self.course.levels.push((level.held, level.held));
        }
    }

    pub fn course(&self) -> &Course {
        &self.course
    }

    /// The first `count` steps of each stack that holds at least `least_bytes` after them.
    pub fn spans(&self, count: usize, least_bytes: u64) -> Vec<(Stack, Vec<Span>)> {
        let steps = &self.steps[..count.min(self.steps.len())];
        let mut closes = Vec::new();
        steps
            .iter()
            .flatten()
            .for_each(|&(stack, span)| *super::ledger::grow_to(&mut closes, stack.index()) = span.close);
        let mut all = HashMap::<Stack, Vec<Span>>::default();
        let stay_level = |spans: &mut Vec<Span>, until: usize| {
            let close = spans.last().map_or(0, |span| span.close);
            spans.resize(until, Span { floor: close, close });
        };
        for (index, step) in steps.iter().enumerate() {
            for &(stack, span) in step.iter().filter(|(stack, _)| closes[stack.index()] >= least_bytes) {
                let spans = all.entry(stack).or_default();
                stay_level(spans, index);
                spans.push(span);
            }
        }
        all.values_mut().for_each(|spans| stay_level(spans, steps.len()));
        let mut all = Vec::from_iter(all);
        all.sort_unstable_by_key(|&(stack, _)| stack);
        all
    }

    /// Its course, with the stacks that have risen most in the later half, and in the whole.
    pub fn course_with_risers(&self) -> Course {
        let end = self.course.steps_to_end();
        let least_bytes = self.course.levels.get(end).map_or(0, |&(high, _)| high / 4096).max(1);
        let closes = |(stack, spans): (Stack, Vec<Span>)| (stack, Vec::from_iter(spans.iter().map(|span| span.close)));
        let mut rest = Vec::from_iter(self.spans(end, least_bytes).into_iter().map(closes));
        let mut risers = Vec::new();
        for from in [end / 2, 0] {
            rest.sort_by_key(|(_, closes)| Reverse(closes[closes.len() - 1].saturating_sub(closes[from])));
            risers.extend(rest.drain(..rest.len().min(MAX_RISERS / 2)));
        }
        Course { risers, ..self.course.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rise of a course that has these amounts at the ends of its steps, and then exits.
    fn rise(closes: impl IntoIterator<Item = u64>) -> u64 {
        let mut before = 0;
        let levels = closes.into_iter().chain([0]).map(|held| (held.max(std::mem::replace(&mut before, held)), held));
        Course { step_ns: 1, levels: levels.collect(), risers: Vec::new() }.rise(None).unwrap().bytes
    }

    #[test]
    fn freeing_everything_at_the_end_hides_no_rise() {
        let leak = || (1..=40).map(|step| step * 1000);
        assert_eq!(rise(leak()), 20_000);
        assert_eq!(rise(leak().chain([30_000, 10_000, 0])), 18_000);
        assert_eq!(rise(leak().chain([0, 0, 0, 0, 0, 0, 0])), 16_000);
        assert_eq!(rise(leak().chain([0, 5, 9])), 18_000);
    }

    #[test]
    fn what_fills_once_or_comes_and_goes_early_is_no_rise() {
        assert_eq!(rise((1..=40).map(|step| step.min(10) * 1000)), 0);
        assert_eq!(rise((1..=40).map(|step| if step == 3 { 900_000 } else { 1000 })), 0);
        assert!(rise((1..=40).map(|step| if step == 28 { 900_000 } else { 1000 + step })) < 100);
    }
}
