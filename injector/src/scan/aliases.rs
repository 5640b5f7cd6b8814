//! Finds the numbers that stand for one call stack. The agent may define a stack several times.

use std::hash::{BuildHasher, Hash};
use std::ops::Range;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use rangemap::RangeMap;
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
    /// How many modules have been unloaded, and what that count was when each address last was.
    unloads: u32,
    unloaded: RangeMap<u64, u32>,
}

impl Aliases {
    pub fn add_native(&mut self, id: StackId, frames: &[u64]) {
        let last_unload = frames.iter().filter_map(|address| self.unloaded.get(address)).max();
        self.mixed_or_native.add(id.0, (frames, last_unload));
    }

    pub fn add_python(&mut self, number: u32, frames: &[u64]) {
        self.python.add(number, frames);
    }

    pub fn add_mixed(&mut self, id: StackId, stack: MixedStack<'_>) {
        let meaning = (Vec::from_iter(stack.calls()), self.first(stack.native).0, self.python.first(stack.python));
        self.mixed_or_native.add(id.0, meaning);
    }

    /// Takes later stacks with any of these addresses for new ones, since those may mean other code.
    pub fn forget_addresses(&mut self, addresses: Range<u64>) {
        self.unloads += 1;
        if !addresses.is_empty() {
            self.unloaded.insert(addresses, self.unloads);
        }
    }

    /// The first number that the stack was given.
    pub fn first(&self, id: StackId) -> StackId {
        StackId(self.mixed_or_native.first(id.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unload_sets_apart_only_the_stacks_that_go_through_its_module() {
        let mut aliases = Aliases::default();
        let define = |aliases: &mut Aliases, number, frames: &[u64]| {
            aliases.add_native(StackId(number), frames);
            aliases.first(StackId(number)).0
        };
        assert_eq!([define(&mut aliases, 1, &[10, 20]), define(&mut aliases, 2, &[10, 120])], [1, 2]);
        aliases.forget_addresses(100..200);
        assert_eq!([define(&mut aliases, 3, &[10, 20]), define(&mut aliases, 4, &[10, 120])], [1, 4]);
        assert_eq!(define(&mut aliases, 5, &[10, 120]), 4);
    }
}
