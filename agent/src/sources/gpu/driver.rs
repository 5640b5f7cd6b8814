//! Asks the driver what a call's arguments do not say. These questions change nothing in it, and the runtime,
//! which remembers its last error, is never asked.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use hook::Module;
use hook::symbols::Exports;

use crate::subscribe::as_callback;

/// `CU_STREAM_PER_THREAD`.
pub const PER_THREAD_STREAM: usize = 2;
const DEVICE_ORDINAL: usize = 9;

/// A function of the driver that only answers a question.
struct Query {
    name: &'static str,
    /// 0 while no driver that has it is loaded.
    address: AtomicUsize,
}

const fn query(name: &'static str) -> Query {
    Query { name, address: AtomicUsize::new(0) }
}

static QUERIES: [Query; 7] = [
    query("cuCtxGetCurrent"),
    query("cuCtxGetDevice"),
    query("cuPointerGetAttribute"),
    query("cuMemGetAddressRange_v2"),
    query("cuStreamIsCapturing"),
    query("cuStreamIsCapturing_ptsz"),
    query("cuDevicePrimaryCtxGetState"),
];

/// Looks in a module for the query functions that have not been found yet.
pub fn find_queries(module: &Module) {
    for Query { name, address } in QUERIES.iter().filter(|query| query.address.load(Acquire) == 0) {
        address.store(Exports::of(module).function(name).map_or(0, |function| function.address), Release);
    }
}

/// Forgets the functions of a module that is being unloaded. Returns whether it was the driver.
pub fn forget(module: &std::ops::Range<usize>) -> bool {
    let own = QUERIES.iter().filter(|query| module.contains(&query.address.load(Acquire)));
    own.map(|query| query.address.store(0, Release)).count() > 0
}

/// Calls a query function with the arguments that `arguments` makes of the addresses of an answer and of a spare word.
fn ask(name: &str, arguments: impl FnOnce(usize, usize) -> [usize; 3]) -> Option<usize> {
    let address = QUERIES.iter().find(|query| query.name == name)?.address.load(Acquire);
    let mut answer = 0usize;
    let mut spare = 0usize;
    let [a, b, c] = arguments(&raw mut answer as usize, &raw mut spare as usize);
    // SAFETY: each takes at most three integers and pointers, and writes at most a word through a pointer.
    let function: Option<extern "C" fn(usize, usize, usize) -> i32> = unsafe { std::mem::transmute(address) };
    // The program did not make this call, so it must not be traced.
    (function.map(|function| as_callback(|| function(a, b, c)))? == 0).then_some(answer)
}

pub fn current_context() -> Option<usize> {
    ask("cuCtxGetCurrent", |answer, _| [answer, 0, 0])
}

pub fn current_device() -> Option<u32> {
    ask("cuCtxGetDevice", |answer, _| [answer, 0, 0]).map(|device| device as u32)
}

/// A pool, a stream or another process can give memory on any device.
pub fn device_of(pointer: usize) -> Option<u32> {
    let device = ask("cuPointerGetAttribute", |answer, _| [answer, DEVICE_ORDINAL, pointer]);
    device.map(|device| device as u32).filter(|&device| device as i32 >= 0).or_else(current_device)
}

pub fn size_at(pointer: usize) -> Option<usize> {
    ask("cuMemGetAddressRange_v2", |answer, base| [base, answer, pointer])
}

pub fn is_capturing(stream: usize, is_per_thread: bool) -> bool {
    let name = if is_per_thread { "cuStreamIsCapturing_ptsz" } else { "cuStreamIsCapturing" };
    ask(name, |answer, _| [stream, answer, 0]).is_some_and(|status| status != 0)
}

pub fn is_primary_active(device: u32) -> Option<bool> {
    ask("cuDevicePrimaryCtxGetState", |answer, flags| [device as usize, flags, answer]).map(|active| active != 0)
}
