//! Adds up calls by function. Time and bytes count for a call only while it is on a thread, and not suspended.

use trace::message::Function;
use trace::read::{Callee, Event};

use super::ledger::grow_to;

/// The sums for a function. Within a recursion, only the outermost call adds to the total time and the bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Usage {
    pub calls: u64,
    pub total_ns: u64,
    pub self_ns: u64,
    /// The heap bytes that it and its callees allocated.
    pub bytes_allocated: u64,
}

impl Usage {
    pub fn add(&mut self, other: &Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.self_ns = self.self_ns.saturating_add(other.self_ns);
        self.bytes_allocated = self.bytes_allocated.saturating_add(other.bytes_allocated);
    }
}

struct Open {
    callee: usize,
    since_ns: u64,
    bytes_before: u64,
}

#[derive(Default)]
struct Thread {
    open: Vec<Open>,
    /// For each callee, how many of the open calls are of it.
    depths: Vec<u32>,
    /// When its innermost call last changed.
    changed_ns: u64,
    bytes: u64,
}

/// Follows the open calls of every thread. Each image has a [`Usage`] for each callee, which is passed in.
#[derive(Default)]
pub struct Functions {
    /// By [`Callee::index`].
    pub names: Vec<Function>,
    /// By [`Event::track`]. A thread is here only while it has a call open.
    threads: Vec<Option<Box<Thread>>>,
    spare: Option<Box<Thread>>,
}

impl Functions {
    #[inline(always)]
    pub fn allocated(&mut self, track: usize, bytes: u64) {
        if let Some(Some(thread)) = self.threads.get_mut(track) {
            thread.bytes = thread.bytes.wrapping_add(bytes);
        }
    }

    #[inline(always)]
    pub fn enter(&mut self, usage: &mut Vec<Usage>, event: &Event<'_>, callee: &Callee, resumed: bool) {
        let own = grow_to(usage, callee.index);
        if own.calls == 0 {
            grow_to(&mut self.names, callee.index).clone_from(&callee.function);
        }
        own.calls += u64::from(!resumed);
        let thread =
            grow_to(&mut self.threads, event.track).get_or_insert_with(|| self.spare.take().unwrap_or_default());
        if let Some(caller) = thread.open.last() {
            let caller = &mut usage[caller.callee];
            caller.self_ns = caller.self_ns.saturating_add(event.time_ns - thread.changed_ns);
        }
        thread.changed_ns = event.time_ns;
        *grow_to(&mut thread.depths, callee.index) += 1;
        thread.open.push(Open { callee: callee.index, since_ns: event.time_ns, bytes_before: thread.bytes });
    }

    /// Ends the thread's innermost call, and returns how long it has run.
    #[inline(always)]
    pub fn leave(&mut self, usage: &mut [Usage], event: &Event<'_>) -> Option<u64> {
        let thread = self.threads.get_mut(event.track)?.as_mut()?;
        let Open { callee, since_ns, bytes_before } = thread.open.pop()?;
        let mut spent = Usage { self_ns: event.time_ns - thread.changed_ns, ..Usage::default() };
        thread.changed_ns = event.time_ns;
        thread.depths[callee] -= 1;
        if thread.depths[callee] == 0 {
            spent.total_ns = event.time_ns - since_ns;
            spent.bytes_allocated = thread.bytes.wrapping_sub(bytes_before);
        }
        usage[callee].add(&spent);
        if thread.open.is_empty() {
            self.spare = self.threads[event.track].take();
        }
        Some(event.time_ns - since_ns)
    }
}
