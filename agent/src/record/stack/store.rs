//! What all threads know about stacks: the unwind rule for each address.

use std::collections::BTreeSet;
use std::ops::Range;

use trace::record::{CallId, Kind, Owner};

use super::tables;
use crate::record::modules::{LoadedModule, modules};
use crate::record::stack_ids::forget_stacks;
use crate::record::{ProcessRecorder, generated, saved_modules};
use crate::sys::arch::Step;
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::number_table::NumberTable;

/// Rules are forgotten in blocks of this many addresses.
const BLOCK_BYTES: usize = 4096;

/// The [`Rule`] for each address that a walk has come to, by its [`hash`]. One that has been forgotten is [`FORGOTTEN`].
static RULES: NumberTable = NumberTable::new();
const FORGOTTEN: u64 = 1;
/// An odd number, and its inverse.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
const GATHER: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(SPREAD.wrapping_mul(GATHER) == 1);
/// The blocks that have a rule, so that loading a module usually need not search `RULES`.
static BLOCKS_WITH_RULES: Guarded<BTreeSet<usize>> = Guarded::new(BTreeSet::new());

/// Each address has a hash of its own, whose low bits depend on all of its bits.
#[inline(always)]
fn hash(address: usize) -> u64 {
    (address as u64).wrapping_mul(SPREAD).swap_bytes()
}

fn address_of(hash: u64) -> usize {
    hash.swap_bytes().wrapping_mul(GATHER) as usize
}

/// Forgets what is known about these addresses, as a module is loaded or unloaded there.
pub fn forget_code(held: Held<'_>, addresses: &Range<usize>) {
    tables::forget(held, addresses);
    let blocks = addresses.start / BLOCK_BYTES..addresses.end.div_ceil(BLOCK_BYTES);
    if BLOCKS_WITH_RULES.borrow_mut(held).extract_if(blocks.clone(), |_| true).count() > 0 {
        let is_stale = |&hash: &u64| blocks.contains(&(address_of(hash) / BLOCK_BYTES));
        RULES.hashes().filter(is_stale).for_each(|hash| RULES.set(hash, FORGOTTEN));
        forget_stacks();
    }
}

/// Has every rule looked up again, so that a new trace is told of its address.
pub fn forget_all_code(held: Held<'_>) {
    forget_code(held, &(0..usize::MAX));
}

/// What is known about an address in code: its unwind [`Step`], and whose code it is. Never 0.
#[derive(Clone, Copy)]
pub struct Rule(u64);

impl Rule {
    const OWNER_SHIFT: u32 = 56;
    const AGENT: u64 = 1 << 58;
    const INTERPOSER: u64 = 1 << 59;
    const COMPILED: u64 = 1 << 60;
    /// The address is no place to return to, so a wrong frame pointer or table has led there.
    const NOT_CODE: u64 = 1 << 61;
    /// Set in every rule, which tells it from no rule.
    const PRESENT: u64 = 1 << 63;
    const UNKNOWN: Self = Self(Step::END.0 | Self::PRESENT);
    const THUNK: Self = Self(Step::THUNK.0 | Self::AGENT | Self::COMPILED | Self::PRESENT);

    fn new(step: Step, address: usize, loaded: Option<&LoadedModule>) -> Self {
        let about_module = loaded.map_or(0, |loaded| {
            let flags = u64::from(loaded.is_agent) * Self::AGENT + u64::from(loaded.is_interposer) * Self::INTERPOSER;
            (loaded.owner as u64) << Self::OWNER_SHIFT
                | flags
                | (u64::from(!loaded.is_generated(address)) * Self::COMPILED)
        });
        Self(step.0 | about_module | Self::PRESENT)
    }

    #[inline(always)]
    pub fn at(address: usize) -> Self {
        match RULES.get(hash(address)) {
            Some(known) if known != FORGOTTEN => Self(known),
            _ if hook::Thunk::at(address).is_some() => Self::THUNK,
            _ => Self::from_unwind_tables(address),
        }
    }

    #[cold]
    fn from_unwind_tables(address: usize) -> Self {
        let look_up = |held: Held<'_>| {
            let modules = modules(held);
            let loaded = modules.at(address);
            let rule = match tables::step_at(held, loaded, address) {
                Some(step) => Self::new(step, address, loaded),
                None => Self(Self::UNKNOWN.0 | Self::NOT_CODE),
            };
            match loaded {
                _ if !rule.is_code() => {}
                Some(loaded) => saved_modules::on_stack(held, loaded),
                None => generated::on_stack(held, address),
            }
            if let Some(mut recorder) = ProcessRecorder::get(held).filter(|_| rule.is_code() && !rule.is_agent()) {
                recorder.push_list(Kind::FrameAddress, CallId(0), 0, &[address as u64]);
            }
            RULES.make_room(held);
            RULES.set(hash(address), rule.0);
            BLOCKS_WITH_RULES.borrow_mut(held).insert(address / BLOCK_BYTES);
            rule
        };
        lock::with(look_up).unwrap_or(Self::UNKNOWN)
    }

    #[inline(always)]
    pub fn step(self) -> Step {
        Step(self.0 & ((1 << Self::OWNER_SHIFT) - 1))
    }

    pub fn owner(self) -> Owner {
        Owner::from_bits(self.0 >> Self::OWNER_SHIFT)
    }

    pub fn is_agent(self) -> bool {
        self.0 & Self::AGENT != 0
    }

    pub fn is_code(self) -> bool {
        self.0 & Self::NOT_CODE == 0
    }

    pub fn is_interposer(self) -> bool {
        self.0 & Self::INTERPOSER != 0
    }

    pub fn is_compiled(self) -> bool {
        self.0 & Self::COMPILED != 0
    }
}

/// The rules that one thread has used lately, each a single load away. All zeros is an empty one.
#[repr(C)]
pub struct RecentRules {
    /// Counts the times that it was emptied.
    epoch: u64,
    /// An address, its rule, and the sum of the epoch and the generation in which that was looked up.
    entries: [[u64; 3]; 1 << Self::BITS],
}

impl RecentRules {
    const BITS: u32 = 10;

    pub fn invalidate(&mut self) {
        self.epoch += 1;
    }

    /// [`Rule::at`], in a walk that began in this [`generation`](crate::record::stack_ids::generation).
    #[inline(always)]
    pub fn at(&mut self, address: usize, generation: u64) -> Rule {
        let age = self.epoch + generation;
        let entry = &mut self.entries[address.wrapping_mul(SPREAD as usize) >> (usize::BITS - Self::BITS)];
        if entry[0] == address as u64 && entry[2] == age {
            return Rule(entry[1]);
        }
        let rule = Rule::at(address);
        if rule.0 != Rule::UNKNOWN.0 {
            *entry = [address as u64, rule.0, age];
        }
        rule
    }
}
