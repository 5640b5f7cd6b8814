//! Finds the numbers that stand for one call stack. The agent gives it another when a second thread has it.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::quality::FixedState;
use trace::python::MixedStack;
use trace::record::StackId;

/// One series of numbers.
#[derive(Default)]
struct Numbers {
    /// By a 64-bit hash of what it stands for.
    firsts: HashMap<u64, u32>,
    /// Each later number's first one.
    later: HashMap<u32, u32>,
}

impl Numbers {
    fn add(&mut self, number: u32, meaning: impl Hash) {
        let first = *self.firsts.entry(FixedState::default().hash_one(meaning)).or_insert(number);
        if first != number {
            self.later.insert(number, first);
        }
    }

    fn first(&self, number: u32) -> u32 {
        self.later.get(&number).copied().unwrap_or(number)
    }
}

#[derive(Default)]
pub struct Aliases {
    mixed_or_native: Numbers,
    python: Numbers,
}

impl Aliases {
    pub fn add_native(&mut self, id: StackId, frames: &[u64]) {
        self.mixed_or_native.add(id.0, frames);
    }

    pub fn add_python(&mut self, number: u32, frames: &[u64]) {
        self.python.add(number, frames);
    }

    pub fn add_mixed(&mut self, id: StackId, stack: MixedStack<'_>) {
        let meaning = (stack.evaluations, self.first(stack.native).0, self.python.first(stack.python));
        self.mixed_or_native.add(id.0, meaning);
    }

    /// Takes later stacks for new ones, since their addresses may mean other code.
    pub fn forget_addresses(&mut self) {
        self.mixed_or_native.firsts.clear();
    }

    /// The first number that the stack was given.
    pub fn first(&self, id: StackId) -> StackId {
        StackId(self.mixed_or_native.first(id.0))
    }
}
