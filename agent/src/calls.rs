//! Numbers the calls that events can name: the mapping system calls, then the heap functions.

use trace::record::CallId;

use crate::{heap, mapping};

const _: () = assert!(mapping::CALLS.len() + heap::FUNCTIONS.len() <= 256);

/// Their names, by number.
pub fn names() -> Vec<String> {
    let heap = heap::FUNCTIONS.iter().map(|function| function.name);
    mapping::CALLS.iter().map(|&(_, name)| name).chain(heap).map(String::from).collect()
}

pub fn of_system_call(number: i64) -> Option<CallId> {
    mapping::CALLS.iter().position(|&(known, _)| known == number).map(|index| CallId(index as u8))
}

pub fn of_heap_function(row: usize) -> CallId {
    CallId((mapping::CALLS.len() + row) as u8)
}
