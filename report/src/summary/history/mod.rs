//! What each process allocated and freed from each stack, in a bounded number of periods. It lets totals be narrowed
//! by time and process, and tells a live view what grows.
//!
//! Time is counted in *ticks*, and a live block remembers the tick in which it was allocated. The `journal` closes a
//! [`Period`] at each tick. When there are too many, neighbours merge, so that they stay short near the start of the
//! run and near the present. `narrow` makes a summary of a part, `activity` the rows of a live view, and `cells`
//! those of a page.
//!
//! A run whose length is known can have equal periods, which never merge. Its ticks then leave room for a *lane*, which
//! tells the thread.

mod activity;
mod cells;
mod journal;
mod narrow;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trace::tensor::Device;

pub use self::activity::{Activity, Selection};
pub use self::cells::Cell;
pub use self::journal::{Journal, Loss, Whose};
pub use self::narrow::Part;
use super::gpu::Place;
use crate::stacks::Stack;

const MAX_PERIODS: usize = 64;
/// With more flows than this, periods merge further, down to `MIN_PERIODS`.
const MAX_FLOWS: usize = 100_000;
const MIN_PERIODS: usize = 12;

/// The number of a step in time. It has [`TICK_BITS`], which is what a small block has room for.
pub type Tick = u16;
pub const TICK_BITS: u32 = 14;
const LANE_SHIFT: u32 = MAX_PERIODS.ilog2();
/// The lane after these is for all further threads of a process.
const MAX_LANES: usize = (1 << (TICK_BITS - LANE_SHIFT)) - 1;

/// A part of a space that has a ledger of its own.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Within {
    Gpu(Place),
    Tensor(Device),
}

/// Names one of a summary's ledgers.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Pool {
    /// Its name among [`Summary::spaces`](super::Summary::spaces).
    space: String,
    within: Option<Within>,
}

/// Whose blocks a [`Flow`] counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(u32, u16, Stack, Tick)", into = "(u32, u16, Stack, Tick)")]
struct Key {
    process: u32,
    /// By its index in [`History::pools`].
    pool: u16,
    stack: Stack,
    /// A tick of the period in which they were allocated.
    born: Tick,
}

impl From<(u32, u16, Stack, Tick)> for Key {
    fn from((process, pool, stack, born): (u32, u16, Stack, Tick)) -> Self {
        Self { process, pool, stack, born }
    }
}

impl From<Key> for (u32, u16, Stack, Tick) {
    fn from(key: Key) -> Self {
        (key.process, key.pool, key.stack, key.born)
    }
}

/// What happened to some blocks in one period. The sums wrap, since only their differences count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u64; 8]", into = "[u64; 8]")]
struct Flow {
    allocations: u64,
    bytes: u64,
    frees: u64,
    short_lived: u64,
    /// Freed, or dropped by an exec.
    gone_blocks: u64,
    gone_bytes: u64,
    /// Still held when their process ended.
    left_blocks: u64,
    left_bytes: u64,
}

impl From<[u64; 8]> for Flow {
    fn from(
        [allocations, bytes, frees, short_lived, gone_blocks, gone_bytes, left_blocks, left_bytes]: [u64; 8],
    ) -> Self {
        Self { allocations, bytes, frees, short_lived, gone_blocks, gone_bytes, left_blocks, left_bytes }
    }
}

impl From<Flow> for [u64; 8] {
    fn from(flow: Flow) -> Self {
        let Flow { allocations, bytes, frees, short_lived, gone_blocks, gone_bytes, left_blocks, left_bytes } = flow;
        [allocations, bytes, frees, short_lived, gone_blocks, gone_bytes, left_blocks, left_bytes]
    }
}

impl Flow {
    fn add(&mut self, other: Self) {
        let [own, other] = [*self, other].map(<[u64; 8]>::from);
        *self = Self::from(std::array::from_fn(|index| own[index].wrapping_add(other[index])));
    }

    /// The change in the bytes that are held. `with_left` counts what ended processes have left as held.
    fn change(self, with_left: bool) -> i64 {
        self.bytes.wrapping_sub(self.gone_bytes).wrapping_sub(if with_left { 0 } else { self.left_bytes }) as i64
    }

    /// The blocks and bytes that are held, if this is the sum of all their flows.
    fn held(self, with_left: bool) -> (u64, u64) {
        let bytes = self.change(with_left).max(0) as u64;
        let left = if with_left { 0 } else { self.left_blocks };
        let blocks = self.allocations.wrapping_sub(self.gone_blocks).wrapping_sub(left) as i64;
        // The counts of a sampled heap are rounded, and need not cancel out.
        (if bytes == 0 { 0 } else { blocks.max(1) as u64 }, bytes)
    }
}

/// Sorts flows, and adds up those with one key.
fn combine(flows: &mut Vec<(Key, Flow)>) {
    flows.sort_by_key(|&(key, _)| key);
    flows.dedup_by(|(key, flow), (first_key, first)| {
        let is_same = key == first_key;
        if is_same {
            first.add(*flow);
        }
        is_same
    });
}

/// A stretch of time. It begins where the one before it ends.
#[derive(Clone, Serialize, Deserialize)]
struct Period {
    first_tick: Tick,
    end_ns: u64,
    flows: Arc<Vec<(Key, Flow)>>,
    /// The RSS of each process that ran at its end.
    resident: Vec<(u32, u64)>,
}

