//! The subscriptions that are about particular functions.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::AtomicUsize;

use rustix::io::Errno;

use super::slots;
use crate::abi::{self, Callback, Event, Release};
use crate::functions::{self, Wanted};
use crate::state::{self, State};

/// Runs `work` on the functions with a name, or else on the one at an address. Gives its reason if it fails.
///
/// # Safety
///
/// The name must be null or a string, and the reason must have room for `capacity` bytes.
unsafe fn hook<T>(
    (name, address): (*const c_char, usize),
    (reason, capacity): (*mut c_char, usize),
    work: impl FnOnce(&mut State, Wanted<'_>) -> Result<T, (Errno, String)>,
) -> Result<T, i64> {
    // SAFETY: the caller's promise.
    let name = unsafe { name.as_ref().map(|first| CStr::from_ptr(first).to_bytes()) };
    let wanted = name.map_or(Wanted::At(address), Wanted::Named);
    let tell = |(error, text): (Errno, String)| {
        if let Some(room) = capacity.checked_sub(1) {
            let length = text.floor_char_boundary(room);
            // SAFETY: the caller's promise.
            unsafe {
                reason.copy_from(text.as_ptr().cast(), length);
                reason.add(length).write(0);
            }
        }
        error
    };
    let outcome = state::with(|state| work(state, wanted).map_err(tell)).unwrap_or(Err(Errno::NOTSUP));
    outcome.map_err(|error| -i64::from(error.raw_os_error()))
}

pub unsafe extern "C" fn attach(
    name: *const c_char,
    address: usize,
    callback: Option<Callback>,
    context: *mut c_void,
    release: Option<Release>,
    reason: *mut c_char,
    capacity: usize,
) -> i64 {
    // SAFETY: the caller's promise, for all of these.
    unsafe {
        let handle = super::add(abi::ENTER | abi::EXIT, 0, 0, true, callback, context, release);
        if handle < 0 {
            return handle;
        }
        let attached = hook((name, address), (reason, capacity), |state, wanted| {
            functions::attach(state, wanted, slots::index_of(handle))
        });
        attached.inspect_err(|_| slots::remove(handle)).err().unwrap_or(handle)
    }
}

pub unsafe extern "C" fn replace(
    name: *const c_char,
    address: usize,
    replacement: usize,
    original: &AtomicUsize,
    reason: *mut c_char,
    capacity: usize,
) -> i64 {
    extern "C" fn never(_: *mut Event, _: *mut c_void) -> i32 {
        0
    }
    super::pin(replacement as *const c_void, crate::start::settle().pinning);
    if let Err(error) = crate::start::for_subscriber(abi::ENTER) {
        return -i64::from(error.raw_os_error());
    }
    // SAFETY: the caller's promise. The subscription gets no event: its end is what restores the function.
    unsafe {
        match hook((name, address), (reason, capacity), |state, wanted| {
            functions::replace(state, wanted, replacement, original)
        }) {
            Ok((context, restore)) => super::add(0, 0, 0, false, Some(never), context, Some(restore)),
            Err(error) => error,
        }
    }
}
