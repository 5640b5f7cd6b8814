//! Asks CUDA's driver, or HIP, what a call's arguments do not say.
//!
//! These questions change nothing in CUDA's driver, and its runtime, which remembers its last error, is never asked.
//! HIP is one library, and before version 7 each of its functions sets the last error, also to success. So HIP is asked
//! only before the program's call, or after one that has succeeded.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use hook::Module;
use hook::symbols::Exports;
use trace::gpu::{Space, Vendor};

use crate::subscribe::as_callback;

/// `CU_STREAM_PER_THREAD`.
pub const PER_THREAD_STREAM: usize = 2;
// Attributes of a pointer, and a value of the first.
const MEMORY_TYPE: usize = 2;
const IS_MANAGED: usize = 8;
const DEVICE_ORDINAL: usize = 9;
const HOST_MEMORY: usize = 1;

/// A function of the driver that only answers a question.
struct Query {
    name: &'static str,
    /// 0 while no driver that has it is loaded.
    address: AtomicUsize,
}

const fn query(name: &'static str) -> Query {
    Query { name, address: AtomicUsize::new(0) }
}

static QUERIES: [Query; 11] = [
    query("cuCtxGetCurrent"),
    query("cuCtxGetDevice"),
    query("cuPointerGetAttribute"),
    query("cuMemGetAddressRange_v2"),
    query("cuStreamIsCapturing"),
    query("cuStreamIsCapturing_ptsz"),
    query("cuDevicePrimaryCtxGetState"),
    query("hipGetDevice"),
    query("hipStreamGetDevice"),
    query("hipStreamIsCapturing"),
    query("hipMemGetAddressRange"),
];

/// Looks in a module for the query functions that have not been found yet.
pub fn find_queries(module: &Module) {
    for Query { name, address } in QUERIES.iter().filter(|query| query.address.load(Acquire) == 0) {
        address.store(Exports::of(module).function(name).map_or(0, |function| function.address), Release);
    }
}

/// Forgets the functions of a module that is being unloaded. If it was a vendor's driver, returns the vendor.
pub fn forget(module: &std::ops::Range<usize>) -> Option<Vendor> {
    let mut vendor = None;
    for query in QUERIES.iter().filter(|query| module.contains(&query.address.load(Acquire))) {
        query.address.store(0, Release);
        vendor = Some(if query.name.starts_with("hip") { Vendor::Amd } else { Vendor::Nvidia });
    }
    vendor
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

pub fn current_device(vendor: Vendor) -> Option<u32> {
    let name = if vendor == Vendor::Amd { "hipGetDevice" } else { "cuCtxGetDevice" };
    ask(name, |answer, _| [answer, 0, 0]).map(|device| device as u32)
}

pub fn device_of_hip_stream(stream: usize) -> Option<u32> {
    ask("hipStreamGetDevice", |answer, _| [stream, answer, 0]).map(|device| device as u32)
}

fn attribute(pointer: usize, attribute: usize) -> Option<usize> {
    ask("cuPointerGetAttribute", |answer, _| [answer, attribute, pointer])
}

/// A pool, a stream or another process can give memory on any device.
pub fn device_of(pointer: usize) -> Option<u32> {
    let device = attribute(pointer, DEVICE_ORDINAL).map(|device| device as u32);
    device.filter(|&device| device as i32 >= 0).or_else(|| current_device(Vendor::Nvidia))
}

/// The space of a block of CUDA's, from a pool that nothing is known of.
pub fn space_of(pointer: usize) -> Space {
    if attribute(pointer, IS_MANAGED).is_some_and(|is_managed| is_managed != 0) {
        Space::Managed
    } else if attribute(pointer, MEMORY_TYPE) == Some(HOST_MEMORY) {
        Space::Pinned
    } else {
        Space::Device
    }
}

pub fn size_at(vendor: Vendor, pointer: usize) -> Option<usize> {
    let name = if vendor == Vendor::Amd { "hipMemGetAddressRange" } else { "cuMemGetAddressRange_v2" };
    ask(name, |answer, base| [base, answer, pointer])
}

pub fn is_capturing(vendor: Vendor, stream: usize, is_per_thread: bool) -> bool {
    let name = match vendor {
        Vendor::Amd => "hipStreamIsCapturing",
        _ if is_per_thread => "cuStreamIsCapturing_ptsz",
        _ => "cuStreamIsCapturing",
    };
    ask(name, |answer, _| [stream, answer, 0]).is_some_and(|status| status != 0)
}

pub fn is_primary_active(device: u32) -> Option<bool> {
    ask("cuDevicePrimaryCtxGetState", |answer, flags| [device as usize, flags, answer]).map(|active| active != 0)
}
