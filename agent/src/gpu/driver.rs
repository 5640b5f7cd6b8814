//! Asks the driver what a call's arguments do not say. These questions change nothing in it, and the runtime,
//! which remembers its last error, is never asked.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use hook::Module;
use hook::symbols::Exports;

use crate::hub;

/// `CU_STREAM_PER_THREAD`.
pub const PER_THREAD_STREAM: usize = 2;
const DEVICE_ORDINAL: usize = 9;

struct Question(&'static str, AtomicUsize);

static QUESTIONS: [Question; 7] = [
    Question("cuCtxGetCurrent", AtomicUsize::new(0)),
    Question("cuCtxGetDevice", AtomicUsize::new(0)),
    Question("cuPointerGetAttribute", AtomicUsize::new(0)),
    Question("cuMemGetAddressRange_v2", AtomicUsize::new(0)),
    Question("cuStreamIsCapturing", AtomicUsize::new(0)),
    Question("cuStreamIsCapturing_ptsz", AtomicUsize::new(0)),
    Question("cuDevicePrimaryCtxGetState", AtomicUsize::new(0)),
];

/// Puts the questions that have nobody to answer them to this module.
pub fn meet(module: &Module) {
    for Question(name, address) in QUESTIONS.iter().filter(|question| question.1.load(Acquire) == 0) {
        address.store(Exports::of(module).function(name).map_or(0, |function| function.address), Release);
    }
}

/// Stops asking a module that is going, and says whether it was the driver.
pub fn forget(module: &std::ops::Range<usize>) -> bool {
    let own = QUESTIONS.iter().filter(|question| module.contains(&question.1.load(Acquire)));
    own.map(|question| question.1.store(0, Release)).count() > 0
}

/// Calls one with the arguments that `arguments` makes of the addresses of an answer and of a spare word.
fn ask(name: &str, arguments: impl FnOnce(usize, usize) -> [usize; 3]) -> Option<usize> {
    let address = QUESTIONS.iter().find(|question| question.0 == name)?.1.load(Acquire);
    let (mut answer, mut spare) = (0usize, 0usize);
    let [a, b, c] = arguments(&raw mut answer as usize, &raw mut spare as usize);
    // SAFETY: each takes at most three integers and pointers, and writes at most a word through a pointer.
    let function: Option<extern "C" fn(usize, usize, usize) -> i32> = unsafe { std::mem::transmute(address) };
    // These are no calls of the program's.
    (function.map(|function| hub::sheltered(|| function(a, b, c)))? == 0).then_some(answer)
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
