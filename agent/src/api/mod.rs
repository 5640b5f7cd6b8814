//! The public API. It is a client of the dispatcher, which may be another copy's, and knows only that one's table of C functions.

pub mod c;
mod call;
mod call_stack;
mod event;
mod function;
mod gpu;
mod lock;
mod record;
mod region;
mod self_test;
mod stream;
mod subscribe;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Acquire;

pub use self::call::Call;
pub use self::call_stack::call_stack;
pub use self::event::{Event, Events};
pub use self::function::{Function, Original, attach, replace};
pub use self::gpu::GpuMemory;
pub use self::lock::{Lock, LockGuard};
pub use self::record::{Frame, Record};
pub use self::region::{Region, record_calls, record_thread_calls, region};
pub use self::self_test::self_test;
pub use self::subscribe::{Error, Subscriber, Subscription, subscribe};
use crate::loader;
use crate::subscribe::abi::{self, Additions, Table};

static CHOSEN: OnceLock<&'static Table> = OnceLock::new();

/// The table of the copy that is running, or else of the first that was loaded: all copies agree on that.
#[inline(always)]
pub fn dispatcher() -> &'static Table {
    // Not `get_or_init`: a thread that holds the loader's lock could then wait for one that wants it.
    CHOSEN.get().copied().unwrap_or_else(choose)
}

/// The functions that the first release lacks, or an error that says which `feature` needs them.
fn additions(feature: &'static str) -> Result<&'static Additions, Error> {
    dispatcher().additions().ok_or(Error::OldAgent(feature))
}

#[cold]
fn choose() -> &'static Table {
    let mut chosen = None;
    hook::with_modules(|modules| {
        // SAFETY: the note is the agent's, and the module of the chosen table is kept loaded below.
        let tables =
            modules.filter_map(|module| Some(unsafe { Table::from_note(module.note(abi::NOTE)?.as_ptr().cast()) }));
        chosen = tables.min_by_key(|table| table.running.load(Acquire) == 0);
    });
    let chosen = chosen.unwrap_or_else(Table::own);
    loader::pin(std::ptr::from_ref(chosen).cast(), protocol::settings::Pinning::Lazy);
    CHOSEN.get_or_init(|| chosen)
}

/// Tells subscribers that a range has been mapped, for a host that has hooks of its own.
/// See [`Subscriber::external`].
pub fn report_map(address: usize, size: usize) {
    (dispatcher().report)(abi::MAP, address, size);
}

/// Tells subscribers that a range is about to go, for a host that has hooks of its own.
/// See [`Subscriber::external`].
pub fn report_unmap(address: usize, size: usize) {
    (dispatcher().report)(abi::UNMAP, address, size);
}

/// Makes a system call that neither subscribers nor the trace hear of.
///
/// # Safety
///
/// As for that system call.
pub unsafe fn unhooked(number: i64, arguments: [usize; 6]) -> std::io::Result<usize> {
    // SAFETY: the caller answers for the system call and its arguments.
    match unsafe { (dispatcher().unhooked)(number, &arguments) } {
        error @ -4095..0 => Err(std::io::Error::from_raw_os_error(-error as i32)),
        result => Ok(result as usize),
    }
}
