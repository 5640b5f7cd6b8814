//! A reading of which of a process's pages are in memory.

use std::ops::Range;

/// What backs an [`Area`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Backing {
    /// Anonymous memory.
    Anonymous = 0,
    /// A file, or shared memory.
    File = 1,
    /// The main thread's stack.
    Stack = 2,
    /// The heap that `brk` manages.
    Break = 3,
    /// The agent's own memory.
    Agent = 4,
}

/// A mapping with resident pages, as the kernel lists it: adjacent mappings that are alike are merged.
#[derive(Clone, PartialEq, prost::Message)]
#[allow(missing_docs)]
pub struct Area {
    #[prost(uint64, tag = "1")]
    pub start: u64,
    #[prost(uint64, tag = "2")]
    pub end: u64,
    #[prost(uint64, tag = "3")]
    pub resident_bytes: u64,
    #[prost(enumeration = "Backing", tag = "4")]
    pub backing: i32,
    /// Counts of absent and of present pages, alternating. Empty if all are present, or if it is not known which are.
    #[prost(uint64, repeated, tag = "5")]
    pub runs: Vec<u64>,
}

impl Area {
    /// The ranges that its resident bytes are spread over.
    pub fn present(&self, page_size: u64) -> Vec<Range<u64>> {
        let step = |at: &mut u64, &[absent, present]: &[u64; 2]| {
            let start = at.saturating_add(absent.saturating_mul(page_size));
            *at = start.saturating_add(present.saturating_mul(page_size));
            Some(start..*at)
        };
        let whole = self.runs.is_empty().then_some(self.start..self.end);
        self.runs.as_chunks().0.iter().scan(self.start, step).chain(whole).filter(|range| !range.is_empty()).collect()
    }
}

/// One reading of a process's RSS.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Residency {
    /// The process's RSS.
    #[prost(uint64, tag = "1")]
    pub resident_bytes: u64,
    /// The mappings that it is in, by address. Most readings have none.
    #[prost(message, repeated, tag = "2")]
    pub areas: Vec<Area>,
    /// The highest RSS that the process has had since its exec or fork. Only a reading with areas has it.
    #[prost(uint64, tag = "3")]
    pub highest_bytes: u64,
}
