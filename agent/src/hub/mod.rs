//! Runs subscribers' callbacks. Of all the copies of the agent in a process one does this, and the
//! others reach it through its [`TABLE`].
//!
//! `slots` holds the subscriptions and calls them, under the `lock` if they ask for it and under the
//! `watchdog` if that is on. Some `attach` to particular functions. What a callback allocates is served by
//! `heap::divert`.

mod attach;
mod lock;
mod slots;
mod watchdog;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::sync::atomic::AtomicU32;

use protocol::settings::Pinning;
use rustix::io::Errno;

pub use self::lock::{acquire as lock, release as unlock};
pub use self::slots::{Phase, publish, publish_among, wanting, wants};
use crate::abi::{self, Callback, Event, Release, Table};
use crate::stack::Start;
use crate::thread::Thread;
use crate::{mapping, start};

/// Callbacks may be this deep within each other on one thread.
const MAX_DEPTH: usize = 4;

/// A thread's part. All zeros is one that is in no callback.
pub struct ThreadHub {
    /// The slots whose callbacks it is in: the first `depth` of these.
    running: [Cell<u8>; MAX_DEPTH],
    depth: Cell<u8>,
    /// Its name in the lock word, once it has one.
    serial: Cell<u32>,
    /// How many times over it holds the lock or is about to.
    holds: Cell<u32>,
    /// How many of those came when it had the lock already.
    nested: Cell<u32>,
}

impl ThreadHub {
    /// Whether it must keep out of the program's allocator, because it may be inside that already or
    /// be waited for by a thread that is.
    #[inline(always)]
    pub fn is_sheltered(&self) -> bool {
        self.depth.get() != 0 || self.holds.get() != 0
    }
}

pub static TABLE: Table = Table {
    size: size_of::<Table>() as u32,
    running: AtomicU32::new(0),
    subscribe,
    unsubscribe: slots::remove,
    lock: lock::acquire,
    unlock: lock::release,
    shelter,
    report,
    unhooked,
    announced,
    configure,
    attach: attach::attach,
    replace: attach::replace,
    mark: crate::functions::mark,
};

// The symbol is for `table` to refer to, so that the note is linked wherever the table is used.
std::arch::global_asm!(
    ".pushsection .note.inject, \"aR\", %note",
    ".balign 4",
    ".long 7, 4, {kind}",
    ".asciz \"inject\"",
    ".balign 4",
    ".globl inject_note",
    ".hidden inject_note",
    "inject_note: .long {table} - .",
    ".hidden {table}",
    ".popsection",
    kind = const abi::NOTE.1,
    table = sym TABLE,
);

/// The table that the body of a note points to.
///
/// # Safety
///
/// It must be such a body, in a module that stays loaded.
pub unsafe fn table_of(body: *const i32) -> &'static Table {
    // SAFETY: the caller's promise.
    unsafe { &*body.wrapping_byte_offset(*body as isize).cast() }
}

/// This copy's own.
pub fn table() -> &'static Table {
    unsafe extern "C" {
        static inject_note: i32;
    }
    // SAFETY: it is defined above.
    unsafe { table_of(&raw const inject_note) }
}

/// Forgets the threads that a fork has left behind.
pub fn begin_child() {
    slots::begin_child();
    lock::begin_child();
}

