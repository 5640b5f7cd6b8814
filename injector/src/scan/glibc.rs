//! Finds the chunks that glibc's allocator has handed out, by the sizes that it keeps before each.
//!
//! A chunk that waits in a thread's cache or a fast bin looks like one that is in use.

use std::ops::Range;

use rangemap::RangeMap;

use super::census::Holdings;
use super::layout::Region;
use super::memory::Memory;
use super::nodes::{Kind, Node};

/// The bits below a chunk's size.
const PREVIOUS_IS_IN_USE: u64 = 1;
const IS_MAPPED: u64 = 2;
const FLAGS: u64 = 7;
const HEADER_BYTES: u64 = 16;
/// The heaps of all arenas but the main one start at multiples of this.
const HEAP_ALIGNMENT: u64 = 64 << 20;
/// The sizes that `heap_info` has had.
const HEAP_INFO_BYTES: [u64; 2] = [48, 32];
/// The first chunk of an arena's first heap is at most this far after that.
const MAX_ARENA_BYTES: u64 = 2304;

/// Adds the chunks that are in use, if a chain of them leads from the start of a heap to its very end. Otherwise it adds none.
fn walk_heap(memory: &mut Memory<'_>, heap: Range<u64>, found: &mut Vec<Node>) -> bool {
    let before = found.len();
    let mut chunk = heap.start;
    let mut previous = None;
    while let Some(header) = memory.word(chunk + 8) {
        found.extend(previous.filter(|_| header & PREVIOUS_IS_IN_USE != 0));
        let size = header & !FLAGS;
        // A heap ends with the top chunk, or with a header of size 0.
        if chunk != heap.start && heap.end - chunk == size.max(HEADER_BYTES) {
            return true;
        }
        if size < HEADER_BYTES || !size.is_multiple_of(16) || size >= heap.end - chunk {
            break;
        }
        // A block may use the first word of the next chunk.
        previous = Some(Node::unrecorded(Kind::Chunk, chunk + HEADER_BYTES..chunk + size + 8));
        chunk += size;
    }
    found.truncate(before);
    false
}

/// Walks the heap of an arena, if one starts at `start`. Returns its addresses.
fn walk_arena(memory: &mut Memory<'_>, start: u64, limit: u64, found: &mut Vec<Node>) -> Option<Range<u64>> {
    let arena = memory.word(start)?;
    let end =
        start.checked_add(memory.word(start + 16)?).filter(|&end| end <= limit && end > start + MAX_ARENA_BYTES)?;
    HEAP_INFO_BYTES.contains(&(arena % HEAP_ALIGNMENT)).then_some(())?;
    let first = start + arena % HEAP_ALIGNMENT;
    let last = first + if arena == first { MAX_ARENA_BYTES } else { 0 };
    (first..=last).step_by(16).any(|chunk| walk_heap(memory, chunk..end, found)).then_some(start..end)
}

/// Finds the chunks that are mappings of their own.
fn walk_mapped(memory: &mut Memory<'_>, range: Range<u64>, found: &mut Vec<Node>) {
    let page_bytes = hook::page_size() as u64;
    let mut next = range.start;
    for run in Vec::from_iter(memory.written_in(range.clone())) {
        next = next.max(run.start.next_multiple_of(page_bytes));
        while next < run.end {
            let header = memory.word(next + 8).filter(|header| header % page_bytes == IS_MAPPED);
            let size = header.map(|header| header - IS_MAPPED).filter(|size| (1..=range.end - next).contains(size));
            let size = size.filter(|_| memory.word(next) == Some(0));
            found.extend(size.map(|size| Node::unrecorded(Kind::Chunk, next + HEADER_BYTES..next + size)));
            next += size.unwrap_or(page_bytes);
        }
    }
}

/// Returns the chunks that are in use, and takes the heaps that they are in out of the `regions`. Any other heap stays a root.
pub fn walk(memory: &mut Memory<'_>, regions: &mut RangeMap<u64, Region>, holdings: &Holdings) -> Vec<Node> {
    let mut found = Vec::new();
    let mut walked = Vec::new();
    let main = Vec::from_iter(memory.mappings.iter().filter(|one| one.name == "[heap]").map(|one| one.range.clone()));
    if let Some((first, last)) = main.first().zip(main.last()) {
        walked.extend(Some(first.start..last.end).filter(|heap| walk_heap(memory, heap.clone(), &mut found)));
    }
    let anonymous = memory.mappings.iter().filter(|one| one.inode == 0 && one.is_writable && one.name != "[heap]");
    for range in Vec::from_iter(anonymous.map(|one| one.range.clone())) {
        for start in (range.start.next_multiple_of(HEAP_ALIGNMENT)..range.end).step_by(HEAP_ALIGNMENT as usize) {
            if memory.written_in(start..start + 1).next().is_some() {
                walked.extend(walk_arena(memory, start, range.end, &mut found));
            }
        }
    }
    walked.into_iter().for_each(|heap| regions.remove(heap));
    for (range, _) in regions.iter().filter(|(_, region)| **region == Region::Other) {
        holdings.mappings.gaps(range).for_each(|unknown| walk_mapped(memory, unknown, &mut found));
    }
    found
}
