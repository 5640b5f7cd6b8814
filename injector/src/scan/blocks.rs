//! Live blocks by address, in a form that a fork can share.

use std::sync::Arc;

use foldhash::HashMap;

/// The blocks that start in one such stretch of addresses are one sorted list.
const PAGE_BYTES: u64 = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    pub start: u64,
    pub size: u64,
    /// How many more words the program may use.
    pub slack_words: u16,
    pub site: u32,
}

#[derive(Clone, Copy)]
struct Entry {
    offset: u16,
    slack_words: u16,
    /// The highest value stands for the size in [`Blocks::huge`].
    size: u32,
    site: u32,
}

/// A copy shares each list until one of the two changes that.
#[derive(Clone, Default)]
pub struct Blocks {
    pages: HashMap<u64, Arc<Vec<Entry>>>,
    huge: HashMap<u64, u64>,
}

fn place(entries: &[Entry], address: u64) -> Result<usize, usize> {
    entries.binary_search_by_key(&((address % PAGE_BYTES) as u16), |entry| entry.offset)
}

impl Blocks {
    /// Adds a block, in place of any at its address.
    pub fn insert(&mut self, Block { start, size, slack_words, site }: Block) {
        let entry =
            Entry { offset: (start % PAGE_BYTES) as u16, slack_words, size: size.min(u32::MAX.into()) as u32, site };
        if entry.size == u32::MAX {
            self.huge.insert(start, size);
        }
        let entries = Arc::make_mut(self.pages.entry(start / PAGE_BYTES).or_default());
        match place(entries, start) {
            Ok(index) => entries[index] = entry,
            Err(index) => {
                // Doubling would waste a third of the memory.
                if entries.len() == entries.capacity() {
                    entries.reserve_exact(entries.len() / 4 + 1);
                }
                entries.insert(index, entry);
            }
        }
    }

    pub fn remove(&mut self, address: u64) -> Option<Block> {
        let number = address / PAGE_BYTES;
        let entries = self.pages.get_mut(&number)?;
        let index = place(entries, address).ok()?;
        let entry = Arc::make_mut(entries).remove(index);
        if entries.is_empty() {
            self.pages.remove(&number);
        }
        Some(self.block(number, entry))
    }

    fn block(&self, page: u64, Entry { offset, slack_words, size, site }: Entry) -> Block {
        let start = page * PAGE_BYTES + u64::from(offset);
        Block { start, size: if size == u32::MAX { self.huge[&start] } else { size.into() }, slack_words, site }
    }

    /// In the order of their addresses.
    pub fn iter(&self) -> impl Iterator<Item = Block> {
        let mut pages = Vec::from_iter(&self.pages);
        pages.sort_unstable_by_key(|&(number, _)| number);
        pages
            .into_iter()
            .flat_map(move |(&number, entries)| entries.iter().map(move |&entry| self.block(number, entry)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_keeps_its_blocks_in_order_whatever_happens_to_the_original() {
        let block = |start, size| Block { start, size, slack_words: 1, site: 7 };
        let all = [block(16, 8), block(48, 0), block(PAGE_BYTES, 5 << 30)];
        let mut original = Blocks::default();
        all.iter().rev().for_each(|&one| original.insert(one));
        let copy = original.clone();
        assert_eq!([48, 48, PAGE_BYTES].map(|address| original.remove(address)), [Some(all[1]), None, Some(all[2])]);
        original.insert(block(16, 9));
        assert_eq!(Vec::from_iter(original.iter()), [block(16, 9)]);
        assert_eq!(Vec::from_iter(copy.iter()), all);
    }
}
