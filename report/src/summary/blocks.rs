//! The live blocks of an image, by address.
//!
//! With millions of blocks, one hash table misses the cache on every event. So small blocks are kept in an array for
//! each of the program's pages: blocks that are close in the program are close here too.

use foldhash::HashMap;
use trace::record::CallId;

use super::history::{TICK_BITS, Tick};
use crate::stacks::Stack;

const PAGE_BYTES: u64 = 4096;
const ALIGNMENT: u64 = 16;
/// Larger blocks are too few to a page to be worth its array.
const SMALL_BYTES: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Block {
    pub size: u64,
    pub stack: Stack,
    /// The allocating function. The number means something only within the image, so it is not stored.
    #[serde(skip)]
    pub call: CallId,
    /// When it was allocated, if a history is kept.
    #[serde(skip)]
    pub born: Tick,
}

/// A small block. The default is no block.
#[derive(Clone, Copy, Default)]
struct Slot {
    /// From the low end: the size plus one, the tick, and the call.
    fields: u32,
    stack: Stack,
}

const SIZE_BITS: u32 = SMALL_BYTES.ilog2() + 1;
const CALL_SHIFT: u32 = SIZE_BITS + TICK_BITS;
const _: () = assert!(CALL_SHIFT + 8 * size_of::<CallId>() as u32 <= u32::BITS);

impl Slot {
    #[inline(always)]
    fn of(Block { size, stack, call, born }: Block) -> Self {
        Self { fields: (size as u32 + 1) | u32::from(born) << SIZE_BITS | u32::from(call.0) << CALL_SHIFT, stack }
    }

    #[inline(always)]
    fn block(self) -> Option<Block> {
        let size = (self.fields % (1 << SIZE_BITS)).checked_sub(1)?.into();
        let born = ((self.fields >> SIZE_BITS) % (1 << TICK_BITS)) as Tick;
        Some(Block { size, stack: self.stack, call: CallId((self.fields >> CALL_SHIFT) as u8), born })
    }
}

struct Page {
    used: u32,
    slots: [Slot; (PAGE_BYTES / ALIGNMENT) as usize],
}

#[derive(Default)]
pub struct Blocks {
    pages: HashMap<u64, Box<Page>>,
    /// The page that was last emptied. One block that comes and goes would otherwise make a page each time.
    spare: Option<Box<Page>>,
    others: HashMap<u64, Block>,
}

#[inline(always)]
fn locate(address: u64) -> Option<(u64, usize)> {
    address.is_multiple_of(ALIGNMENT).then_some((address / PAGE_BYTES, (address % PAGE_BYTES / ALIGNMENT) as usize))
}

impl Blocks {
    /// Adds a block, and returns the one that was at its address.
    #[inline(always)]
    pub fn insert(&mut self, address: u64, block: Block) -> Option<Block> {
        let Some((number, index)) = locate(address).filter(|_| block.size < SMALL_BYTES) else {
            return self.others.insert(address, block).or_else(|| self.remove_small(address));
        };
        let empty = || self.spare.take().unwrap_or_else(|| Box::new(Page { used: 0, slots: [Slot::default(); _] }));
        let page = self.pages.entry(number).or_insert_with(empty);
        let old = std::mem::replace(&mut page.slots[index], Slot::of(block)).block();
        page.used += u32::from(old.is_none());
        old.or_else(|| self.others.remove(&address))
    }

    #[inline(always)]
    pub fn remove(&mut self, address: u64) -> Option<Block> {
        self.remove_small(address).or_else(|| self.others.remove(&address))
    }

    #[inline(always)]
    fn remove_small(&mut self, address: u64) -> Option<Block> {
        let (number, index) = locate(address)?;
        let page = self.pages.get_mut(&number)?;
        let block = std::mem::take(&mut page.slots[index]).block()?;
        page.used -= 1;
        if page.used == 0 {
            self.spare = self.pages.remove(&number);
        }
        Some(block)
    }

    /// Every block, with its address.
    pub fn all(&self) -> impl Iterator<Item = (u64, Block)> {
        let small = self.pages.iter().flat_map(|(number, page)| {
            (0..)
                .zip(&page.slots)
                .filter_map(move |(index, slot)| Some((number * PAGE_BYTES + index * ALIGNMENT, slot.block()?)))
        });
        small.chain(self.others.iter().map(|(&address, &block)| (address, block)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_behaves_as_one_map(steps in prop::collection::vec((0..24u64, prop::option::of(0..4u64)), 0..200)) {
            let mut blocks = Blocks::default();
            let mut model = BTreeMap::new();
            for (stack, (place, size)) in (0..).zip(steps) {
                let address = place * 1032;
                let born = (1 << TICK_BITS) - 1 - stack as Tick;
                match size.map(|size| Block { size: size * 511 / 2, stack: Stack(stack), call: CallId(stack as u8), born }) {
                    Some(block) => prop_assert_eq!(blocks.insert(address, block), model.insert(address, block)),
                    None => prop_assert_eq!(blocks.remove(address), model.remove(&address)),
                }
            }
            prop_assert_eq!(blocks.all().count(), model.len());
        }
    }
}
