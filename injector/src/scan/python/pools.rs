//! Finds the blocks that pymalloc has handed out, by the header of each of its pools.

use std::ops::Range;

use trace::scan::Interpreter;

use crate::scan::memory::Memory;
use crate::scan::nodes::{Kind, Node};

const HEADER_BYTES: u64 = 48;
const SIZE_CLASSES: u64 = 32;
/// The sizes that a pool has had. The larger came with 3.10, unless that was built without its radix tree.
const POOL_BYTES: [u64; 2] = [4 << 10, 16 << 10];

/// Adds the blocks of a pool that are in use, if one starts at `pool`. Returns its size.
fn walk_pool(memory: &mut Memory<'_>, pool: u64, found: &mut Vec<Node>) -> Option<u64> {
    let size = 16 * (Some(memory.word(pool + 32)? >> 32).filter(|&class| class < SIZE_CLASSES)? + 1);
    let offsets = memory.word(pool + 40)?;
    let pool_bytes = Some((offsets >> 32) + size).filter(|bytes| POOL_BYTES.contains(bytes))?;
    let carved_bytes = (offsets & u64::from(u32::MAX)).min(pool_bytes).checked_sub(HEADER_BYTES)?;
    pool.is_multiple_of(pool_bytes).then_some(())?;
    let mut is_free = vec![memory.word(pool)? as u32 == 0; (carved_bytes / size) as usize];
    let mut next = memory.word(pool + 8)?;
    while let Some(slot) =
        is_free.get_mut((next.wrapping_sub(pool + HEADER_BYTES) / size) as usize).filter(|slot| !**slot)
    {
        *slot = true;
        next = memory.word(next)?;
    }
    let starts = (pool + HEADER_BYTES..).step_by(size as usize).zip(is_free).filter(|&(_, is_free)| !is_free);
    found.extend(starts.map(|(start, _)| Node::unrecorded(Kind::Pooled, start..start + size)));
    Some(pool_bytes)
}

/// Adds the blocks of all the pools within a range. A free-threaded build has none.
pub fn walk_pools(memory: &mut Memory<'_>, interpreter: &Interpreter, range: Range<u64>, found: &mut Vec<Node>) {
    let mut next = range.start;
    for run in Vec::from_iter(memory.written_in(range).filter(|_| !interpreter.is_free_threaded)) {
        next = next.max(run.start.next_multiple_of(POOL_BYTES[0]));
        while next < run.end {
            next += walk_pool(memory, next, found).unwrap_or(POOL_BYTES[0]);
        }
    }
}
