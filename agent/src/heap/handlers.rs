//! What runs in place of each heap function.
//!
//! A free is stamped before the call and an allocation after it. So when another thread gets the same
//! address, its allocation is always the later event.

use std::ffi::CStr;
use std::ops::Range;

use hook::symbols::Function;
use hook::{Call, Handler, Hook, Preserve};
use trace::record::{CallId, Head, Kind, Owner};

use super::functions::{FUNCTIONS, Shape, Size};
use super::scope::Scope;
use crate::calls;
use crate::modules::Known;
use crate::recording::{Lane, with_lane};
use crate::stack::Start;
use crate::start::settings;
use crate::thread::Thread;

/// What a handler knows about the function that it stands in for.
pub struct Target {
    call: CallId,
    shape: Shape,
    stack_depth: usize,
    /// The module that defines it.
    pub module: Range<usize>,
    /// Its address, if it is libc's.
    in_libc: Option<usize>,
}

impl Target {
    /// The hook for a row of [`FUNCTIONS`].
    pub fn hook(row: usize, known: &Known, function: Function, preserve: Preserve) -> Hook {
        let (call, shape) = (calls::of_heap_function(row), FUNCTIONS[row].shape);
        let handler: Handler = match shape {
            Shape::Allocate(_) | Shape::AllocateInto(_) => allocate,
            Shape::Reallocate(..) => reallocate,
            Shape::Free => free,
        };
        let stack_depth = settings().map_or(0, |settings| settings.stack_depth);
        let (module, in_libc) = (known.module.range(), (known.owner == Owner::Libc).then_some(function.address));
        let target = Box::new(Self { call, shape, stack_depth, module, in_libc });
        Hook { handler, context: Box::into_raw(target) as usize, preserve }
    }

    #[inline(always)]
    pub fn of(call: &Call) -> &'static Self {
        // SAFETY: `hook` made the context of every call that reaches this file.
        unsafe { &*(call.context() as *const Self) }
    }

    /// Whether libc's allocator made `call` for itself, as when it empties the cache of a thread that
    /// ends. The rest of libc calls through a slot, so that a program can replace the allocator.
    #[inline(always)]
    fn is_housekeeping(&self, call: &Call) -> bool {
        // SAFETY: libc's code is readable.
        self.module.contains(&call.caller().return_address)
            && self.in_libc.is_some_and(|function| unsafe { call.is_direct(function) })
    }

    /// The size that `call` asked for. It has returned `block`.
    #[inline(always)]
    fn size(&self, call: &Call, block: usize) -> usize {
        let argument = |index: usize| call.arguments.get(index).copied().unwrap_or(0);
        match self.shape {
            Shape::Allocate(size) | Shape::AllocateInto(size) | Shape::Reallocate(_, size) => match size {
                Size::At(index) => argument(index),
                Size::Product(count, each) => argument(count).saturating_mul(argument(each)),
                // SAFETY: the function has returned a string.
                Size::OfString if block != 0 => unsafe { CStr::from_ptr(block as *const _) }.count_bytes() + 1,
                Size::OfString => 0,
            },
            Shape::Free => 0,
        }
    }
}

/// Records that `call` has returned `block`, or has failed if that is 0.
#[inline(always)]
fn record_allocation(lane: &mut Lane, call: &Call, block: usize) {
    let target = Target::of(call);
    let stack = match target.stack_depth {
        0 => 0,
        depth => lane.unwinder.capture(call.caller(), Start::Caller, depth).id.0,
    };
    let head = Head::new(if block == 0 { Kind::AllocFailed } else { Kind::Alloc }, target.call, 0, stack);
    lane.push([head.0, lane.now(), block as u64, target.size(call, block) as u64]);
}

#[inline(always)]
fn record_free(lane: &mut Lane, call: &Call, block: usize, stamp: u64) {
    lane.push([Head::new(Kind::Free, Target::of(call).call, 0, 0).0, stamp, block as u64]);
}

