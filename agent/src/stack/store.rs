//! What all threads know about stacks: the unwind step at each address, and each stack's number.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use hook::frames::Entry;
use trace::record::{Kind, Owner, StackId};

use crate::arch::Step;
use crate::modules::Known;
use crate::state::{self, State};
use crate::table::{self, Table, mix};

static RULES: Table = Table::new();
/// Keyed by a 64-bit hash of the frames and the generation. Among a million stacks, the chance that
/// any two are taken for one is 3 in 100 million.
static NUMBERS: Table = Table::new();
static GENERATION: AtomicU64 = AtomicU64::new(1);

/// Changes whenever a stack's number may no longer be used: in a new image, or when its addresses
/// may mean other code.
#[inline(always)]
pub fn generation() -> u64 {
    GENERATION.load(Acquire)
}

#[derive(Default)]
pub struct Store {
    last_number: u32,
    /// The addresses with a rule, rounded down to [`Store::GRAIN`].
    visited: std::collections::BTreeSet<usize>,
}

impl Store {
    const GRAIN: usize = 4096;

    /// Has every stack defined anew when it next occurs.
    pub fn forget_stacks(&mut self) {
        GENERATION.fetch_add(1, Release);
    }

    /// Forgets what is known about these addresses, as a module comes or goes there.
    pub fn forget_code(&mut self, addresses: &Range<usize>, writer: &mut table::Writer) {
        let grains = addresses.start / Self::GRAIN..addresses.end.div_ceil(Self::GRAIN);
        if self.visited.extract_if(grains.clone(), |_| true).count() > 0 {
            RULES.clear_where(&|address| grains.contains(&(address as usize / Self::GRAIN)), writer);
            self.forget_stacks();
        }
    }
}

/// What is known about an address in code: its [`Step`], and whose it is. Never 0.
#[derive(Clone, Copy)]
pub struct Rule(u64);

impl Rule {
    const UNKNOWN: Self = Self(Step::END.0 | 1 << 63);
    const AGENT: u64 = 1 << 58;
    const GO_BETWEEN: u64 = 1 << 59;
    const IN_MODULE: u64 = 1 << 60;
    const THUNK: Self = Self(Step::THUNK.0 | Self::AGENT | Self::IN_MODULE | 1 << 63);

    fn new(step: Step, known: &Known) -> Self {
        let flags = u64::from(known.is_agent) * Self::AGENT + u64::from(known.is_go_between) * Self::GO_BETWEEN;
        Self(step.0 | (known.owner as u64) << 56 | flags | Self::IN_MODULE | 1 << 63)
    }

    #[inline(always)]
    pub fn at(address: usize) -> Self {
        match RULES.get(address as u64) {
            0 if hook::Thunk::at(address).is_some() => Self::THUNK,
            0 => Self::learn(address),
            known => Self(known),
        }
    }

    #[cold]
    fn learn(address: usize) -> Self {
        let learn = |state: &mut State| {
            let known = state.modules.at(address);
            let by_table = || Step::of(&Entry::at(&known?.module, address)?, address);
            let step = Step::of_kernel(address).or_else(by_table).unwrap_or(Step::END);
            let rule = known.map_or(Self(step.0 | Self::UNKNOWN.0), |known| Self::new(step, known));
            RULES.set(address as u64, rule.0, &mut state.tables);
            state.stacks.visited.insert(address / Store::GRAIN);
            rule
        };
        state::with(learn).unwrap_or(Self::UNKNOWN)
    }

    #[inline(always)]
    pub fn step(self) -> Step {
        Step(self.0)
    }

    pub fn owner(self) -> Owner {
        Owner::from_bits(self.0 >> 56)
    }

    pub fn is_agent(self) -> bool {
        self.0 & Self::AGENT != 0
    }

    pub fn is_go_between(self) -> bool {
        self.0 & Self::GO_BETWEEN != 0
    }

    pub fn is_in_module(self) -> bool {
        self.0 & Self::IN_MODULE != 0
    }
}

/// The number of the stack with these frames, which goes into the trace the first time.
pub fn name(frames: &[u64]) -> StackId {
    if frames.is_empty() {
        return StackId(0);
    }
    let hash = frames.iter().fold(generation(), |hash, &frame| mix(hash, frame));
    let define = |state: &mut State| {
        let number = state.stacks.last_number.checked_add(1)?;
        // Its definition is in the ring before any other thread can learn the number.
        if NUMBERS.get(hash) == 0 && state.recorder.list(Kind::Stack, number, frames) {
            state.stacks.last_number = number;
            NUMBERS.set(hash, number.into(), &mut state.tables);
            return Some(number);
        }
        Some(NUMBERS.get(hash) as u32)
    };
    StackId(match NUMBERS.get(hash) {
        0 => state::with(define).flatten().unwrap_or(0),
        number => number as u32,
    })
}
