//! Writes a [`History`] as events come.

use std::ops::Range;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::{Flow, History, Key, LANE_SHIFT, MAX_LANES, MAX_PERIODS, Pool, TICK_BITS, Tick, Within};
use crate::stacks::Stack;
use crate::summary::SPACES;
use crate::summary::ledger::{Amount, grow_to};

const SHORTEST_TICK_NS: u64 = 10_000_000;
const USUAL_TICK_NS: u64 = 1_000_000_000;

/// How long a tick lasts that begins at this time. Ticks get longer with the run, so that their numbers last for ten years.
fn tick_ns(time_ns: u64) -> u64 {
    (time_ns / 16).clamp(SHORTEST_TICK_NS, USUAL_TICK_NS).max(time_ns / 1024)
}

/// Where a block is counted: in a space, by its index in [`SPACES`], and perhaps in a part of that too.
#[derive(Clone, Copy)]
pub struct Whose {
    process: usize,
    space: usize,
    within: Option<Within>,
    stack: Stack,
}

impl Whose {
    #[inline(always)]
    pub fn new(process: usize, space: usize, stack: Stack) -> Self {
        Self { process, space, within: None, stack }
    }

    pub fn within(self, within: Within) -> Self {
        Self { within: Some(within), ..self }
    }

    /// Another process's GPU memory has a pool of its own, and is no part of the space's.
    #[inline(always)]
    fn counts_in_space(self) -> bool {
        !matches!(self.within, Some(Within::Gpu(place)) if place.is_imported)
    }
}

/// How blocks cease to be held.
#[derive(Clone, Copy)]
pub enum Loss {
    /// By a call of the program's, and this many of them were short-lived.
    Freed { short_lived: u64 },
    /// By an exec, or with their allocator's whole arena.
    Dropped,
    /// By the end of their process.
    Left,
}

impl Loss {
    /// At the end of an image.
    pub fn at_end(is_leak: bool) -> Self {
        if is_leak { Self::Left } else { Self::Dropped }
    }
}

#[derive(Default)]
struct Row {
    /// Of the blocks that were allocated in this tick.
    flow: Flow,
    held: u64,
    /// What it held when the book's peak was `saved_for`. This is the same device as in a ledger.
    at_peak: u64,
    saved_for: u64,
}

/// One process's blocks in one pool.
#[derive(Default)]
struct Book {
    rows: IndexMap<Stack, Row, RandomState>,
    /// The flows of blocks from earlier ticks, and from other lanes than the first.
    older: HashMap<(Stack, Tick), Flow>,
    held: u64,
    peak: u64,
    peak_time_ns: u64,
}

impl Book {
    #[inline(always)]
    fn row_to_change(&mut self, stack: Stack) -> &mut Row {
        let row = self.rows.entry(stack).or_default();
        if row.saved_for != self.peak {
            row.at_peak = row.held;
            row.saved_for = self.peak;
        }
        row
    }
}

/// The default is one that is turned off.
#[derive(Default)]
pub struct Journal {
    is_on: bool,
    history: History,
    /// By process and pool.
    books: Vec<Vec<Book>>,
    tick: Tick,
    /// When the tick is due to end.
    due_ns: u64,
    /// With equal periods: their length, and the process, thread and shifted lane of the latest event.
    step_ns: Option<u64>,
    thread: (usize, u32),
    lane: Tick,
}

