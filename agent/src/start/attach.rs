//! `agent_attach` and `agent_replace`: the subscriptions that are about particular functions.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::AtomicUsize;

use rustix::io::Errno;

use super::on_demand::{self, add_subscriber};
use crate::loader;
use crate::sources::functions::{self, Failure, Wanted};
use crate::subscribe::abi::{self, Callback, Event, Release};
use crate::subscribe::slots::{self, Subscriber};
use crate::sys::lock::{self, Held};

/// Which functions a client means, and where it wants the reason for a refusal.
struct Request {
    /// A glob, or null for the function at `address`.
    name: *const c_char,
    address: usize,
    reason: *mut c_char,
    capacity: usize,
}

impl Request {
    /// Runs `work` on the functions. If that fails, it writes the reason and returns the negated error.
    ///
    /// # Safety
    ///
    /// `name` must be null or a string, and `reason` must have room for `capacity` bytes.
    unsafe fn run<T>(self, work: impl FnOnce(Held<'_>, Wanted<'_>) -> Result<T, Failure>) -> Result<T, i64> {
        // SAFETY: a name that is not null is a string.
        let name = unsafe { self.name.as_ref().map(|first| CStr::from_ptr(first).to_bytes()) };
        let wanted = name.map_or(Wanted::At(self.address), Wanted::Named);
        let write_reason = |Failure { error, reason }: Failure| {
            if let Some(room) = self.capacity.checked_sub(1) {
                let length = reason.floor_char_boundary(room);
                // SAFETY: the text and its null take at most `capacity` bytes.
                unsafe {
                    self.reason.copy_from(reason.as_ptr().cast(), length);
                    self.reason.add(length).write(0);
                }
            }
            error
        };
        let outcome = lock::with(|held| work(held, wanted).map_err(write_reason)).unwrap_or(Err(Errno::NOTSUP));
        outcome.map_err(|error| -i64::from(error.raw_os_error()))
    }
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
    let subscriber =
        Subscriber { kinds: abi::ENTER | abi::EXIT, detach: Some(functions::detach), callback, context, release };
    // SAFETY: `agent_attach` requires that both functions can be called with the context.
    let handle = unsafe { add_subscriber(subscriber, 0, 0) };
    if handle < 0 {
        return handle;
    }
    let request = Request { name, address, reason, capacity };
    // SAFETY: `agent_attach` requires a name that is null or a string, and that much room for the reason.
    let attached = unsafe { request.run(|held, wanted| functions::attach(held, wanted, slots::index_of(handle))) };
    attached.inspect_err(|_| slots::remove(handle)).err().unwrap_or(handle)
}

pub unsafe extern "C" fn replace(
    name: *const c_char,
    address: usize,
    replacement: usize,
    original: &AtomicUsize,
    reason: *mut c_char,
    capacity: usize,
) -> i64 {
    extern "C" fn never_called(_: *mut Event, _: *mut c_void) -> i32 {
        0
    }
    loader::pin(replacement as *const c_void, on_demand::settings().pinning);
    if let Err(error) = on_demand::prepare_for_subscriber(abi::ENTER) {
        return -i64::from(error.raw_os_error());
    }
    let request = Request { name, address, reason, capacity };
    // SAFETY: `agent_replace` requires a name that is null or a string, that much room for the reason, and a replacement
    // that does all that the function's callers rely on.
    match unsafe { request.run(|held, wanted| functions::replace(held, wanted, replacement, original)) } {
        Ok((context, restore)) => {
            // The subscription gets no event. Its end is what restores the function.
            let subscriber =
                Subscriber { kinds: 0, detach: None, callback: Some(never_called), context, release: Some(restore) };
            // SAFETY: `restore` was returned for this context, and the callback ignores it.
            unsafe { add_subscriber(subscriber, 0, 0) }
        }
        Err(error) => error,
    }
}