/// The history of one launcher's processes, or of those that one reader follows.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pools: Vec<Pool>,
    periods: Vec<Period>,
    /// What each stack held at its process's peak in each pool. The keys' ticks are 0.
    peaks: Vec<(Key, u64)>,
    /// When those peaks were. The keys have only a process and a pool.
    peak_times: Vec<(Key, u64)>,
    /// The first tick after the moment that a viewer has marked. A period always begins there.
    pub mark: Option<Tick>,
    /// With equal periods: by process, the thread of each lane.
    #[serde(skip)]
    lanes: Option<Vec<Vec<u32>>>,
    /// How long after the trace it begins.
    #[serde(skip)]
    pub offset_ns: u64,
}

impl History {
    fn start_ns(&self, period: usize) -> u64 {
        period.checked_sub(1).map_or(0, |before| self.periods[before].end_ns)
    }

    fn end_ns(&self) -> u64 {
        self.start_ns(self.periods.len())
    }

    /// The last reading of each running process's RSS.
    pub fn last_resident(&self) -> impl Iterator<Item = (usize, u64)> {
        self.periods
            .last()
            .into_iter()
            .flat_map(|last| &last.resident)
            .map(|&(process, bytes)| (process as usize, bytes))
    }

    /// Whether all that it refers to exists, and its times are in order.
    pub fn is_sound(&self, processes: usize, stacks: usize) -> bool {
        let flows = self.periods.iter().flat_map(|period| period.flows.iter().map(|(key, _)| key));
        let mut keys = flows.chain(self.peaks.iter().map(|(key, _)| key));
        self.periods.is_sorted_by_key(|period| period.end_ns)
            && keys.all(|key| (key.process as usize) < processes && key.stack.index() < stacks)
    }

    /// When the mark was set.
    pub fn mark_ns(&self) -> Option<u64> {
        let mark = self.mark?;
        Some(self.start_ns(self.periods.partition_point(|period| period.first_tick < mark)))
    }

    /// Moves each flow's tick back to the start of its period, so that more of them combine.
    fn settle_ticks(&self, flows: &mut Vec<(Key, Flow)>) {
        for (key, _) in flows.iter_mut() {
            let after = self.periods.partition_point(|period| period.first_tick <= key.born);
            key.born = after.checked_sub(1).map_or(0, |period| self.periods[period].first_tick);
        }
        combine(flows);
    }

    fn push(&mut self, first_tick: Tick, end_ns: u64, mut flows: Vec<(Key, Flow)>, resident: Vec<(u32, u64)>) {
        let index = self.periods.len();
        self.periods.push(Period { first_tick, end_ns: end_ns.max(self.end_ns()), flows: Arc::default(), resident });
        if self.lanes.is_none() {
            self.settle_ticks(&mut flows);
        }
        self.periods[index].flows = Arc::new(flows);
    }

    /// Merges periods until there are few enough.
    fn thin_out(&mut self) {
        let flows = |history: &Self| history.periods.iter().map(|period| period.flows.len()).sum::<usize>();
        while self.periods.len() > if flows(self) > MAX_FLOWS { MIN_PERIODS } else { MAX_PERIODS } {
            // A merged period should be short beside its distance from the nearer end of the run. The bounds on that
            // distance leave enough periods for the middle.
            let run_ns = self.end_ns();
            let coarseness = |later: usize| {
                let start_ns = self.start_ns(later - 1);
                let end_ns = self.periods[later].end_ns;
                let distance_ns = start_ns.min(run_ns - end_ns).clamp(run_ns >> 16, run_ns / 8);
                (end_ns - start_ns) as f64 / (distance_ns + 1) as f64
            };
            let unmarked = (1..self.periods.len()).filter(|&later| Some(self.periods[later].first_tick) != self.mark);
            let Some(later) = unmarked.min_by(|&one, &other| coarseness(one).total_cmp(&coarseness(other))) else {
                return;
            };
            let Period { end_ns, flows: added, resident, .. } = self.periods.remove(later);
            let mut flows = [&self.periods[later - 1].flows[..], &added].concat();
            self.settle_ticks(&mut flows);
            self.periods[later - 1] = Period { end_ns, flows: Arc::new(flows), resident, ..self.periods[later - 1] };
        }
    }

    /// Gives processes and stacks other numbers. Processes that get the same number are added up.
    pub fn renumber(&mut self, process: impl Fn(u32) -> u32, stack: impl Fn(Stack) -> Stack) {
        let renumbered = |key: Key| Key { process: process(key.process), stack: stack(key.stack), ..key };
        for period in &mut self.periods {
            let mut flows = Vec::from_iter(period.flows.iter().map(|&(key, flow)| (renumbered(key), flow)));
            combine(&mut flows);
            period.flows = Arc::new(flows);
            let mut resident = std::collections::BTreeMap::<u32, u64>::new();
            for &(number, bytes) in &period.resident {
                let sum = resident.entry(process(number)).or_default();
                *sum = sum.saturating_add(bytes);
            }
            period.resident = resident.into_iter().collect();
        }
        self.peaks.iter_mut().chain(&mut self.peak_times).for_each(|(key, _)| *key = renumbered(*key));
    }

    /// The index of the ledger of a whole space.
    fn pool_of(&self, space: &str) -> Option<u16> {
        self.pools.iter().position(|pool| pool.space == space && pool.within.is_none()).map(|index| index as u16)
    }
}
