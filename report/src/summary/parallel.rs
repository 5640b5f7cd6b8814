//! Adds up a trace's processes on several threads, with the result that one thread gets, but for the order of ties.
//!
//! Nearly all figures are sums over processes. But the peak, the curve and the trends are of what all processes held at one
//! time. For those, the calling thread follows every [`shard`]'s changes in time order, which is little work for each.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver};

use trace::read::Trace;

use super::history::Within;
use super::ledger::Step;
use super::shard::{self, Batch, Change, Kind};
use super::{Adder, Ledger, Summary};
use crate::stacks::{CallSite, Stack, Translation};

/// With more, the thread that follows them could not keep up.
pub const MAX_SHARDS: usize = 32;
/// How far a shard may run ahead of the others.
const MAX_WAITING_BATCHES: usize = 32;

/// One shard's changes, as they are followed.
struct Feed {
    batches: Receiver<Batch>,
    /// The latest batch's, and how many of them have been followed. All up to `end_ns` have been received.
    changes: Vec<Change>,
    followed: usize,
    end_ns: u64,
    pools: Vec<(usize, Option<Within>)>,
    translation: Translation,
    /// The stacks whose time has not come.
    new_stacks: VecDeque<Box<[CallSite]>>,
    /// The number that each of its stacks, and each of its processes, has in the whole.
    stacks: Vec<Stack>,
    processes: Vec<usize>,
    resident_bytes: u64,
}

impl Feed {
    fn new(batches: Receiver<Batch>) -> Self {
        Self {
            batches,
            changes: Vec::new(),
            followed: 0,
            end_ns: 0,
            pools: Vec::new(),
            translation: Translation::default(),
            new_stacks: VecDeque::new(),
            stacks: Vec::new(),
            processes: Vec::new(),
            resident_bytes: 0,
        }
    }

    fn receive(&mut self, whole: &mut Summary) {
        let Batch { changes, end_ns, additions, pools } = self.batches.recv().expect("a shard does not panic");
        self.new_stacks.extend(whole.stacks.translate(additions, &mut self.translation).expect("they are whole"));
        self.changes = changes;
        self.followed = 0;
        self.end_ns = end_ns;
        self.pools = pools;
    }

    #[inline(always)]
    fn follow(&mut self, whole: &mut Adder, processes: &mut usize, change: &Change) {
        let &Change { time_ns, bytes, stack, pool, kind, .. } = change;
        whole.come_to(time_ns);
        let step = match kind {
            Kind::Rise => Step::Rise(bytes),
            Kind::Fall => Step::Fall(bytes),
            Kind::Resident => return whole.set_resident(&mut self.resident_bytes, bytes),
            Kind::Stack => {
                return self.stacks.extend(self.new_stacks.pop_front().map(|sites| whole.summary.stacks.insert(sites)));
            }
            Kind::Process => {
                self.processes.push(*processes);
                return *processes += 1;
            }
        };
        let (space, within) = self.pools[usize::from(pool)];
        // In a damaged trace, a block can come before any event that would tell of the empty stack.
        let stack = self.stacks.get(stack.index()).copied().unwrap_or_default();
        whole.summary.pool_mut(space, within).follow(stack, step, time_ns);
    }
}

/// Follows the changes of all shards to their end.
fn follow_all(feeds: &mut [Feed]) -> Adder {
    let mut whole = Adder::default();
    let mut processes = 0;
    let mut due = Vec::new();
    while let Some(last) = feeds.iter_mut().min_by_key(|feed| feed.end_ns).filter(|feed| feed.end_ns < u64::MAX) {
        last.receive(&mut whole.summary);
        let end_ns = feeds.iter().map(|feed| feed.end_ns).min().unwrap_or(0);
        due.clear();
        for Feed { changes, followed, .. } in feeds.iter_mut() {
            let rest = &changes[*followed..];
            let count = rest.partition_point(|change| change.time_ns <= end_ns);
            due.extend_from_slice(&rest[..count]);
            *followed += count;
        }
        due.sort_by_key(|change| change.time_ns);
        due.iter().for_each(|change| feeds[usize::from(change.shard)].follow(&mut whole, &mut processes, change));
    }
    whole
}

/// The summary of a trace that has been [split](Trace::split) into `groups`, with a thread for each.
pub fn add_up_in_parallel(trace: &Trace, groups: &[Vec<usize>], keeps_accounts: bool, remarks: Vec<String>) -> Summary {
    let (mut whole, feeds, shards) = std::thread::scope(|scope| {
        let start = |(index, group)| {
            let (sender, receiver) = mpsc::sync_channel(MAX_WAITING_BATCHES);
            (Feed::new(receiver), scope.spawn(move || shard::add_up(index, trace, group, keeps_accounts, sender)))
        };
        let (mut feeds, threads): (Vec<_>, Vec<_>) = (0..).zip(groups.iter().map(Vec::as_slice)).map(start).unzip();
        let whole = follow_all(&mut feeds);
        (whole, feeds, Vec::from_iter(threads.into_iter().map(|one| one.join().expect("a shard does not panic"))))
    });
    let summary = &mut whole.summary;
    let mut gaps = Vec::new();
    for (feed, (shard, found)) in feeds.iter().zip(shards) {
        summary.wall_ns = if feed.processes.first() == Some(&0) { shard.wall_ns } else { summary.wall_ns };
        summary.duration_ns = summary.duration_ns.max(shard.duration_ns);
        summary.join(shard, &feed.stacks, Ledger::add_counts);
        gaps.push(found);
    }
    let numbers = Vec::from_iter(feeds.into_iter().flat_map(|feed| feed.processes));
    summary.ledgers_mut().for_each(|ledger| ledger.renumber_processes(&numbers));
    let mut numbered = Vec::from_iter(numbers.into_iter().zip(std::mem::take(&mut summary.processes)));
    numbered.sort_unstable_by_key(|&(number, _)| number);
    summary.processes.extend(numbered.into_iter().map(|(_, process)| process));
    whole.finish(trace.images(), trace.gaps(gaps), remarks)
}
