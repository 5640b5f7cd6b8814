//! Numbers the calls that events can name: the mapping system calls, then the heap functions.

use trace::record::CallId;

use crate::{heap, mapping};

const _: () = assert!(mapping::CALLS.len() + heap::FUNCTIONS.len() <= 256);

/// A call's name, which a null byte follows.
#[inline(always)]
pub fn name(call: CallId) -> &'static [u8] {
    let index = usize::from(call.0);
    mapping::CALLS
        .get(index)
        .map_or_else(|| heap::FUNCTIONS[index - mapping::CALLS.len()].name, |&(_, name)| name)
        .to_bytes()
}

/// Their names, by number.
pub fn names() -> Vec<String> {
    (0..mapping::CALLS.len() + heap::FUNCTIONS.len())
        .map(|index| String::from_utf8_lossy(name(CallId(index as u8))).into())
        .collect()
}

#[inline(always)]
pub fn of_system_call(number: i64) -> Option<CallId> {
    mapping::CALLS.iter().position(|&(known, _)| known == number).map(|index| CallId(index as u8))
}

pub fn of_heap_function(row: usize) -> CallId {
    CallId((mapping::CALLS.len() + row) as u8)
}
