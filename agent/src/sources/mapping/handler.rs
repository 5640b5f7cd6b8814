//! Handles a mapping call, however it was caught: makes it, records it, and has subscribers told.

use std::collections::BTreeMap;

use hook::{Registers, system_call};
use trace::record::{Events, Head, Kind, Mapping, Owner};

use super::calls::{CALL_NAMES, index_of, name_at};
use super::effects::{self, Effect, Request};
use super::publish;
use crate::record::allocator_scope::{is_in_allocator, may_miss_libc_calls};
use crate::record::stack::{self, Start};
use crate::record::{self, ThreadRecorder, python};
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::settings::settings;
use crate::sys::{maps, own_pages};

/// The size of each attached System V segment, by address: `shmdt` is not told.
pub(super) static SEGMENTS: Guarded<BTreeMap<usize, usize>> = Guarded::new(BTreeMap::new());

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
            let known = |held: Held<'_>| {
                SEGMENTS.borrow_mut(held).remove(&arguments[0]).unwrap_or_else(|| maps::segment_size(arguments[0]))
            };
            lock::with(known).unwrap_or(0)
        }
        _ => 0,
    }
}

impl<'a> Request<'a> {
    #[inline(always)]
    pub fn new(number: i64, arguments: &'a [usize; 6]) -> Self {
        Self { number, arguments, before: look_before(number, *arguments) }
    }
}

/// Handles a mapping call of the program's, and returns its result as the kernel would. `make` makes the call with the
/// arguments that it is given, and `from` gives the registers that the call stack starts at.
#[inline(always)]
pub fn handle(
    number: i64,
    arguments: &[usize; 6],
    from: impl Fn() -> Registers + Copy,
    start: Start,
    make: impl Fn(&[usize; 6]) -> isize + Copy,
) -> isize {
    // A linked agent's own memory can come through the program's allocator.
    let Some(index) = index_of(number).filter(|_| !lock::is_held_here()) else {
        return make(arguments);
    };
    if number != libc::SYS_mmap {
        python::before_unmap();
    }
    publish::around(
        publish::Cause { name: name_at(index).to_bytes(), from },
        Request::new(number, arguments),
        #[inline(always)]
        move |request| {
            let records = settings().is_some_and(|settings| settings.events.contains(Events::MAP));
            if records && effects::can_matter(number, *request.arguments) {
                record(index, request, from(), start, &move || around_own_pages(number, request.arguments, &make))
            } else if record::is_on() {
                around_own_pages(number, request.arguments, &make)
            } else {
                make(request.arguments)
            }
        },
    )
}

/// Makes a call on a range, leaving out the agent's own mappings within it. A program may name those by reading
/// `/proc/self/maps`, or because they have landed in a hole of a range that it reserved. Its own pages get what it asked for.
#[inline(never)]
fn around_own_pages(number: i64, arguments: &[usize; 6], make: &dyn Fn(&[usize; 6]) -> isize) -> isize {
    let [address, size, ..] = *arguments;
    // A range that wraps around is left empty here, for the kernel to refuse.
    let end = address.checked_add(size).and_then(|end| end.checked_next_multiple_of(hook::page_size()));
    let range = address..end.unwrap_or(0);
    let takes_range =
        [libc::SYS_munmap, libc::SYS_madvise, libc::SYS_mprotect, libc::SYS_pkey_mprotect].contains(&number);
    let overlaps = || own_pages::all().any(|own| own.start < range.end && range.start < own.end);
    // Granting every right harms nothing, and another patcher may need it in order to write to a stub.
    let grants_all = number != libc::SYS_munmap && number != libc::SYS_madvise && arguments[2] & 7 == 7;
    if !takes_range || grants_all || range.is_empty() || !overlaps() || !address.is_multiple_of(hook::page_size()) {
        return make(arguments);
    }
    let make_part = |part: std::ops::Range<usize>| {
        let mut arguments = *arguments;
        arguments[0] = part.start;
        arguments[1] = part.len();
        make(&arguments)
    };
    let parts = || own_pages::parts_outside(range.clone(), own_pages::all);
    // `munmap` does nothing if the range ends beyond the address space, so its last part goes first.
    let first = parts().last().filter(|_| number == libc::SYS_munmap);
    let mut outcome = 0;
    for part in first.clone().into_iter().chain(parts().filter(|part| Some(part) != first.as_ref())) {
        match make_part(part) {
            0 => {}
            // Only `madvise` goes on after a hole.
            error if error == -(libc::ENOMEM as isize) && number == libc::SYS_madvise => outcome = error,
            error => return error,
        }
    }
    outcome
}

/// Whether a call that libc makes for itself serves its allocator, when calls to that are not followed.
fn is_for_libcs_heap(request: Request<'_>, from: Registers) -> bool {
    match request.number {
        libc::SYS_mmap => request.arguments[3] as i32 & (libc::MAP_ANONYMOUS | libc::MAP_STACK) == libc::MAP_ANONYMOUS,
        // The first two frames are `brk` and `sbrk`.
        libc::SYS_brk => stack::frames(from).nth(2).is_some_and(|frame| stack::owner_of(frame.address) == Owner::Libc),
        _ => true,
    }
}

#[inline(never)]
fn record(index: usize, request: Request<'_>, from: Registers, start: Start, make: &dyn Fn() -> isize) -> isize {
    let call = CALL_NAMES.id(index);
    let number = request.number;
    // A loss is stamped before the call and a gain after it, so that another thread's reuse of the range comes later.
    let record = |recorder: &mut ThreadRecorder, before: u64| {
        let result = make();
        request.effects(result, |effect, address, size| {
            let (head, stamp) = match effect {
                Effect::Unmap => (Head::new(Kind::Unmap, call, 0, 0), before),
                Effect::Discard => (Head::new(Kind::Discard, call, 0, 0), before),
                Effect::Protect(prot) => (Head::new(Kind::Protect, call, prot.into(), 0), recorder.now()),
                Effect::Map { prot, remapped } => {
                    if number == libc::SYS_shmat {
                        lock::with(|held| SEGMENTS.borrow_mut(held).insert(address, size));
                    }
                    let stack = recorder.capture(from, start, settings().map_or(0, |settings| settings.stack_depth));
                    let owner = match stack.caller {
                        _ if is_in_allocator(from.frame_pointer_slot) => Owner::Allocator,
                        Owner::Libc if may_miss_libc_calls() && is_for_libcs_heap(request, from) => Owner::Allocator,
                        // Outside its allocator, libc moves the break only when the program calls `sbrk`.
                        Owner::Libc if number == libc::SYS_brk => Owner::Program,
                        caller => caller,
                    };
                    (
                        Head::new(Kind::Map, call, Mapping { prot, owner, remapped }.to_detail(), stack.id.0),
                        recorder.now(),
                    )
                }
            };
            recorder.push([head.0, stamp, address as u64, size as u64]);
        });
        result
    };
    record::with_recorder_for_release(record::Local::current(), record).unwrap_or_else(make)
}
