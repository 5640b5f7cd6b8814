//! The `reloc` way to catch mapping calls: at the imports of libc's wrappers.

use std::cell::Cell;

use hook::{Call, Handler, Hook, Import, system_call};

use super::calls::{CALLS, index_of};
use super::handler::handle;
use crate::record;
use crate::record::stack::Start;
use crate::sys::foreign;
use crate::sys::thread::{errno, static_thread_local};

/// A call that came through an import. All zeros is none.
#[derive(Clone, Copy)]
struct ImportedCall {
    stack_pointer: usize,
    number: i64,
    first_arguments: [usize; 2],
}

struct Local {
    /// The call that an import hook of this thread is making.
    current: Cell<ImportedCall>,
}

static_thread_local!(Local, "inject_mapping_local");

/// The hook for an import, if it is that of a mapping function.
pub fn hook_for(import: &Import<'_>) -> Option<Hook> {
    let (handler, number): (Handler, i64) = match import.name {
        b"syscall" => (any_call, 0),
        b"brk" => (move_break, 0),
        b"sbrk" => (move_break, 1),
        b"mmap64" => (wrapper, libc::SYS_mmap),
        name => (wrapper, CALLS.iter().find(|(_, known)| known.to_bytes() == name)?.0),
    };
    Some(Hook::new(handler, number as usize))
}

/// Handles the call that `make` makes, unless a hook further out does: one import can lead to
/// another, through an interposer or a program's own PLT.
fn handle_once(call: &Call, number: i64, arguments: [usize; 6], make: impl Fn([usize; 6]) -> isize) -> isize {
    if !foreign::is_native() {
        record::count_foreign();
        return make(arguments);
    }
    let current = &Local::current().current;
    let outer = current.get();
    let own = ImportedCall {
        stack_pointer: call.caller().stack_pointer,
        number,
        first_arguments: [arguments[0], arguments[1]],
    };
    if outer.stack_pointer > own.stack_pointer && outer.number == number && outer.first_arguments == own.first_arguments
    {
        return make(arguments);
    }
    handle(
        number,
        &arguments,
        || call.caller(),
        Start::Caller,
        |&arguments| {
            current.set(own);
            let result = make(arguments);
            current.set(outer);
            result
        },
    )
}

/// What a function of libc returns for the kernel's `result`.
fn as_libc(result: isize) -> usize {
    if (-4095..0).contains(&result) {
        errno().set(-result as i32);
        return usize::MAX;
    }
    result as usize
}

/// Handles a call to a libc function that returns -1 and sets `errno` when it fails.
fn through_libc(call: &Call, number: i64, arguments: [usize; 6], forward: impl Fn() -> usize) -> usize {
    // Even `errno` is out of a foreign thread's reach.
    if !foreign::is_native() {
        record::count_foreign();
        return forward();
    }
    as_libc(handle_once(call, number, arguments, |wanted| {
        if wanted != arguments {
            // SAFETY: the subscriber that changed them answers for it, and the agent only narrows a range.
            return unsafe { system_call(number, wanted) };
        }
        match forward() {
            // Most return an `int`. No page starts at an address whose low half is all ones.
            failed if failed as i32 == -1 => -(errno().get().max(1) as isize),
            result => result as isize,
        }
    }))
}

unsafe extern "C-unwind" fn wrapper(call: &Call) -> usize {
    // SAFETY: the program made this call.
    through_libc(call, call.context() as i64, call.arguments, || unsafe { call.forward() })
}

/// The handler of `syscall`.
unsafe extern "C-unwind" fn any_call(call: &Call) -> usize {
    let [number, a, b, c, d, e] = call.arguments;
    // SAFETY: the program made this call.
    let forward = || unsafe { call.forward_seven(call.arguments) };
    match index_of(number as i64) {
        Some(_) => through_libc(call, number as i64, [a, b, c, d, e, call.seventh()], forward),
        None => forward(),
    }
}

/// The handler of `brk` and `sbrk`. The context is 1 if the argument is a distance. libc keeps its own note of the break, so the call is
/// made as it is or not at all.
unsafe extern "C-unwind" fn move_break(call: &Call) -> usize {
    // SAFETY: this only asks where the break is.
    let current = || unsafe { system_call(libc::SYS_brk, [0; 6]) };
    let goal = call.arguments[0].wrapping_add(call.context() * current() as usize);
    let returned = Cell::new(None);
    handle_once(call, libc::SYS_brk, [goal, 0, 0, 0, 0, 0], |_| {
        // SAFETY: the program made this call.
        returned.set(Some(unsafe { call.forward() }));
        current()
    });
    returned.get().unwrap_or_else(|| as_libc(-(libc::ENOMEM as isize)))
}
