//! Numbers the calls that events can name, such as `mmap` and `malloc`. An image's description lists the names by number.

use std::ffi::CStr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use trace::record::CallId;

/// The calls of one source, which get consecutive numbers.
pub struct CallNames {
    count: usize,
    name: fn(usize) -> &'static CStr,
    first: AtomicU8,
}

impl CallNames {
    /// `name` gives the name for each index below `count`.
    pub const fn new(count: usize, name: fn(usize) -> &'static CStr) -> Self {
        Self { count, name, first: AtomicU8::new(0) }
    }

    /// Numbers these calls after those that are in `all`, and adds their names to it.
    pub fn append_to(&self, all: &mut Vec<String>) {
        assert!(all.len() + self.count <= 1 << u8::BITS, "a record has one byte for its call");
        self.first.store(all.len() as u8, Relaxed);
        all.extend((0..self.count).map(|index| (self.name)(index).to_string_lossy().into_owned()));
    }

    /// The number of the source's call at `index`.
    pub fn id(&self, index: usize) -> CallId {
        CallId(self.first.load(Relaxed) + index as u8)
    }
}
