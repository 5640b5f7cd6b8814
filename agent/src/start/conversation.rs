//! The agent's side of the exchange with an attacher, which may die or stall at any moment.

use std::sync::atomic::Ordering::SeqCst;

use hook::Batch;
use protocol::attach::{self, Exchange, Lease, Patches, Reply};
use trace::clock::monotonic_ns;

use crate::sys::thread::sleep_us;

/// How long to wait for an attacher that is alive, as it may be stopped.
const TIMEOUT_NS: u64 = 3_000_000_000;
const POLL_US: u32 = 50;

pub struct Conversation {
    exchange: &'static Exchange,
    turn: u64,
}

impl Conversation {
    /// Only one may go on at a time.
    pub fn new(exchange: &'static Exchange, request_id: u64) -> Self {
        Self { exchange, turn: request_id }
    }

    /// Leaves a reply in place of the last one.
    pub fn say(&mut self, reply: Reply) {
        let Exchange { turn, address, length, .. } = self.exchange;
        let bytes = Box::leak(reply.into_bytes().into_boxed_slice());
        turn.store(0, SeqCst);
        let old_address = address.swap(bytes.as_mut_ptr() as u64, SeqCst);
        let old_length = length.swap(bytes.len() as u64, SeqCst);
        self.turn += 1;
        turn.store(self.turn, SeqCst);
        if old_address != 0 {
            // SAFETY: an earlier call has leaked this box, and an attacher that reads it sees that the turn has changed.
            drop(unsafe {
                Box::from_raw(std::ptr::slice_from_raw_parts_mut(old_address as *mut u8, old_length as usize))
            });
        }
    }

    /// Has the attacher make the changes. If this fails, it may have made any number of the first ones, and makes no more.
    pub fn patch(&mut self, batch: Batch, lease: Option<Lease>) -> Result<(), String> {
        if batch.writes.is_empty() {
            return Ok(());
        }
        let moves = batch.moves.iter().map(|each| (each.old as u64, each.new as u64)).collect();
        let convert = |hook::Write { address, before, after }| attach::Write { address: address as u64, before, after };
        let holder = lease.map(Lease::holder);
        self.say(Reply::WantsPatches(Patches { moves, writes: batch.writes.into_iter().map(convert).collect() }));
        let answer = || self.exchange.answer.load(SeqCst);
        let is_attacher_there = || holder != Some(None) && lease.map(Lease::holder) == holder;
        let start = monotonic_ns();
        while ![self.turn, !self.turn].contains(&answer()) && is_attacher_there() && monotonic_ns() - start < TIMEOUT_NS
        {
            sleep_us(POLL_US);
        }
        // The attacher checks the turn, patches and answers while this thread is stopped. So that is all before or
        // all after this store.
        self.exchange.turn.store(0, SeqCst);
        (answer() == self.turn).then_some(()).ok_or_else(|| "its threads could not be stopped in time".into())
    }
}