impl Clone for Journal {
    /// Only a summary that is being added up keeps a journal. That of a copy is turned off.
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Journal {
    pub fn turned_on() -> Self {
        let pools = SPACES.map(|space| Pool { space: space.into(), within: None }).into();
        Self {
            is_on: true,
            history: History { pools, ..History::default() },
            due_ns: SHORTEST_TICK_NS,
            ..Self::default()
        }
    }

    /// One with equal periods, for a run that spans this time.
    pub fn with_equal_periods(span_ns: Range<u64>) -> Self {
        let least_ns = (span_ns.end.saturating_sub(span_ns.start) / MAX_PERIODS as u64).max(100);
        // Two digits make for times that people can read.
        let step_ns = least_ns.next_multiple_of(10u64.pow(least_ns.ilog10() - 1));
        let mut journal =
            Self { step_ns: Some(step_ns), due_ns: span_ns.start.saturating_add(step_ns), ..Self::turned_on() };
        journal.history.lanes = Some(Vec::new());
        journal
    }

    /// Notes whose event comes next. The first lane is for the main thread, whose ID is the `pid`.
    #[inline(always)]
    pub fn turn_to(&mut self, process: usize, tid: u32, pid: impl FnOnce() -> u32) {
        if let Some(lanes) = self.history.lanes.as_mut().filter(|_| self.thread != (process, tid)) {
            let lanes = grow_to(lanes, process);
            lanes.extend(lanes.is_empty().then(pid));
            let lane = lanes.iter().position(|&known| known == tid).unwrap_or(lanes.len());
            lanes.extend((lane == lanes.len() && lane < MAX_LANES).then_some(tid));
            self.lane = (lane as Tick) << LANE_SHIFT;
            self.thread = (process, tid);
        }
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    /// The tick for a block that is allocated now.
    #[inline(always)]
    pub fn tick(&self) -> Tick {
        self.tick | self.lane
    }

    /// When [`Self::advance`] is next needed.
    pub fn due_ns(&self) -> u64 {
        if self.is_on { self.due_ns } else { u64::MAX }
    }

    fn pool_of(&mut self, space: usize, within: Within) -> usize {
        let pools = &mut self.history.pools;
        pools.iter().position(|pool| pool.within == Some(within)).unwrap_or_else(|| {
            pools.push(Pool { space: SPACES[space].into(), within: Some(within) });
            pools.len() - 1
        })
    }

    #[inline(always)]
    pub fn gain(&mut self, whose: Whose, amount: Amount, time_ns: u64) {
        if self.is_on {
            if whose.counts_in_space() {
                self.gain_in(whose.process, whose.space, whose.stack, amount, time_ns);
            }
            if let Some(within) = whose.within {
                let pool = self.pool_of(whose.space, within);
                self.gain_in(whose.process, pool, whose.stack, amount, time_ns);
            }
        }
    }

    #[inline(always)]
    pub fn lose(&mut self, whose: Whose, born: Tick, amount: Amount, loss: Loss) {
        if self.is_on {
            if whose.counts_in_space() {
                self.lose_in(whose.process, whose.space, whose.stack, born, amount, loss);
            }
            if let Some(within) = whose.within {
                let pool = self.pool_of(whose.space, within);
                self.lose_in(whose.process, pool, whose.stack, born, amount, loss);
            }
        }
    }

    #[inline(never)]
    fn gain_in(&mut self, process: usize, pool: usize, stack: Stack, amount: Amount, time_ns: u64) {
        let book = grow_to(grow_to(&mut self.books, process), pool);
        let row = book.row_to_change(stack);
        row.held = row.held.saturating_add(amount.bytes);
        let flow =
            if self.lane == 0 { &mut row.flow } else { book.older.entry((stack, self.tick | self.lane)).or_default() };
        flow.allocations = flow.allocations.wrapping_add(amount.blocks);
        flow.bytes = flow.bytes.wrapping_add(amount.bytes);
        book.held = book.held.saturating_add(amount.bytes);
        if book.held > book.peak {
            book.peak = book.held;
            book.peak_time_ns = time_ns;
        }
    }

    #[inline(never)]
    fn lose_in(&mut self, process: usize, pool: usize, stack: Stack, born: Tick, amount: Amount, loss: Loss) {
        let book = grow_to(grow_to(&mut self.books, process), pool);
        book.held = book.held.saturating_sub(amount.bytes);
        let row = book.row_to_change(stack);
        row.held = row.held.saturating_sub(amount.bytes);
        let flow = if born == self.tick { &mut row.flow } else { book.older.entry((stack, born)).or_default() };
        if let Loss::Freed { short_lived } = loss {
            flow.frees = flow.frees.wrapping_add(amount.blocks);
            flow.short_lived = flow.short_lived.wrapping_add(short_lived);
        }
        let (blocks, bytes) = match loss {
            Loss::Freed { .. } | Loss::Dropped => (&mut flow.gone_blocks, &mut flow.gone_bytes),
            Loss::Left => (&mut flow.left_blocks, &mut flow.left_bytes),
        };
        *blocks = blocks.wrapping_add(amount.blocks);
        *bytes = bytes.wrapping_add(amount.bytes);
    }

    /// Each book, with a key that has its process and pool.
    fn books(&self) -> impl Iterator<Item = (Key, &Book)> {
        (0..).zip(&self.books).flat_map(|(process, books)| {
            (0..).zip(books).map(move |(pool, book)| (Key { process, pool, stack: Stack::default(), born: 0 }, book))
        })
    }

    fn flows_of_tick(&self) -> Vec<(Key, Flow)> {
        let mut flows = Vec::new();
        for (key, book) in self.books() {
            let changed = book.rows.iter().filter(|(_, row)| row.flow != Flow::default());
            flows.extend(changed.map(|(&stack, row)| (Key { stack, born: self.tick, ..key }, row.flow)));
            flows.extend(book.older.iter().map(|(&(stack, born), &flow)| (Key { stack, born, ..key }, flow)));
        }
        flows
    }

    fn end_tick(&mut self, time_ns: u64, resident: Vec<(u32, u64)>) {
        let Some(next) = Some(self.tick + 1).filter(|next| next >> TICK_BITS == 0) else {
            return self.due_ns = u64::MAX;
        };
        self.history.push(self.tick, time_ns, self.flows_of_tick(), resident);
        if self.step_ns.is_none() {
            self.history.thin_out();
        }
        for book in self.books.iter_mut().flatten() {
            book.rows.values_mut().for_each(|row| row.flow = Flow::default());
            book.older = HashMap::default();
        }
        self.tick = next;
        self.due_ns = match self.step_ns {
            Some(_) if usize::from(next) + 1 == MAX_PERIODS => u64::MAX,
            step_ns => time_ns.saturating_add(step_ns.unwrap_or_else(|| tick_ns(time_ns))),
        };
    }

    /// Ends the ticks that are due by this time. `resident` gives the RSS of each running process.
    pub fn advance(&mut self, time_ns: u64, resident: impl Fn() -> Vec<(u32, u64)>) {
        if self.is_on && time_ns >= self.due_ns {
            self.end_tick(self.due_ns, resident());
        }
        while self.step_ns.is_some() && time_ns >= self.due_ns && self.due_ns < u64::MAX {
            self.end_tick(self.due_ns, resident());
        }
        // A pause is one period, however long.
        if self.is_on && self.step_ns.is_none() && time_ns >= self.due_ns {
            self.end_tick(time_ns, resident());
        }
    }

    /// Marks the present moment, in place of any earlier mark.
    pub fn mark(&mut self, time_ns: u64, resident: Vec<(u32, u64)>) {
        self.end_tick(time_ns, resident);
        self.history.mark = Some(self.tick);
    }

    /// How many rows it keeps for a process.
    pub fn rows_of(&self, process: usize) -> usize {
        self.books.get(process).map_or(0, |books| books.iter().map(|book| book.rows.len()).sum())
    }

    /// Gives each process the number at its index in `numbers`. Of several with one number, which must all have ended,
    /// the highest peak is kept.
    pub fn renumber(&mut self, numbers: &[usize]) {
        self.history.renumber(|process| numbers[process as usize] as u32, |stack| stack);
        for (books, &number) in std::mem::take(&mut self.books).into_iter().zip(numbers) {
            for (pool, mut book) in books.into_iter().enumerate() {
                let kept = grow_to(grow_to(&mut self.books, number), pool);
                if book.peak >= kept.peak {
                    std::mem::swap(kept, &mut book);
                }
                let recent = book.rows.into_iter().map(|(stack, row)| ((stack, self.tick), row.flow));
                for (key, flow) in recent.chain(book.older).filter(|(_, flow)| *flow != Flow::default()) {
                    kept.older.entry(key).or_default().add(flow);
                }
            }
        }
    }

    /// The history, with the current tick as its last period.
    pub fn so_far(&self, time_ns: u64, resident: Vec<(u32, u64)>) -> History {
        let mut history = self.history.clone();
        history.push(self.tick, time_ns, self.flows_of_tick(), resident);
        for (key, book) in self.books() {
            let at_peak = |row: &Row| if row.saved_for == book.peak { row.at_peak } else { row.held };
            let shares = book.rows.iter().map(|(&stack, row)| (Key { stack, ..key }, at_peak(row)));
            history.peaks.extend(shares.filter(|&(_, bytes)| bytes > 0));
            history.peak_times.extend((book.peak > 0).then_some((key, book.peak_time_ns)));
        }
        history
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::Selection;
    use super::*;

    #[test]
    fn ticks_last_for_ten_years_with_two_thousand_marks() {
        let times = std::iter::successors(Some(0u64), |&time_ns| time_ns.checked_add(tick_ns(time_ns)));
        assert!(times.take((1 << TICK_BITS) - 2000).last().unwrap() > 10 * 365 * 86_400 * USUAL_TICK_NS);
    }

    #[test]
    fn after_three_weeks_periods_are_few_and_short_at_both_ends() {
        let mut journal = Journal::turned_on();
        while journal.due_ns < 21 * 86_400 * USUAL_TICK_NS {
            journal.advance(journal.due_ns, Vec::new);
        }
        let history = &journal.history;
        let lengths = Vec::from_iter(
            (0..history.periods.len())
                .map(|index| (history.periods[index].end_ns - history.start_ns(index)) / USUAL_TICK_NS),
        );
        assert!(lengths.len() == MAX_PERIODS && lengths[0] < 30 && lengths[MAX_PERIODS - 1] < 1800, "{lengths:?}");
        assert!(lengths.iter().all(|&seconds| seconds < 2 * 86_400), "{lengths:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..ProptestConfig::default() })]

        #[test]
        fn what_is_held_since_a_mark_is_exact_however_periods_merge(
            steps in prop::collection::vec((0..3u32, 1..100u64, any::<Option<prop::sample::Index>>()), 300),
            marked in 0..300usize,
        ) {
            let mut journal = Journal::turned_on();
            let mut live = Vec::new();
            for (step, (stack, bytes, freed)) in steps.into_iter().enumerate() {
                let time_ns = step as u64 * USUAL_TICK_NS / 2;
                journal.advance(time_ns, Vec::new);
                if step == marked {
                    journal.mark(time_ns, Vec::new());
                }
                journal.gain(Whose::new(0, 0, Stack(stack)), Amount::one(bytes), time_ns);
                live.push((step, Stack(stack), journal.tick(), bytes));
                if let Some(index) = freed {
                    let (_, stack, born, bytes) = live.swap_remove(index.index(live.len()));
                    journal.lose(Whose::new(0, 0, stack), born, Amount::one(bytes), Loss::Freed { short_lived: 0 });
                }
            }
            let selection = Selection { space: "heap", process: None, since_mark: true, with_left: false };
            let mut rows = HashMap::default();
            journal.so_far(150 * USUAL_TICK_NS, Vec::new()).add_activity(&selection, &mut rows);
            for stack in (0..3).map(Stack) {
                let sizes = Vec::from_iter(live.iter().filter(|block| block.0 >= marked && block.1 == stack).map(|block| block.3));
                let row = rows.get(&stack).copied().unwrap_or_default();
                prop_assert_eq!((row.blocks, row.bytes), (sizes.len() as u64, sizes.iter().sum()));
            }
        }
    }
}
