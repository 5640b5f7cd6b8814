//! The `patch` way to catch mapping calls: at the system-call instruction.

use std::cell::Cell;

use hook::{SystemCall, system_call};
use trace::record::Owner;

use super::calls::{index_of, name_at};
use super::effects::{Request, can_matter};
use super::handler::handle;
use super::publish::{Cause, publish_gains, publish_losses};
use crate::loader::SyscallHandler;
use crate::record;
use crate::record::stack::Start;
use crate::subscribe::{self, abi};
use crate::sys::{arch, lock};

/// The handler for a system call in code of `owner`, if it is a mapping call.
pub fn handler_for(number: i64, owner: Owner) -> Option<SyscallHandler> {
    index_of(number)?;
    Some(match (owner, number) {
        (Owner::Program | Owner::Allocator, _) => on_inline_call,
        // The two that programs make most get code of their own, in which the number is a constant.
        (_, libc::SYS_mmap) => on_call::<{ libc::SYS_mmap }>,
        (_, libc::SYS_munmap) => on_call::<{ libc::SYS_munmap }>,
        _ => on_any_call,
    })
}

/// Whether a `madvise` would drop the pages that the agent's frames are in. Those lie below the program's stack pointer, where
/// it may keep anything, and where a thread that ends drops its stack's pages.
#[inline(always)]
fn drops_own_frames(arguments: &[usize; 6], call: &SystemCall) -> bool {
    const FRAME_BYTES: usize = 1024;
    let [address, size, ..] = *arguments;
    let lowest = (&raw const address as usize).saturating_sub(FRAME_BYTES) & !(hook::page_size() - 1);
    address < call.site().stack_pointer
        && lowest < address.saturating_add(size)
        && address.is_multiple_of(hook::page_size())
        && can_matter(libc::SYS_madvise, *arguments)
}

/// # Safety
///
/// The program must be about to make the call.
#[inline(never)]
unsafe fn on_any_call(call: &SystemCall) -> Option<isize> {
    let number = call.number();
    // Such a call is recorded as if it had succeeded, and then made at its site, when the agent's frames are gone.
    let is_left_to_site = &Cell::new(false);
    let make = move |arguments: &[usize; 6]| {
        if number == libc::SYS_madvise && drops_own_frames(arguments, call) {
            is_left_to_site.set(true);
            return 0;
        }
        // SAFETY: the program was about to make this call, and a subscriber that changes it answers for that.
        unsafe { system_call(number, *arguments) }
    };
    let result = handle(number, &call.arguments, move || call.site(), Start::Site, make);
    (!is_left_to_site.get()).then_some(result)
}

/// The handler for `mmap` and `munmap`. A process that only has subscribers to ranges, such as one with a registration
/// cache, takes a short way through it.
unsafe fn on_call<const NUMBER: i64>(call: &SystemCall) -> Option<isize> {
    if record::is_on() || subscribe::wants(abi::MAPPING_CALL) || lock::may_be_held_here() {
        // SAFETY: the program is about to make this call.
        return unsafe { on_any_call(call) };
    }
    let cause = Cause { name: name_at(index_of(NUMBER)?).to_bytes(), from: || call.site() };
    let request = Request::new(NUMBER, &call.arguments);
    publish_losses(request, cause);
    // SAFETY: the program is about to make this call, and `handler_for` has matched its number.
    let result = unsafe { system_call(NUMBER, call.arguments) };
    publish_gains(request, cause, result);
    Some(result)
}

/// Unlike libc's wrappers, the code around an inline system call may keep values in wide registers,
/// which subscribers use freely.
unsafe fn on_inline_call(call: &SystemCall) -> Option<isize> {
    let mut result = None;
    // SAFETY: the program is about to make this call, and it is made once.
    let mut work = || result = unsafe { on_any_call(call) };
    if subscribe::wants(abi::MAPPING_KINDS) {
        arch::keeping_vectors(&mut work)
    } else {
        work()
    }
    result
}
