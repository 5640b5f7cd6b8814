//! Subscribers on a thread of their own. A callback puts events in a ring, and that thread takes them out.
//!
//! The callback can never wait for room: it may hold a lock of the allocator's that the thread needs. So
//! a full ring is followed by a larger one.

use std::cell::Cell;
use std::sync::Arc;
use std::thread::{self, JoinHandle, Thread};
use std::time::Instant;

use ringbuf::traits::{Consumer, Observer, Producer, Split};
use ringbuf::{HeapCons, HeapProd, HeapRb};

use super::{Error, Events, Lock, Record, Subscriber, Subscription, call_stack};
use crate::subscribe::abi;
use crate::sys::thread::{pid, tid};

const FIRST_CAPACITY: usize = 1 << 10;
const MAX_CAPACITY: usize = 1 << 16;

thread_local! {
    static IS_READER: Cell<bool> = const { Cell::new(false) };
}

enum Item {
    Record(Record),
    /// The ring's last item: where the rest are, if there are more.
    Next(Option<HeapCons<Item>>),
}

struct Sender {
    ring: HeapProd<Item>,
    reader: Thread,
}

impl Sender {
    /// Leaves room for the last item.
    fn send(&mut self, record: Record) {
        if self.ring.vacant_len() == 1 {
            let (producer, consumer) = HeapRb::new((self.ring.capacity().get() * 2).min(MAX_CAPACITY)).split();
            let _ = std::mem::replace(&mut self.ring, producer).try_push(Item::Next(Some(consumer)));
        }
        let _ = self.ring.try_push(Item::Record(record));
        self.reader.unpark();
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.ring.try_push(Item::Next(None));
        self.reader.unpark();
    }
}

fn receive(mut ring: HeapCons<Item>, mut callback: impl FnMut(Record)) {
    loop {
        match ring.try_pop() {
            Some(Item::Record(record)) => callback(record),
            Some(Item::Next(Some(next))) => ring = next,
            Some(Item::Next(None)) => return,
            None => thread::park(),
        }
    }
}

/// Waits until a subscription's thread has had its last event, where waiting is safe.
pub fn finish(reader: Option<(u32, JoinHandle<()>)>) {
    match reader {
        // A forked child does not have the thread.
        Some((process, reader)) if process != pid() => std::mem::forget(reader),
        Some((_, reader))
            if reader.thread().id() != thread::current().id()
                && (super::dispatcher().thread_state)() & !abi::FREEING_DEFERRED == 0 =>
        {
            _ = reader.join()
        }
        _ => {}
    }
}

impl Subscriber {
    /// Calls `callback` for each event, later and in order, on a thread of its own. It may do anything. The heap
    /// events of such threads are left out, or each could cause the next. Dropping the subscription waits
    /// until it has had them all.
    pub fn spawn(self, callback: impl FnMut(Record) + Send + 'static) -> Result<Subscription, Error> {
        // More functions can be patched before there is another thread, so the hooks go in first.
        drop(self.subscribe(|_| {})?);
        let (ring, consumer) = HeapRb::new(FIRST_CAPACITY).split();
        let process = pid();
        let start = Instant::now();
        let reader = thread::Builder::new().name("subscriber".into()).spawn(move || {
            IS_READER.set(true);
            receive(consumer, callback);
        })?;
        let sender = Arc::new(Lock::new(Sender { ring, reader: reader.thread().clone() }));
        let mut subscription = self.subscribe_with(sender, move |sender, event| {
            let pid = pid();
            let is_own = IS_READER.get()
                && event.kind().intersects(Events::HEAP)
                && (super::dispatcher().thread_state)() & abi::FREEING_DEFERRED == 0;
            if pid == process && !is_own && sender.ring.read_is_held() {
                sender.send(Record {
                    pid,
                    tid: tid(),
                    time_ns: start.elapsed().as_nanos() as u64,
                    event: event.clone(),
                    stack: match self.stack_depth {
                        0 => Vec::new(),
                        depth => call_stack(depth).unwrap_or_default(),
                    },
                });
            }
        })?;
        subscription.thread = Some((process, reader));
        Ok(subscription)
    }

    /// Sends each event to a channel without a bound, which closes when the subscription ends.
    ///
    /// ```
    /// use inject_agent::{Event, Events, Subscriber};
    ///
    /// let (subscription, records) = Subscriber::new(Events::ALLOC).channel()?;
    /// std::hint::black_box(vec![1u8; 4321]);
    /// drop(subscription);
    /// assert!(records.iter().any(|record| matches!(record.event, Event::Alloc { size: 4321, .. })));
    /// # Ok::<(), inject_agent::Error>(())
    /// ```
    pub fn channel(self) -> Result<(Subscription, crossbeam_channel::Receiver<Record>), Error> {
        let (sender, receiver) = crossbeam_channel::unbounded();
        Ok((self.spawn(move |record| _ = sender.send(record))?, receiver))
    }
}
