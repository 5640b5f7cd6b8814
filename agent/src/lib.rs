//! Hear of each allocation, mapping and library of this process, and of an unmapping before it happens.
//!
//! **A callback must take no lock but [`Lock`].** It runs in the thread that caused the event, perhaps inside
//! `malloc` or the loader, with their locks held. So no `Mutex`, no `println!`, no channel, no `dlopen`.
//! `INJECT_CALLBACK_TIMEOUT=2` shows where one hangs. It may allocate and free as it likes.
//!
//! | To | Use |
//! | --- | --- |
//! | See events as they happen | [`subscribe`], or [`Subscriber`] for the options |
//! | Share state with the rest of the program | [`Subscriber::subscribe_with`] |
//! | Find where an event came from | [`call_stack`], [`Subscriber::stacks`] |
//! | Change or fail calls | [`Subscriber::intercept`] |
//! | See a function's calls, or replace it | [`attach`], [`replace`] |
//! | Mark a part of the program for the trace | [`region`], [`record_calls`] |
//! | See events later, with no restrictions | [`Subscriber::channel`], [`Subscriber::spawn`] |
//! | Subscribe in a program that does not link this crate | [`subscriber!`] |
//!
//! Nothing is hooked until the first subscription, and no trace is written. All the copies of this crate in
//! a process, and `libagent.so`, share one set of hooks.

// The layers, from the bottom up. Each imports only from those before it, and `tests/layers.rs` checks that.
// `docs/architecture.md` describes them.
mod sys;

mod record;

mod subscribe;

mod loader;

mod sources;

mod compat;

mod diagnostics;

mod api;

mod start;

pub use api::{
    Call, Error, Event, Events, Frame, Function, GpuMemory, Lock, LockGuard, Original, Record, Region, Subscriber,
    Subscription, attach, call_stack, record_calls, record_thread_calls, region, replace, report_map, report_unmap,
    self_test, subscribe, unhooked,
};

pub use trace::gpu::{Space, Vendor};

/// For this crate's macros and the rest of inject. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use protocol::attach::Exchange;

    pub use crate::api::{c, dispatcher};
    pub use crate::start::{before_constructors, run_pending, serve};
    pub use crate::subscribe::abi::{Callback, Release};
    pub use crate::sys::memory::Allocator;

    /// The names of the settings.
    pub fn setting_names() -> impl Iterator<Item = &'static str> {
        protocol::settings::TABLE.iter().map(|row| row.name)
    }

    /// Runs a subscriber's first function, and returns what `agent_subscriber_v1` should.
    pub fn start_subscriber<E: std::fmt::Display>(start: fn() -> Result<crate::Subscription, E>) -> i32 {
        let started = || {
            start()
                .map(crate::Subscription::detach)
                .inspect_err(|error| crate::sys::log::print(format_args!("{error}")))
                .is_ok()
        };
        (!std::panic::catch_unwind(started).unwrap_or(false)).into()
    }
}

/// Makes the calling `cdylib` a subscriber for `inject-run --subscriber`. The function is called before the
/// program's `main`, and the subscription that it returns lasts to the end.
///
/// ```
/// use inject_agent::{Error, Events, Subscription};
///
/// fn start() -> Result<Subscription, Error> {
///     inject_agent::subscribe(Events::UNMAP, |_event| {})
/// }
///
/// inject_agent::subscriber!(start);
/// # assert_eq!(agent_subscriber_v1(), 0);
/// ```
#[macro_export]
macro_rules! subscriber {
    ($start:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn agent_subscriber_v1() -> i32 {
            $crate::internal::start_subscriber($start)
        }
    };
}

/// Makes the calling `cdylib` an agent to preload. Link it with `-z initfirst -init __gmon_start__`.
#[doc(hidden)]
#[macro_export]
macro_rules! preload {
    () => {
        #[global_allocator]
        static ALLOCATOR: $crate::internal::Allocator = $crate::internal::Allocator;

        $crate::private_string_functions!();
        $crate::c_functions!();

        // A private unwinder: loading the system's libgcc_s would shut out a newer one that the program brings.
        #[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
        unsafe extern "C" {}

        /// The agent's constructor. Nearly every other library calls it too, if it exists, just before its own.
        #[unsafe(no_mangle)]
        pub extern "C" fn __gmon_start__() {
            $crate::internal::before_constructors();
            inject_exchange.is_loaded.store(1, ::core::sync::atomic::Ordering::Release);
        }

        /// Where an attacher finds the agent's replies.
        #[unsafe(no_mangle)]
        #[allow(non_upper_case_globals)]
        pub static inject_exchange: $crate::internal::Exchange = $crate::internal::Exchange::empty();

        /// What an attacher has a thread of the process call.
        ///
        /// # Safety
        ///
        /// `request` must point to `length` bytes, and `frame` to the signal frame that they describe.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn inject_serve(request: *const u8, length: usize, frame: *mut u8) {
            // SAFETY: the caller promises both.
            unsafe { $crate::internal::serve(&inject_exchange, ::core::slice::from_raw_parts(request, length), frame) };
        }

        $crate::indirect_function!(inject_under_loader_lock, $crate::internal::run_pending);

        /// AddressSanitizer refuses to run behind another library, lest that hide its `malloc`. This one does not.
        #[unsafe(no_mangle)]
        pub extern "C" fn __asan_default_options() -> *const ::core::ffi::c_char {
            c"verify_asan_link_order=0".as_ptr()
        }
    };
}
