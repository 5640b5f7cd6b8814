//! Regions of the program's own, and the switches for recording calls.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::Acquire;

use super::dispatcher;
use crate::subscribe::abi;

#[inline(always)]
fn mark(what: u32, name: &str) {
    let dispatcher = dispatcher();
    if dispatcher.running.load(Acquire) != 0 {
        // SAFETY: the name has that many bytes.
        unsafe { (dispatcher.mark)(what, name.as_ptr(), name.len()) };
    }
}

/// Ends a [`region`] when it is dropped.
#[derive(Debug)]
#[must_use = "dropping it ends the region"]
pub struct Region<'a>(&'a str, PhantomData<*const ()>);

/// Begins a region, which the trace and subscribers see as a call of a function with this name. With no agent running
/// it does nothing.
///
/// ```
/// let _region = inject_agent::region("load the index");
/// ```
#[inline(always)]
pub fn region(name: &str) -> Region<'_> {
    mark(abi::MARK_ENTER, name);
    Region(name, PhantomData)
}

impl Drop for Region<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        mark(abi::MARK_EXIT, self.0);
    }
}

/// Turns the recording of calls and regions on or off for the process. Subscribers hear of them all the same.
pub fn record_calls(on: bool) {
    mark(if on { abi::MARK_PROCESS_ON } else { abi::MARK_PROCESS_OFF }, "");
}

/// Turns the recording of calls and regions on or off for the calling thread. A call is recorded if both its thread and the process are on when it begins.
pub fn record_thread_calls(on: bool) {
    mark(if on { abi::MARK_THREAD_ON } else { abi::MARK_THREAD_OFF }, "");
}
