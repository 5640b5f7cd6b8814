//! Adds up the memory of PyTorch's tensors: all of it, and that on each device.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use trace::record::{CallId, Kind};
use trace::tensor::{Device, Storage};

use super::gpu::largest_holders;
use super::history::{Journal, Loss, Tick, Whose, Within};
use super::ledger::Amount;
use super::{Calls, Ledger, MAX_FAILURES, TENSOR};
use crate::stacks::Stack;

/// A tensor that there was no memory for.
#[derive(Clone, Serialize, Deserialize)]
pub struct TensorFailure {
    pub size: u64,
    pub device: Device,
    pub stack: Stack,
    pub time_ns: u64,
    pub reserved_bytes: u64,
    /// What the process's tensors held on that device then, and the stacks that held the most.
    pub held_bytes: u64,
    pub holders: Vec<(Stack, u64)>,
}

/// What PyTorch's allocator has taken from a device, for tensors and for its cache.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Reserved {
    pub peak_bytes: u64,
    /// As of the device's last tensor event.
    pub last_bytes: u64,
}

/// What is known about one process's tensors besides their totals.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TensorUse {
    pub calls: Calls,
    /// For the devices that have a cache.
    pub reserved: BTreeMap<Device, Reserved>,
    /// Only the last few are kept.
    pub failures: VecDeque<TensorFailure>,
}

#[derive(Clone, Copy)]
pub struct Block {
    stack: Stack,
    size: u64,
    call: CallId,
    born: Tick,
}

/// An image's tensors, by device and address.
pub type Blocks = HashMap<(Device, u64), Block>;

/// A tensor event, with its stack as the summary numbers it.
pub struct TensorEvent {
    pub kind: Kind,
    pub call: CallId,
    pub storage: Storage,
    pub stack: Stack,
    pub time_ns: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tensors {
    pub all: Ledger,
    pub devices: BTreeMap<Device, Ledger>,
}

fn whose(process: usize, device: Device, stack: Stack) -> Whose {
    Whose::new(process, TENSOR, stack).within(Within::Tensor(device))
}

impl Tensors {
    fn ledgers(&mut self, device: Device) -> [&mut Ledger; 2] {
        [&mut self.all, self.devices.entry(device).or_default()]
    }

    pub fn add(
        &mut self,
        process: usize,
        usage: &mut TensorUse,
        blocks: &mut Blocks,
        journal: &mut Journal,
        event: TensorEvent,
    ) {
        let TensorEvent { kind, call, storage: Storage { address, size, device, reserved_bytes }, stack, time_ns } =
            event;
        if device != Device::CPU {
            let reserved = usage.reserved.entry(device).or_default();
            *reserved = Reserved { peak_bytes: reserved.peak_bytes.max(reserved_bytes), last_bytes: reserved_bytes };
        }
        if kind == Kind::TensorFailed {
            let there = blocks.iter().filter(|(key, _)| key.0 == device).map(|(_, block)| (block.stack, block.size));
            let (held_bytes, holders) = largest_holders(there);
            usage.calls.failures += 1;
            usage.failures.push_back(TensorFailure {
                size,
                device,
                stack,
                time_ns,
                reserved_bytes,
                held_bytes,
                holders,
            });
            usage.failures.drain(..usage.failures.len().saturating_sub(MAX_FAILURES));
            return;
        }
        if let Some(old) = blocks.remove(&(device, address)) {
            usage.calls.frees += u64::from(kind == Kind::TensorFree);
            self.ledgers(device).into_iter().for_each(|ledger| ledger.release(process, old.stack, old.size, 0));
            let loss = if kind == Kind::TensorFree { Loss::Freed { short_lived: 0 } } else { Loss::Dropped };
            journal.lose(whose(process, device, old.stack), old.born, Amount::one(old.size), loss);
        }
        if kind == Kind::TensorAlloc {
            blocks.insert((device, address), Block { stack, size, call, born: journal.tick() });
            journal.gain(whose(process, device, stack), Amount::one(size), time_ns);
            self.ledgers(device).into_iter().for_each(|ledger| ledger.gain(process, stack, Amount::one(size), time_ns));
        }
    }

    /// Releases what an image still holds at its end. `leaked_from` is as for [`Ledger::close`].
    pub fn close<'a>(
        &mut self,
        process: usize,
        blocks: &Blocks,
        journal: &mut Journal,
        leaked_from: impl Fn(CallId) -> Option<&'a str>,
    ) {
        for (&(device, _), &Block { stack, size, call, born }) in blocks {
            let loss = Loss::at_end(leaked_from(call).is_some());
            journal.lose(whose(process, device, stack), born, Amount::one(size), loss);
            for ledger in self.ledgers(device) {
                ledger.close(process, stack, Amount::one(size), leaked_from(call));
            }
        }
    }
}
