//! SyscallSet the calls that events can name: the mapping system calls, then the heap functions, then CUDA's.

use trace::record::CallId;

use crate::{gpu, heap, mapping};

const FIRST_GPU: usize = mapping::CALLS.len() + heap::FUNCTIONS.len();
const _: () = assert!(FIRST_GPU + gpu::ROWS.len() <= 256);

/// A mapping or heap call's name, which a null byte follows.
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
    let names =
        (0..FIRST_GPU).map(|index| name(CallId(index as u8))).chain(gpu::ROWS.iter().map(|row| row.name.to_bytes()));
    names.map(|name| String::from_utf8_lossy(name).into()).collect()
}

#[inline(always)]
pub fn of_system_call(number: i64) -> Option<CallId> {
    mapping::CALLS.iter().position(|&(known, _)| known == number).map(|index| CallId(index as u8))
}

pub fn of_heap_function(row: usize) -> CallId {
    CallId((mapping::CALLS.len() + row) as u8)
}

pub fn of_gpu_function(row: usize) -> CallId {
    CallId((FIRST_GPU + row) as u8)
}
