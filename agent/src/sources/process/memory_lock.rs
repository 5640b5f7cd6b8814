//! `mlockall` locks the program's memory, and not the agent's.
//!
//! The kernel refuses `MCL_CURRENT` if all mappings together are larger than `RLIMIT_MEMLOCK`. The agent's alone are
//! larger than the usual limit, though it touches few of their pages.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use hook::{SystemCall, system_call};
use libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT};
use rustix::process::{Resource, getrlimit};

use crate::record::modules::modules;
use crate::sys::lock::{self, Held};
use crate::sys::maps::existing;
use crate::sys::{own_pages, sandbox};

fn agents_ranges(held: Held<'_>) -> Vec<Range<usize>> {
    let page = hook::page_size();
    let modules = modules(held);
    let library = modules.iter().filter(|loaded| loaded.is_agent).map(|loaded| loaded.range());
    library.map(|range| range.start & !(page - 1)..range.end.next_multiple_of(page)).chain(own_pages::all()).collect()
}

fn call_on(number: i64, range: &Range<usize>, flags: usize) -> isize {
    // SAFETY: locking and unlocking change no contents.
    unsafe { system_call(number, [range.start, range.len(), flags, 0, 0, 0]) }
}

/// Locks the program's mappings one by one, if they fit the limit. Returns `None` if they do not, or cannot be listed.
fn lock_program(agents: &[Range<usize>], flags: i32) -> Option<isize> {
    // The kernel does not count its `[vsyscall]` page, which is in its own half of the address space.
    let listed = existing().map(|mapping| mapping.addresses).filter(|range| range.start as isize >= 0);
    let listed = Some(Vec::from_iter(listed)).filter(|listed| !listed.is_empty())?;
    let parts =
        Vec::from_iter(listed.into_iter().flat_map(|range| own_pages::parts_outside(range, || agents.iter().cloned())));
    let bytes: usize = parts.iter().map(Range::len).sum();
    (bytes as u64 <= getrlimit(Resource::Memlock).current?).then_some(())?;
    // SAFETY: these two only set whether future mappings are locked, and unlock what is locked again below.
    let result = unsafe {
        match flags & MCL_FUTURE {
            0 if own_pages::LOCKS_FUTURE.load(Relaxed) => system_call(libc::SYS_munlockall, [0; 6]),
            0 => 0,
            _ => system_call(libc::SYS_mlockall, [(flags & !MCL_CURRENT) as usize, 0, 0, 0, 0, 0]),
        }
    };
    let on_fault = if flags & MCL_ONFAULT == 0 { 0 } else { libc::MLOCK_ONFAULT as usize };
    // `mlockall` too ignores a mapping whose pages cannot be brought in.
    parts.iter().for_each(|part| _ = call_on(libc::SYS_mlock2, part, on_fault));
    Some(result)
}

/// # Safety
///
/// The program must be about to make the call.
pub unsafe fn on_mlockall(call: &SystemCall) -> Option<isize> {
    let flags = call.arguments[0] as i32;
    if sandbox::is_confined() {
        return None;
    }
    lock::with(|held| {
        let agents = agents_ranges(held);
        // SAFETY: the program was about to make this call.
        let mut result = unsafe { system_call(libc::SYS_mlockall, call.arguments) };
        if result == -(libc::ENOMEM as isize) {
            result = lock_program(&agents, flags).unwrap_or(result);
        } else if result == 0 {
            agents.iter().for_each(|range| _ = call_on(libc::SYS_munlock, range, 0));
        }
        if result == 0 {
            own_pages::LOCKS_FUTURE.store(flags & MCL_FUTURE != 0, Relaxed);
        }
        result
    })
}
