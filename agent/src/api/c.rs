//! The functions of `include/agent.h`, which `libagent.so` exports.

use std::ffi::{c_char, c_int};

use super::{Error, Events, dispatcher};
use crate::subscribe::abi;

/// Defines the C functions in the calling library.
#[doc(hidden)]
#[macro_export]
macro_rules! c_functions {
    ($($name:ident => $field:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)+) => {$(
        /// See `agent.h`.
        ///
        /// # Safety
        ///
        /// The arguments must be as it says.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            #[allow(unused_unsafe)]
            // SAFETY: the table's function has the contract that `agent.h` gives this one.
            unsafe { ($crate::internal::dispatcher().$field)($($argument),*) }
        }
    )+};
    () => {
        $crate::c_functions! {
            agent_subscribe => subscribe(
                kinds: u32, priority: i32, flags: u32, callback: Option<$crate::internal::Callback>,
                context: *mut ::core::ffi::c_void, release: Option<$crate::internal::Release>
            ) -> i64;
            agent_attach => attach(
                glob: *const ::core::ffi::c_char, address: usize, callback: Option<$crate::internal::Callback>,
                context: *mut ::core::ffi::c_void, release: Option<$crate::internal::Release>,
                reason: *mut ::core::ffi::c_char, capacity: usize
            ) -> i64;
            agent_replace => replace(
                glob: *const ::core::ffi::c_char, address: usize, replacement: usize,
                original: &::core::sync::atomic::AtomicUsize, reason: *mut ::core::ffi::c_char, capacity: usize
            ) -> i64;
            agent_unsubscribe => unsubscribe(handle: i64);
            agent_lock => lock();
            agent_unlock => unlock();
            agent_report => report(kind: u32, address: usize, size: usize);
            agent_unhooked => unhooked(number: ::core::ffi::c_long, arguments: &[usize; 6]) -> isize;
        }

        /// See `agent.h`.
        ///
        /// # Safety
        ///
        /// `missing` must have room for `capacity` bytes.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn agent_self_test(kinds: u32, missing: *mut ::core::ffi::c_char, capacity: usize) -> i32 {
            // SAFETY: `missing` has room for `capacity` bytes.
            unsafe { $crate::internal::c::self_test(kinds, missing, capacity) }
        }

        /// See `agent.h`.
        #[unsafe(no_mangle)]
        pub extern "C" fn agent_version() -> u32 {
            $crate::internal::c::version()
        }

        /// See `agent.h`.
        #[unsafe(no_mangle)]
        pub extern "C" fn agent_event_size() -> u32 {
            $crate::internal::c::event_size()
        }

        /// See `agent.h`.
        #[unsafe(no_mangle)]
        pub extern "C" fn agent_try_lock() -> i32 {
            $crate::internal::c::try_lock()
        }

        /// See `agent.h`.
        ///
        /// # Safety
        ///
        /// `frames` must have room for `capacity` addresses.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn agent_call_stack(frames: *mut usize, capacity: usize) -> isize {
            // SAFETY: `frames` has room for `capacity` addresses.
            unsafe { $crate::internal::c::call_stack(frames, capacity) }
        }
    };
}

/// `agent_version`.
pub fn version() -> u32 {
    dispatcher().additions().map_or(1, |additions| additions.version)
}

/// `agent_event_size`.
pub fn event_size() -> u32 {
    dispatcher().additions().map_or(abi::EVENT_BYTES_V1, |additions| additions.event_bytes)
}

/// `agent_try_lock`.
pub fn try_lock() -> c_int {
    match dispatcher().additions().map(|additions| (additions.try_lock)()) {
        Some(true) => 0,
        Some(false) => -libc::EBUSY,
        None => -libc::ENOTSUP,
    }
}

/// `agent_call_stack`.
///
/// # Safety
///
/// `frames` must have room for `capacity` addresses.
pub unsafe fn call_stack(frames: *mut usize, capacity: usize) -> isize {
    let Some(additions) = dispatcher().additions() else { return -libc::ENOTSUP as isize };
    // SAFETY: `frames` has room for `capacity` addresses.
    unsafe { (additions.call_stack)(frames, capacity) as isize }
}

/// `agent_self_test`.
///
/// # Safety
///
/// `missing` must have room for `capacity` bytes.
pub unsafe fn self_test(kinds: u32, missing: *mut c_char, capacity: usize) -> c_int {
    let calls = [(abi::HEAP_CALL, Events::HEAP), (abi::MAPPING_CALL, Events::MAPPINGS)];
    let events =
        calls.iter().filter(|(kind, _)| kinds & kind != 0).fold(Events(kinds), |all, &(_, family)| all | family);
    let (count, text) = match super::self_test(events) {
        Ok(()) => (0, String::new()),
        Err(Error::Missing(names)) => (names.len(), names.join(", ")),
        Err(other) => (1, other.to_string()),
    };
    // SAFETY: `missing` has room for `capacity` bytes, and the format reads only the text's own.
    unsafe { libc::snprintf(missing, capacity, c"%.*s".as_ptr(), text.len() as c_int, text.as_ptr()) };
    count as c_int
}