/// Keeps the library at an address loaded for good.
pub fn pin(address: *const c_void, how: Pinning) {
    let mode = match how {
        Pinning::Lazy => libc::RTLD_LAZY,
        Pinning::Now => libc::RTLD_NOW,
        Pinning::None => return,
    };
    // SAFETY: `dladdr` fills in the name when it succeeds, and a library that is loaded runs no code here.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let program = libc::getauxval(libc::AT_PHDR) as usize & !(hook::page_size() - 1);
        if libc::dladdr(address, &mut found) != 0 && found.dli_fbase as usize != program {
            libc::dlopen(found.dli_fname, mode | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}

unsafe extern "C" fn subscribe(
    kinds: u32,
    priority: i32,
    flags: u32,
    callback: Option<Callback>,
    context: *mut c_void,
    release: Option<Release>,
) -> i64 {
    // SAFETY: the caller's promise.
    unsafe { add(kinds, priority, flags, false, callback, context, release) }
}

/// One that is `attached` gets only the events of the functions that name it.
unsafe fn add(
    kinds: u32,
    priority: i32,
    flags: u32,
    attached: bool,
    callback: Option<Callback>,
    context: *mut c_void,
    release: Option<Release>,
) -> i64 {
    let add = || {
        let locked = flags & (abi::LOCKED | abi::REPLAY) != 0;
        let queues_calls = locked && kinds & (abi::HEAP_CALL | abi::MAPPING_CALL) != 0;
        let is_known = kinds >> abi::KINDS == 0 && flags <= abi::LOCKED | abi::REPLAY | abi::EXTERNAL;
        let callback = callback.filter(|_| is_known && !queues_calls).ok_or(Errno::INVAL)?;
        if !Thread::current().hub.is_sheltered() {
            pin(callback as *const c_void, start::settle().pinning);
        }
        start::for_subscriber(if flags & abi::EXTERNAL == 0 { kinds } else { 0 })?;
        watchdog::install();
        slots::add(slots::Subscriber { kinds, attached, callback: Some(callback), context, release }, priority, locked)
    };
    match add() {
        Ok(handle) => {
            if flags & abi::REPLAY != 0 {
                replay(handle);
            }
            handle
        }
        Err(error) => {
            if let Some(release) = release {
                // SAFETY: the caller gave it for this.
                unsafe { release(context) };
            }
            -i64::from(error.raw_os_error())
        }
    }
}

fn replay(handle: i64) {
    // Under the lock, a range that goes meanwhile is heard of after it has been replayed.
    lock::acquire();
    for range in mapping::existing() {
        lock::deliver(
            handle,
            &mut Event::new(abi::MAP, c"existing".to_bytes(), range.addresses.start, range.addresses.len()),
        );
    }
    // SAFETY: it was taken above.
    unsafe { lock::release() };
}

extern "C" fn shelter() -> u32 {
    let Thread { hub, catching_up, .. } = Thread::current();
    u32::from(hub.depth.get())
        + u32::from(hub.holds.get() != 0) * abi::HOLDING
        + u32::from(catching_up.get()) * abi::CATCHING_UP
}

/// Runs `work` with its allocations served as a callback's are.
pub fn sheltered<T>(work: impl FnOnce() -> T) -> T {
    let holds = &Thread::current().hub.holds;
    holds.update(|holds| holds + 1);
    let result = work();
    holds.update(|holds| holds - 1);
    result
}

extern "C" fn report(kind: u32, address: usize, size: usize) {
    if [abi::MAP, abi::UNMAP].contains(&kind) {
        publish(&mut Event::new(kind, c"external".to_bytes(), address, size), Phase::Any);
    }
}

unsafe extern "C" fn unhooked(number: c_long, arguments: &[usize; 6]) -> isize {
    // SAFETY: the caller's promise.
    unsafe { hook::system_call(number, *arguments) }
}

unsafe extern "C" fn announced(number: c_long, arguments: &[usize; 6]) -> isize {
    // The trace gets it too, with no stack.
    let slot = 0usize;
    let nowhere = hook::Registers { return_address: 0, stack_pointer: 0, frame_pointer_slot: &raw const slot as usize };
    // SAFETY: the caller's promise.
    mapping::handle(number, arguments, || nowhere, Start::Caller, |arguments| unsafe { unhooked(number, arguments) })
}

unsafe extern "C" fn configure(name: *const c_char, value: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    let (name, value) = unsafe { (CStr::from_ptr(name), CStr::from_ptr(value)) };
    start::configure(&name.to_string_lossy(), value.to_bytes()).is_err().into()
}
