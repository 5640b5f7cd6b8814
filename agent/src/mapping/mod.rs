//! Mapping events. A call arrives from a patched site or from one of the `imports`; `effects` works
//! out what it does to the address space, for the trace and for subscribers to whom it is `announce`d.

mod announce;
mod effects;
mod existing;
mod imports;

use std::collections::BTreeMap;
use std::ffi::CStr;

use hook::{Registers, system_call};
use trace::record::{CallId, Head, Kind, Mapping, Owner};

use trace::record::Events;

pub use self::announce::KINDS;
use self::effects::{Effect, Request};
pub use self::existing::existing;
pub use self::imports::hook_for;
use crate::recording::{Lane, with_lane};
use crate::stack::{self, Start};
use crate::start::settings;
use crate::thread::Thread;
use crate::{calls, heap, state};

/// The system calls that are recorded.
pub const CALLS: &[(i64, &CStr)] = &[
    (libc::SYS_mmap, c"mmap"),
    (libc::SYS_munmap, c"munmap"),
    (libc::SYS_mremap, c"mremap"),
    (libc::SYS_brk, c"brk"),
    (libc::SYS_madvise, c"madvise"),
    (libc::SYS_mprotect, c"mprotect"),
    (libc::SYS_pkey_mprotect, c"pkey_mprotect"),
    (libc::SYS_shmat, c"shmat"),
    (libc::SYS_shmdt, c"shmdt"),
    (libc::SYS_remap_file_pages, c"remap_file_pages"),
];

/// The size of each attached System V segment, by address: `shmdt` is not told.
#[derive(Default)]
pub struct Segments(BTreeMap<usize, usize>);

/// Finds out what a call's effect depends on besides its arguments and result.
#[inline(always)]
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
        libc::SYS_shmdt => {
            let known = |state: &mut state::State| {
                state.segments.0.remove(&arguments[0]).unwrap_or_else(|| existing::segment_size(arguments[0]))
            };
            state::with(known).unwrap_or(0)
        }
        _ => 0,
    }
}

impl<'a> Request<'a> {
    #[inline(always)]
    fn new(number: i64, arguments: &'a [usize; 6]) -> Self {
        Self { number, arguments, before: look_before(number, *arguments) }
    }
}

/// Deals with a mapping call of the program's. `make` makes it with the arguments that it is given, and
/// returns as the kernel would. So does this.
#[inline(always)]
pub fn handle(
    number: i64,
    arguments: &[usize; 6],
    from: impl Fn() -> Registers + Copy,
    start: Start,
    make: impl Fn(&[usize; 6]) -> isize + Copy,
) -> isize {
    // A linked agent's own memory can come through the program's allocator.
    let Some(call) = calls::of_system_call(number).filter(|_| !Thread::current().has_state.get()) else {
        return make(arguments);
    };
    announce::around(
        call,
        Request::new(number, arguments),
        #[inline(always)]
        move |request| {
            let records = settings().is_some_and(|settings| settings.events.contains(Events::MAP));
            if records && effects::can_matter(number, *request.arguments) {
                record(call, request, from(), start, &move || make(request.arguments))
            } else {
                make(request.arguments)
            }
        },
    )
}

/// Whether a call that libc makes for itself serves its allocator, when calls to that are not followed.
fn is_for_libcs_heap(request: Request<'_>, from: Registers) -> bool {
    match request.number {
        libc::SYS_mmap => request.arguments[3] as i32 & (libc::MAP_ANONYMOUS | libc::MAP_STACK) == libc::MAP_ANONYMOUS,
        // The frames before that are `brk` and `sbrk`.
        libc::SYS_brk => stack::frames(from).nth(2).is_some_and(|frame| stack::owner_of(frame.address) == Owner::Libc),
        _ => true,
    }
}

#[inline(never)]
fn record(call: CallId, request: Request<'_>, from: Registers, start: Start, make: &dyn Fn() -> isize) -> isize {
    let (thread, number) = (Thread::current(), request.number);
    // A range is stamped before it goes and after it comes, as a block is.
    let record = |lane: &mut Lane, before: u64| {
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
                        Owner::Libc if heap::is_gated() && is_for_libcs_heap(request, from) => Owner::Allocator,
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
    with_lane(thread, |lane| lane.around(record)).unwrap_or_else(make)
}
