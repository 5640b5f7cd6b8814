//! Numbers the calls that events can name, such as `mmap` and `malloc`. An image's description lists the names by number.

use std::ffi::CStr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use trace::record::CallId;

/// The most rows that one source's table may have.
const MAX_ROWS: usize = 256;

/// The calls of one source. Rows that have the same name share a number.
pub struct CallNames {
    count: usize,
    name: fn(usize) -> &'static CStr,
    numbers: [AtomicU8; MAX_ROWS],
}

impl CallNames {
    /// `name` gives the name for each row below `count`.
    pub const fn new(count: usize, name: fn(usize) -> &'static CStr) -> Self {
        assert!(count <= MAX_ROWS);
        Self { count, name, numbers: [const { AtomicU8::new(0) }; MAX_ROWS] }
    }

    /// Adds each of this source's names to `all` once, and numbers each call by its name's place there.
    pub fn append_to(&self, all: &mut Vec<String>) {
        let first = all.len();
        for (row, number) in self.numbers[..self.count].iter().enumerate() {
            let name = (self.name)(row).to_string_lossy();
            let place = all[first..].iter().position(|known| *known == name).map_or(all.len(), |index| first + index);
            if place == all.len() {
                all.push(name.into_owned());
            }
            number.store(place.try_into().expect("a record has one byte for its call"), Relaxed);
        }
    }

    /// The number of the call in a row.
    pub fn id(&self, row: usize) -> CallId {
        CallId(self.numbers[row % MAX_ROWS].load(Relaxed))
    }
}
