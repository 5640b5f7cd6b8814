//! Mapping events. A call arrives from a patched site or from one of the `imports`; `effects` works
//! out what it did to the address space.

mod effects;
mod imports;

use std::collections::BTreeMap;

use hook::{Registers, system_call};
use trace::record::{Head, Kind, Mapping, Owner};

use self::effects::{Effect, Request};
pub use self::imports::hook_for;
use crate::recording::{Lane, with_lane};
use crate::stack::Start;
use crate::start::settings;
use crate::thread::Thread;
use crate::{calls, heap, state};

/// The system calls that are recorded.
pub const CALLS: &[(i64, &str)] = &[
    (libc::SYS_mmap, "mmap"),
    (libc::SYS_munmap, "munmap"),
    (libc::SYS_mremap, "mremap"),
    (libc::SYS_brk, "brk"),
    (libc::SYS_madvise, "madvise"),
    (libc::SYS_mprotect, "mprotect"),
    (libc::SYS_pkey_mprotect, "pkey_mprotect"),
    (libc::SYS_shmat, "shmat"),
    (libc::SYS_shmdt, "shmdt"),
    (libc::SYS_remap_file_pages, "remap_file_pages"),
];

/// The size of each attached System V segment, by address: `shmdt` is not told.
#[derive(Default)]
pub struct Segments(BTreeMap<usize, usize>);

/// Finds out what a call's effect depends on besides its arguments and result.
fn look_before(number: i64, arguments: [usize; 6]) -> usize {
    match number {
        // SAFETY: this only asks where the break is.
        libc::SYS_brk => unsafe { system_call(libc::SYS_brk, [0; 6]) as usize },
        libc::SYS_shmat => {
            // SAFETY: it is all integers, and the kernel writes no more than it holds.
            unsafe {
                let mut status: libc::shmid_ds = std::mem::zeroed();
                system_call(
                    libc::SYS_shmctl,
                    [arguments[0], libc::IPC_STAT as usize, &raw mut status as usize, 0, 0, 0],
                );
                status.shm_segsz
            }
        }
        libc::SYS_shmdt => state::with(|state| state.segments.0.remove(&arguments[0])).flatten().unwrap_or(0),
        _ => 0,
    }
}

/// Records the mapping call that `make` makes. That returns as the kernel would, and so does this.
pub fn record(number: i64, arguments: [usize; 6], from: Registers, start: Start, make: impl Fn() -> isize) -> isize {
    let thread = Thread::current();
    let Some(call) = calls::of_system_call(number).filter(|_| effects::can_matter(number, arguments)) else {
        return make();
    };
    let record = |lane: &mut Lane| {
        let request =
            Request { number, arguments, before: look_before(number, arguments), page_size: hook::page_size() };
        // A range is stamped before it goes and after it comes, as a block is.
        let before = lane.now();
        let result = make();
        request.effects(result, |effect, address, size| {
            let (head, stamp) = match effect {
                Effect::Unmap => (Head::new(Kind::Unmap, call, 0, 0), before),
                Effect::Discard => (Head::new(Kind::Discard, call, 0, 0), before),
                Effect::Protect(prot) => (Head::new(Kind::Protect, call, prot.into(), 0), lane.now()),
                Effect::Map { prot, remapped } => {
                    if number == libc::SYS_shmat {
                        state::with(|state| state.segments.0.insert(address, size));
                    }
                    let stack =
                        lane.unwinder.capture(from, start, settings().map_or(0, |settings| settings.stack_depth));
                    let owner = match stack.caller {
                        _ if heap::in_allocator(thread, from.frame_pointer_slot) => Owner::Allocator,
                        // Outside its allocator, libc moves the break only when the program calls `sbrk`.
                        Owner::Libc if number == libc::SYS_brk => Owner::Program,
                        caller => caller,
                    };
                    (Head::new(Kind::Map, call, Mapping { prot, owner, remapped }.to_detail(), stack.id.0), lane.now())
                }
            };
            lane.push([head.0, stamp, address as u64, size as u64]);
        });
        result
    };
    with_lane(thread, record).unwrap_or_else(&make)
}
