//! What each thread is called, and what it has allocated.

use std::collections::BTreeMap;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::ledger::Amount;

/// In a long run, an image that has had this many threads keeps only the later half apart.
const MAX_APART: usize = 4096;
/// Threads of further names go into one pool.
const MAX_POOLS: usize = 256;
const OTHER_NAMES: &str = "(others)";

/// A thread, or a pool of like ones.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Thread {
    /// 0 for a pool of several.
    pub tid: u32,
    /// The last name that it was given. In a pool's, `*` stands for a number.
    pub name: Option<String>,
    pub count: u64,
    /// Of the heap.
    pub allocations: u64,
    pub bytes_allocated: u64,
}

/// A name with `*` for each number in it, which the workers of one pool have in common.
fn pattern(name: &str) -> String {
    let characters = Vec::from_iter(name.chars());
    let runs = characters.chunk_by(|left, right| left.is_ascii_digit() && right.is_ascii_digit());
    runs.map(|run| if run[0].is_ascii_digit() { '*' } else { run[0] }).collect()
}

/// Adds up the threads whose names differ only in their numbers.
pub fn pooled(threads: impl IntoIterator<Item = Thread>) -> Vec<Thread> {
    let mut pools = BTreeMap::<_, Thread>::new();
    for thread in threads {
        let mut key = thread.name.as_deref().map(pattern);
        if pools.len() >= MAX_POOLS && !pools.contains_key(&key) {
            key = Some(OTHER_NAMES.into());
        }
        let Some(pool) = pools.get_mut(&key) else {
            pools.insert(key, thread);
            continue;
        };
        pool.tid = 0;
        if pool.name != thread.name {
            pool.name = key;
        }
        pool.count = pool.count.saturating_add(thread.count);
        pool.allocations = pool.allocations.saturating_add(thread.allocations);
        pool.bytes_allocated = pool.bytes_allocated.saturating_add(thread.bytes_allocated);
    }
    pools.into_values().collect()
}

/// The threads of one image.
#[derive(Default)]
pub struct Threads {
    apart: IndexMap<u32, Thread, RandomState>,
    /// The index of the one that was last looked up.
    latest: usize,
    pools: Vec<Thread>,
    is_bounded: bool,
}

impl Threads {
    /// If it `is_bounded`, it does not grow with the threads that come and go.
    pub fn new(is_bounded: bool) -> Self {
        Self { is_bounded, ..Self::default() }
    }

    #[inline(always)]
    fn get(&mut self, tid: u32) -> &mut Thread {
        if self.apart.get_index(self.latest).is_none_or(|(&latest, _)| latest != tid) {
            self.latest = self.apart.get_index_of(&tid).unwrap_or_else(|| self.insert(tid));
        }
        &mut self.apart[self.latest]
    }

    #[cold]
    fn insert(&mut self, tid: u32) -> usize {
        if self.is_bounded && self.apart.len() >= MAX_APART {
            // A program's first threads are those that last.
            let middle = self.apart.drain(MAX_APART / 4..MAX_APART / 4 * 3).map(|(_, thread)| thread);
            self.pools = pooled(self.pools.drain(..).chain(middle));
        }
        self.apart.insert_full(tid, Thread { tid, count: 1, ..Thread::default() }).0
    }

    #[inline(always)]
    pub fn allocated(&mut self, tid: u32, amount: Amount) {
        let thread = self.get(tid);
        thread.allocations = thread.allocations.wrapping_add(amount.blocks);
        thread.bytes_allocated = thread.bytes_allocated.wrapping_add(amount.bytes);
    }

    pub fn named(&mut self, tid: u32, name: &str) {
        self.get(tid).name = Some(name.into());
    }

    /// Adds them to a process's. Its first thread may be there already, from before an exec.
    pub fn settle(&self, threads: &mut Vec<Thread>) {
        let earlier = threads.len();
        for thread in self.apart.values().chain(&self.pools) {
            match threads[..earlier].iter_mut().find(|known| known.tid == thread.tid && known.tid != 0) {
                Some(known) => {
                    known.name.clone_from(&thread.name);
                    known.allocations = known.allocations.saturating_add(thread.allocations);
                    known.bytes_allocated = known.bytes_allocated.saturating_add(thread.bytes_allocated);
                }
                None => threads.push(thread.clone()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_come_and_go_are_pooled_with_nothing_lost() {
        let mut threads = Threads::new(true);
        for tid in 1..=100_000 {
            threads.named(tid, &format!("worker-{tid}"));
            threads.allocated(tid, Amount::one(10));
        }
        let mut settled = Vec::new();
        threads.settle(&mut settled);
        assert!(settled.len() <= MAX_APART + 1);
        let [pool] = &pooled(settled)[..] else { panic!("there is not one pool") };
        assert_eq!((pool.name.as_deref(), pool.count, pool.bytes_allocated), (Some("worker-*"), 100_000, 1_000_000));
    }
}