/// Makes the call as the thread's outermost one. Returns its result, and whether it is still to be recorded.
#[inline(always)]
unsafe fn forward_in_scope(thread: &Thread, call: &Call) -> (usize, bool) {
    let outer = thread.scope.replace(Scope::of(call));
    // SAFETY: the program made this call.
    let result = unsafe { call.forward() };
    // What was there before is a call that a signal interrupted, or one that is long gone.
    (result, thread.scope.replace(outer).is(call))
}

/// Makes a call that serves the thread's outermost one.
#[inline(always)]
unsafe fn forward_nested(thread: &Thread, call: &Call) -> usize {
    let outer = thread.scope.get();
    thread.scope.set(outer.down_to(call));
    // SAFETY: the allocator made this call.
    let result = unsafe { call.forward() };
    thread.scope.update(|scope| scope.back_up_to(outer));
    result
}

unsafe extern "C-unwind" fn allocate(call: &Call) -> usize {
    let thread = Thread::current();
    let block = |result: usize| match Target::of(call).shape {
        // SAFETY: the function has just stored a pointer there.
        Shape::AllocateInto(_) if result as i32 == 0 => unsafe { *(call.arguments[0] as *const usize) },
        Shape::AllocateInto(_) => 0,
        _ => result,
    };
    if let Some(outer) = thread.scope.get().served_by(call) {
        // SAFETY: the allocator made this call.
        let result = unsafe { forward_nested(thread, call) };
        if block(result) == 0 {
            fail_early(thread, outer);
        }
        return result;
    }
    // SAFETY: the program made this call.
    let (result, unrecorded) = unsafe { forward_in_scope(thread, call) };
    if unrecorded {
        with_lane(
            thread,
            #[inline(always)]
            |lane| record_allocation(lane, call, block(result)),
        );
    }
    result
}

/// When `operator new` finds no memory, it runs the program's new-handler, tries again or throws.
/// So its failure is recorded now, and from here on each call within it is an event of its own.
#[cold]
fn fail_early(thread: &Thread, outer: &Call) {
    if thread.scope.get().is(outer) && matches!(Target::of(outer).shape, Shape::Allocate(_)) {
        thread.scope.set(Scope::NONE);
        with_lane(thread, |lane| record_allocation(lane, outer, 0));
    }
}

/// An exception is leaving a hook, as `bad_alloc` does from an allocator's own `operator new`.
pub fn exception_left() {
    let (thread, here) = (Thread::current(), 0u8);
    if let Some(outer) = thread.scope.get().around(&raw const here as usize) {
        fail_early(thread, outer);
        thread.scope.set(Scope::NONE);
    }
}

unsafe extern "C-unwind" fn free(call: &Call) -> usize {
    let (thread, block) = (Thread::current(), call.arguments[0]);
    if thread.scope.get().served_by(call).is_some() {
        // SAFETY: the allocator made this call.
        return unsafe { forward_nested(thread, call) };
    }
    if block != 0 && !Target::of(call).is_housekeeping(call) {
        with_lane(
            thread,
            #[inline(always)]
            |lane| record_free(lane, call, block, lane.now()),
        );
    }
    // SAFETY: the program made this call.
    unsafe { forward_in_scope(thread, call) }.0
}

unsafe extern "C-unwind" fn reallocate(call: &Call) -> usize {
    let (thread, target) = (Thread::current(), Target::of(call));
    let Shape::Reallocate(index, _) = target.shape else { return 0 };
    let old = call.arguments[index];
    let record = |lane: &mut Lane| {
        let before = lane.now();
        // SAFETY: the program made this call.
        let (new, _) = unsafe { forward_in_scope(thread, call) };
        // Null means failure, except that a size of 0 frees the block.
        let only_freed = old != 0 && new == 0 && target.size(call, 0) == 0;
        if old != 0 && new != 0 || only_freed {
            record_free(lane, call, old, before);
        }
        if !only_freed {
            record_allocation(lane, call, new);
        }
        new
    };
    match thread.scope.get().served_by(call) {
        // SAFETY: the allocator made this call.
        Some(_) => unsafe { forward_nested(thread, call) },
        // SAFETY: the program made this call, and without a lane `record` has not made it.
        None => with_lane(thread, record).unwrap_or_else(|| unsafe { forward_in_scope(thread, call) }.0),
    }
}
