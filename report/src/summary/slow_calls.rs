//! The slowest calls, each with what it was given and who made it.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trace::message::Function;
use trace::values::{Signature, Values};

/// How many calls of one function are kept for an image.
const MAX_FOR_A_FUNCTION: usize = 20;
/// How many are kept for a process, of all its functions.
pub const MAX_FOR_A_PROCESS: usize = 100;
pub const MAX_CALLERS: usize = 12;

/// A copy of an event's [`Values`].
#[derive(Clone, Serialize, Deserialize)]
pub struct KeptValues {
    signature: Arc<Signature>,
    words: Box<[u64]>,
}

impl KeptValues {
    pub fn of(values: &Values<'_>) -> Self {
        Self { signature: Arc::clone(values.signature), words: values.words.into() }
    }

    pub fn get(&self) -> Values<'_> {
        Values { signature: &self.signature, words: &self.words }
    }
}

/// A function, and what it was called with.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Invocation {
    pub function: Arc<Function>,
    pub arguments: Option<KeptValues>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SlowCall {
    pub own: Invocation,
    pub result: Option<KeptValues>,
    /// The innermost [`MAX_CALLERS`], from the innermost.
    pub callers: Vec<Invocation>,
    pub has_more_callers: bool,
    pub pid: u32,
    pub rank: Option<u32>,
    /// The thread that it began on.
    pub tid: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    /// Without the time for which it was suspended.
    pub duration_ns: u64,
    pub off_cpu_ns: u64,
    /// Whether it had not ended when its process did.
    pub is_open: bool,
}

impl SlowCall {
    /// The key that puts first the call that is furthest over the median of its function.
    pub fn rank_by(&self, median_ns: Option<u64>) -> impl Ord + use<> {
        Reverse((self.duration_ns.saturating_sub(median_ns.unwrap_or(0)), self.duration_ns))
    }

    /// Whether one of two calls is within the other, and takes most of its time.
    pub fn tells_of_the_same_delay_as(&self, other: &Self) -> bool {
        let [inner, outer] = if self.duration_ns <= other.duration_ns { [self, other] } else { [other, self] };
        (inner.rank, inner.pid, inner.tid) == (outer.rank, outer.pid, outer.tid)
            && outer.start_ns <= inner.start_ns
            && inner.end_ns <= outer.end_ns
            && inner.duration_ns > outer.duration_ns / 2
    }
}

/// One function's slowest calls, from the slowest.
#[derive(Default)]
pub struct Slowest {
    /// A call that takes no longer than this is not among them.
    pub floor_ns: u64,
    pub calls: Vec<SlowCall>,
}

impl Slowest {
    pub fn insert(&mut self, call: SlowCall) {
        self.calls.truncate(MAX_FOR_A_FUNCTION - 1);
        self.calls.insert(self.calls.partition_point(|other| other.duration_ns >= call.duration_ns), call);
        self.floor_ns = self.calls.get(MAX_FOR_A_FUNCTION - 1).map_or(0, |last| last.duration_ns);
    }
}
