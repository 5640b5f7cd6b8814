//! The mappings that the agent has made for itself, so that the program's calls on its whole address space can leave them out.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The most mappings that are tracked; each recording thread has two. Any further ones are treated as the program's.
const MAX_RANGES: usize = 1 << 13;

/// A range that ends at 0 is not in use, and one that starts at 0 can be taken.
struct Entry {
    start: AtomicUsize,
    end: AtomicUsize,
}

static ENTRIES: [Entry; MAX_RANGES] = [const { Entry { start: AtomicUsize::new(0), end: AtomicUsize::new(0) } }; _];
static COUNT: AtomicUsize = AtomicUsize::new(0);
/// Whether the program has asked the kernel to lock all future mappings.
pub static LOCKS_FUTURE: AtomicBool = AtomicBool::new(false);

fn entries() -> &'static [Entry] {
    &ENTRIES[..COUNT.load(Acquire)]
}

/// Takes note of a new mapping, and keeps it from counting against the program's limit on locked memory.
pub fn add(start: usize, bytes: usize) {
    let take = |entry: &Entry| {
        entry.start.load(Relaxed) == 0 && entry.start.compare_exchange(0, start, Acquire, Relaxed).is_ok()
    };
    if let Some((index, entry)) = ENTRIES.iter().enumerate().find(|(_, entry)| take(entry)) {
        COUNT.fetch_max(index + 1, Release);
        entry.end.store((start + bytes).next_multiple_of(hook::page_size()), Release);
    }
    if LOCKS_FUTURE.load(Relaxed) && !super::sandbox::is_confined() {
        // SAFETY: unlocking changes no contents.
        let _ = unsafe { rustix::mm::munlock(start as *mut _, bytes) };
    }
}

/// Forgets a mapping that is about to be unmapped.
pub fn remove(start: usize) {
    for entry in entries().iter().filter(|entry| entry.start.load(Relaxed) == start) {
        entry.end.store(0, Release);
        entry.start.store(0, Release);
    }
}

pub fn all() -> impl Iterator<Item = Range<usize>> {
    let range = |entry: &Entry| {
        let end = entry.end.load(Acquire);
        let start = entry.start.load(Acquire);
        // The entry may have been given up, or reused, between the two loads.
        if entry.end.load(Relaxed) == end { start..end } else { 0..0 }
    };
    entries().iter().map(range).filter(|range| !range.is_empty())
}

/// The parts of `range` that are outside all the ranges that `holes` returns, in order.
pub fn parts_outside<I: Iterator<Item = Range<usize>>>(
    mut range: Range<usize>,
    holes: impl Fn() -> I,
) -> impl Iterator<Item = Range<usize>> {
    let next_part = move || {
        let rest = Some(range.clone()).filter(|rest| !rest.is_empty())?;
        let overlapping = holes().filter(|hole| hole.start < rest.end && rest.start < hole.end);
        let hole = overlapping.min_by_key(|hole| hole.start).unwrap_or(rest.end..rest.end);
        range.start = hole.end;
        Some(rest.start..hole.start)
    };
    std::iter::from_fn(next_part).filter(|part| !part.is_empty())
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    #[test]
    fn a_range_is_split_around_holes_in_any_order() {
        let parts = |range| Vec::from_iter(super::parts_outside(range, || [50..60, 10..20, 20..30].into_iter()));
        assert_eq!(parts(0..100), [0..10, 30..50, 60..100]);
        assert_eq!(parts(15..55), [Range { start: 30, end: 50 }]);
        assert_eq!(parts(12..28), []);
    }
}
