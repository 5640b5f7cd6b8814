//! A map from words to words that hooks read without a lock. It only grows, and never moves an entry.
//!
//! A key's hash picks a root, and its further bits a path through a binary tree below it.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::lock::{Guarded, Held};
use super::memory;

const ROOT_BITS: u32 = 13;

/// Spreads every bit of both words over the result.
#[inline(always)]
pub fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ 0x243f_6a88_85a3_08d3) * u128::from(b ^ 0x9e37_79b9_7f4a_7c15);
    product as u64 ^ (product >> 64) as u64
}

struct Node {
    key: AtomicU64,
    value: AtomicU64,
    children: [Link; 2],
}

struct Link(AtomicPtr<Node>);

impl Link {
    #[inline(always)]
    fn get(&self) -> Option<&'static Node> {
        // SAFETY: nodes are never freed.
        unsafe { self.0.load(Acquire).as_ref() }
    }
}

/// Nodes that no map uses yet.
static SPARE_NODES: Guarded<&'static [Node]> = Guarded::new(&[]);

pub struct WordMap([Link; 1 << ROOT_BITS]);

impl WordMap {
    pub const fn new() -> Self {
        Self([const { Link(AtomicPtr::new(ptr::null_mut())) }; _])
    }

    /// The node of `key`, or the empty link where it belongs.
    #[inline(always)]
    fn find(&self, key: u64) -> Result<&'static Node, &Link> {
        let mut path = key.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(ROOT_BITS);
        let mut link = &self.0[path as usize % (1 << ROOT_BITS)];
        loop {
            let node = link.get().ok_or(link)?;
            if node.key.load(Relaxed) == key {
                return Ok(node);
            }
            path = path.rotate_left(1);
            link = &node.children[path as usize & 1];
        }
    }

    /// The value of `key`; 0 if it has none.
    #[inline(always)]
    pub fn get(&self, key: u64) -> u64 {
        self.find(key).map_or(0, |node| node.value.load(Acquire))
    }

    /// Sets the value of `key` to 0, and returns what it was.
    pub fn take(&self, key: u64) -> u64 {
        self.find(key).map_or(0, |node| node.value.swap(0, Acquire))
    }

    /// Sets the value of `key`, unless memory has run out.
    pub fn set(&self, held: Held<'_>, key: u64, value: u64) {
        match self.find(key) {
            Ok(node) => node.value.store(value, Release),
            Err(link) => {
                let mut spare = SPARE_NODES.borrow_mut(held);
                if spare.is_empty()
                    && let Ok(nodes) = memory::map::<[Node; 8192]>()
                {
                    // SAFETY: zeros are valid nodes, and they are never unmapped.
                    *spare = unsafe { nodes.as_ref() };
                }
                let Some(node) = spare.split_off_first() else { return };
                node.key.store(key, Relaxed);
                node.value.store(value, Relaxed);
                link.0.store(ptr::from_ref(node).cast_mut(), Release);
            }
        }
    }

    /// Sets the value of each key that `is_stale` to 0.
    pub fn clear_where(&self, _: Held<'_>, is_stale: &impl Fn(u64) -> bool) {
        let mut pending: Vec<&Node> = self.0.iter().filter_map(Link::get).collect();
        while let Some(node) = pending.pop() {
            if is_stale(node.key.load(Relaxed)) {
                node.value.store(0, Release);
            }
            pending.extend(node.children.iter().filter_map(Link::get));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_found_among_many_and_can_be_cleared() {
        static TABLE: WordMap = WordMap::new();
        let held = Held::assumed();
        (0..100_000).for_each(|key| TABLE.set(held, key << 20, key + 1));
        TABLE.clear_where(held, &|key| key >> 20 & 1 == 1);
        assert!((0..100_000).all(|key| TABLE.get(key << 20) == if key % 2 == 0 { key + 1 } else { 0 }));
        assert_eq!(TABLE.get(7), 0);
    }
}
