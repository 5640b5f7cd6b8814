//! The functions that subscribers call, in whichever copy of the agent they are, and the ELF note that leads to them.

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::sync::atomic::AtomicU32;

use super::{attach, on_demand};
use crate::record::stack::Start;
use crate::sources::{functions, mapping};
use crate::subscribe::abi::{self, Additions, Callback, Event, Release, Table, WholeTable};
use crate::subscribe::slots::{self, Subscriber};
use crate::subscribe::{self, Phase, call_stack, shared_lock};

static TABLE: WholeTable = WholeTable {
    table: Table {
        size: size_of::<WholeTable>() as u32,
        running: AtomicU32::new(0),
        subscribe,
        unsubscribe: slots::remove,
        lock: shared_lock::acquire,
        unlock: shared_lock::release,
        thread_state,
        report,
        unhooked,
        published,
        configure,
        attach: attach::attach,
        replace: attach::replace,
        mark: functions::mark,
    },
    additions: Additions {
        version: abi::VERSION,
        event_bytes: abi::EVENT_BYTES as u32,
        try_lock: shared_lock::try_acquire,
        call_stack: call_stack::write_current,
    },
};

// `Table::own` refers to the symbol, so the note is linked wherever the table is used.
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

unsafe extern "C" fn subscribe(
    kinds: u32,
    priority: i32,
    flags: u32,
    callback: Option<Callback>,
    context: *mut c_void,
    release: Option<Release>,
) -> i64 {
    let subscriber = Subscriber { kinds, detach: None, callback, context, release };
    // SAFETY: `agent_subscribe` requires that both functions can be called with the context.
    let handle = unsafe { on_demand::add_subscriber(subscriber, priority, flags) };
    if handle > 0 && flags & abi::REPLAY != 0 {
        replay(handle);
    }
    handle
}

/// Tells one subscriber of every range that is mapped already.
fn replay(handle: i64) {
    // Under the lock, a range that goes meanwhile is heard of after it has been replayed.
    shared_lock::acquire();
    for range in mapping::existing().map(|existing| existing.addresses) {
        shared_lock::deliver(handle, &mut Event::new(abi::MAP, c"existing".to_bytes(), range.start, range.len()));
    }
    // SAFETY: this thread has acquired the lock above, and uses nothing that it guards.
    unsafe { shared_lock::release() };
}

extern "C" fn thread_state() -> u32 {
    subscribe::Local::current().state()
}

extern "C" fn report(kind: u32, address: usize, size: usize) {
    if [abi::MAP, abi::UNMAP].contains(&kind) {
        subscribe::publish(&mut Event::new(kind, c"external".to_bytes(), address, size), Phase::Any);
    }
}

unsafe extern "C" fn unhooked(number: c_long, arguments: &[usize; 6]) -> isize {
    // SAFETY: the client has asked for this system call, and answers for its arguments.
    unsafe { hook::system_call(number, *arguments) }
}

unsafe extern "C" fn published(number: c_long, arguments: &[usize; 6]) -> isize {
    // The trace gets the call too, with no stack.
    let slot = 0usize;
    let nowhere = hook::Registers { return_address: 0, stack_pointer: 0, frame_pointer_slot: &raw const slot as usize };
    // SAFETY: the client has asked for this system call, and a subscriber that changes it answers for that.
    mapping::handle(number, arguments, || nowhere, Start::Caller, |arguments| unsafe { unhooked(number, arguments) })
}

unsafe extern "C" fn configure(name: *const c_char, value: *const c_char) -> c_int {
    // SAFETY: the table's contract is that both are strings.
    let [name, value] = [name, value].map(|text| unsafe { CStr::from_ptr(text) });
    on_demand::configure(&name.to_string_lossy(), value.to_bytes()).is_err().into()
}
