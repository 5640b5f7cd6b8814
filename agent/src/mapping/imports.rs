//! The `reloc` way to catch mapping calls: at the imports of libc's wrappers.

use hook::{Call, Handler, Hook, Import, Preserve, system_call};

use super::CALLS;
use crate::calls;
use crate::stack::Start;
use crate::thread::Thread;

/// The hook for an import, if it is that of a mapping function.
pub fn hook_for(import: &Import<'_>) -> Option<Hook> {
    let (handler, number): (Handler, i64) = match import.name {
        b"syscall" => (any_call, 0),
        b"brk" | b"sbrk" => (move_break, 0),
        b"mmap64" => (wrapper, libc::SYS_mmap),
        name => (wrapper, CALLS.iter().find(|(_, known)| known.as_bytes() == name)?.0),
    };
    Some(Hook { handler, context: number as usize, preserve: Preserve::Convention })
}

/// Records the call that `make` makes, unless a hook further out is recording it: one import can lead
/// to another, through an interposer or a program's own PLT.
fn record_once(call: &Call, number: i64, arguments: [usize; 6], make: impl Fn() -> isize) {
    let current = &Thread::current().imported_call;
    let (here, outer) = (call.caller().stack_pointer, current.get());
    let identity = [here, number as usize, arguments[0], arguments[1]];
    if outer[0] > here && (outer[1], outer[2], outer[3]) == (identity[1], identity[2], identity[3]) {
        make();
    } else {
        current.set(identity);
        super::record(number, arguments, call.caller(), Start::Caller, make);
        current.set(outer);
    }
}

/// Records a call to a libc function that returns -1 and sets `errno` when it fails.
fn through_libc(call: &Call, number: i64, arguments: [usize; 6], forward: impl Fn() -> usize) -> usize {
    let returned = std::cell::Cell::new(0);
    record_once(call, number, arguments, || {
        returned.set(forward());
        // The others return an `int`. No page starts at an address whose low half is all ones.
        match returned.get() as i32 {
            // SAFETY: it points to this thread's `errno`.
            -1 => -(unsafe { *libc::__errno_location() }.max(1) as isize),
            _ => returned.get() as isize,
        }
    });
    returned.get()
}

unsafe extern "C-unwind" fn wrapper(call: &Call) -> usize {
    // SAFETY: the program made this call.
    through_libc(call, call.context() as i64, call.arguments, || unsafe { call.forward() })
}

unsafe extern "C-unwind" fn any_call(call: &Call) -> usize {
    let [number, a, b, c, d, e] = call.arguments;
    // SAFETY: the program made this call.
    let forward = || unsafe { call.forward_seven() };
    match calls::of_system_call(number as i64) {
        Some(_) => through_libc(call, number as i64, [a, b, c, d, e, call.seventh()], forward),
        None => forward(),
    }
}

unsafe extern "C-unwind" fn move_break(call: &Call) -> usize {
    let returned = std::cell::Cell::new(0);
    record_once(call, libc::SYS_brk, [call.arguments[0], 0, 0, 0, 0, 0], || {
        // SAFETY: the program made the first call, and the second only asks where the break is.
        unsafe {
            returned.set(call.forward());
            system_call(libc::SYS_brk, [0; 6])
        }
    });
    returned.get()
}
