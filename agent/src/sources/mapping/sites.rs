//! The `patch` way to catch mapping calls: at the system-call instruction.

use hook::{SystemCall, system_call};
use trace::record::Owner;

use super::calls::index_of;
use super::handler::handle;
use crate::loader::SyscallHandler;
use crate::record::stack::Start;
use crate::subscribe::{self, abi};
use crate::sys::arch;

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

/// A thread that ends drops the pages of its stack from a little below its own frame. The agent's frames
/// may reach further down than that, so the call is cut short of them.
#[inline(always)]
fn sparing_own_frames(number: i64, mut arguments: [usize; 6]) -> [usize; 6] {
    const MARGIN_BYTES: usize = 8192;
    let lowest = (&raw const arguments as usize).wrapping_sub(MARGIN_BYTES).wrapping_sub(arguments[0]);
    if number == libc::SYS_madvise && arguments[2] as i32 == libc::MADV_DONTNEED && lowest < arguments[1] {
        arguments[1] = lowest & !(hook::page_size() - 1);
    }
    arguments
}

/// # Safety
///
/// The program must be about to make the call, which has this number.
#[cfg_attr(not(debug_assertions), inline(always))]
unsafe fn make(number: i64, call: &SystemCall) -> isize {
    // SAFETY: the program was about to make this call, and a subscriber that changes it answers for that.
    let make = move |arguments: &[usize; 6]| unsafe { system_call(number, sparing_own_frames(number, *arguments)) };
    handle(number, &call.arguments, move || call.site(), Start::Site, make)
}

unsafe fn on_call<const NUMBER: i64>(call: &SystemCall) -> Option<isize> {
    // SAFETY: the program is about to make this call, and `handler_for` has matched its number.
    Some(unsafe { make(NUMBER, call) })
}

#[inline(never)]
unsafe fn on_any_call(call: &SystemCall) -> Option<isize> {
    // SAFETY: the program is about to make this call.
    Some(unsafe { make(call.number(), call) })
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
