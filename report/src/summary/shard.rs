//! Adds up some of a trace's processes, and reports each change in what they hold.

use std::convert::Infallible;
use std::sync::mpsc::SyncSender;

use trace::read::{Event, Gaps, Trace, What};

use super::history::Within;
use super::ledger::Step;
use super::{Adder, HEAP, PYTHON, SPACES, Summary};
use crate::stacks::{Additions, Sent, Stack};

/// A batch is sent after this many events.
const BATCH_EVENTS: usize = 8 << 10;

#[derive(Clone, Copy)]
pub enum Kind {
    /// The stack holds this many more bytes in the pool, or fewer.
    Rise,
    Fall,
    /// The RSS of the shard's processes is this many bytes.
    Resident,
    /// The shard has another stack, or another process.
    Stack,
    Process,
}

/// What has changed in a shard.
#[derive(Clone, Copy)]
pub struct Change {
    pub time_ns: u64,
    pub bytes: u64,
    pub stack: Stack,
    pub pool: u16,
    pub kind: Kind,
    /// The shard's index.
    pub shard: u8,
}

/// The changes during some events, in order.
pub struct Batch {
    pub changes: Vec<Change>,
    /// No later batch has an earlier change than this.
    pub end_ns: u64,
    pub additions: Additions,
    /// The space and the part of it that each pool is for.
    pub pools: Vec<(usize, Option<Within>)>,
}

/// What has been reported, and what is still to be sent.
struct Log {
    shard: u8,
    changes: Vec<Change>,
    pools: Vec<(usize, Option<Within>)>,
    sent: Sent,
    stacks: usize,
    processes: usize,
    resident_bytes: u64,
}

impl Log {
    #[inline(always)]
    fn note_step(&mut self, time_ns: u64, pool: usize, stack: Stack, step: Step) {
        let (kind, bytes) = match step {
            Step::Rise(bytes) => (Kind::Rise, bytes),
            Step::Fall(bytes) => (Kind::Fall, bytes),
        };
        self.changes.push(Change { time_ns, bytes, stack, pool: pool as u16, kind, shard: self.shard });
    }

    /// Notes what an event has changed.
    #[inline(always)]
    fn note(&mut self, adder: &mut Adder, &Event { time_ns, ref what, .. }: &Event<'_>) {
        let space = match what {
            What::Alloc { .. } | What::Free { .. } => HEAP,
            What::PythonAlloc { .. } | What::PythonFree { .. } => PYTHON,
            What::Enter { .. } | What::Leave { .. } => return,
            _ => return self.note_anything(adder, time_ns),
        };
        adder.summary.pool_mut(space, None).take_steps(|stack, step| self.note_step(time_ns, space, stack, step));
    }

    #[inline(never)]
    fn note_anything(&mut self, adder: &mut Adder, time_ns: u64) {
        let resident_bytes = adder.resident_bytes();
        let shard = self.shard;
        let change = |kind, bytes| Change { time_ns, bytes, stack: Stack::default(), pool: 0, kind, shard };
        if std::mem::replace(&mut self.resident_bytes, resident_bytes) != resident_bytes {
            self.changes.push(change(Kind::Resident, resident_bytes));
        }
        let summary = &mut adder.summary;
        for (known, count, kind) in [
            (&mut self.processes, summary.processes.len(), Kind::Process),
            (&mut self.stacks, summary.stacks.count(), Kind::Stack),
        ] {
            self.changes.extend((std::mem::replace(known, count)..count).map(|_| change(kind, 0)));
        }
        for (space, within, ledger) in summary.pools() {
            ledger.take_steps(|stack, step| {
                let pool = self.pools.iter().position(|&known| known == (space, within)).unwrap_or_else(|| {
                    self.pools.push((space, within));
                    self.pools.len() - 1
                });
                self.note_step(time_ns, pool, stack, step);
            });
        }
    }

    fn take_batch(&mut self, summary: &Summary, end_ns: u64) -> Batch {
        let changes = std::mem::replace(&mut self.changes, Vec::with_capacity(BATCH_EVENTS));
        Batch { changes, end_ns, additions: summary.stacks.additions(&mut self.sent), pools: self.pools.clone() }
    }
}

/// Adds up a `group` of a trace's images, all of which have ended, and sends the `batches` meanwhile.
pub fn add_up(
    shard: u8,
    trace: &Trace,
    group: &[usize],
    keeps_accounts: bool,
    batches: SyncSender<Batch>,
) -> (Summary, Gaps) {
    let mut adder = Adder::for_shard(keeps_accounts);
    let pools = (0..SPACES.len()).map(|space| (space, None)).collect();
    let mut log =
        Log { shard, changes: Vec::new(), pools, sent: Sent::default(), stacks: 0, processes: 0, resident_bytes: 0 };
    let mut events = 0;
    let Ok(gaps) = trace.replay_group(
        group,
        #[inline(always)]
        |event| {
            adder.add(trace.images(), event);
            log.note(&mut adder, event);
            events += 1;
            if events % BATCH_EVENTS == 0 {
                let _ = batches.send(log.take_batch(&adder.summary, event.time_ns));
            }
            Ok::<_, Infallible>(())
        },
    );
    let _ = batches.send(log.take_batch(&adder.summary, u64::MAX));
    (adder.summary, gaps)
}
