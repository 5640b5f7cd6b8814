//! The call stack of the event that a callback is handling.
//!
//! An event only notes the registers of the program's call. The stack is unwound from them when a callback asks, so the
//! frames of the hook and of the callback are never walked.

use std::ops::Range;

use hook::Registers;
use trace::record::{MAX_STACK_DEPTH, Owner};

use super::Local;
use super::abi::{self, Event, Origin};
use crate::record::modules::modules;
use crate::record::{self, stack};
use crate::sys::lock;

/// The addresses of the module that this copy of the agent is in.
fn own_module() -> Option<Range<usize>> {
    lock::with(|held| Some(modules(held).at(own_module as *const () as usize)?.range()))?
}

/// The stack pointer of the outermost hooked call around the one with these `registers`: of a `malloc` that is calling
/// `mmap`, or of the call whose callback has caused this event.
fn outer_hook(registers: Registers) -> Option<usize> {
    let allocator_call = record::Local::current().allocator_scope.get().call_around(registers.stack_pointer);
    let outer_events = Local::current().events().filter_map(|event| {
        // SAFETY: an event stays in place while its callback runs.
        match unsafe { (*event).origin } {
            Origin::Call(registers) => Some(registers),
            Origin::Unknown | Origin::Saved(_) => None,
        }
    });
    let outermost = outer_events.chain(allocator_call.map(|call| call.caller())).map(|outer| outer.stack_pointer).max();
    outermost.filter(|&stack_pointer| stack_pointer > registers.stack_pointer)
}

/// The frames of an event of this `kind`, innermost first.
fn unwind(kind: u32, registers: Registers) -> impl Iterator<Item = usize> {
    // A mapping event starts at a system-call instruction, which is usually in a wrapper that the program has called.
    let is_wrapper = move |index: usize, address: usize| {
        index == 0 && kind & abi::MAPPING_KINDS != 0 && matches!(stack::owner_of(address), Owner::Libc | Owner::Loader)
    };
    // An agent that is linked into the program has no addresses of its own. Its frames are known by where they are: in
    // that module, and within another hooked call.
    let within_hook = outer_hook(registers).and_then(|end| Some((end, own_module()?)));
    // A call that the agent makes for a client has no return address.
    let frames = (registers.return_address != 0).then(|| stack::frames(registers));
    frames.into_iter().flatten().enumerate().filter_map(move |(index, frame)| {
        let is_hooks = within_hook
            .as_ref()
            .is_some_and(|(end, module)| frame.stack_pointer() < *end && module.contains(&frame.address));
        (!is_hooks && !stack::is_agents(frame.address) && !is_wrapper(index, frame.address)).then_some(frame.address)
    })
}

/// Writes at most `capacity` frames of the event whose callback the thread is in, and returns how many it has written.
///
/// # Safety
///
/// `frames` must have room for `capacity` addresses.
pub unsafe extern "C" fn write_current(frames: *mut usize, capacity: usize) -> usize {
    let Some(event) = Local::current().events().last() else { return 0 };
    let write = |addresses: &mut dyn Iterator<Item = usize>| {
        // SAFETY: each index is below the capacity.
        (0..capacity).zip(addresses).map(|(index, address)| unsafe { frames.add(index).write(address) }).count()
    };
    // SAFETY: an event stays in place while its callback runs, and so does the stack that was saved for it.
    unsafe {
        match (*event).origin {
            Origin::Unknown => 0,
            Origin::Call(registers) => write(&mut unwind((*event).kind, registers)),
            Origin::Saved(saved) => write(&mut (*saved).iter().copied()),
        }
    }
}

/// Prepares an event for the queue, from which it is delivered after its call has returned. Its stack is unwound now if
/// that `is_wanted`, and is otherwise empty. The result must outlive the event, and be dropped under the agent's lock.
pub fn save(event: &mut Event, is_wanted: bool) -> Vec<usize> {
    let mut frames = Vec::new();
    if let Origin::Call(registers) = event.origin
        && is_wanted
    {
        // The agent's heap may be used only under its lock, and unwinding must not run under that.
        let addresses = || unwind(event.kind, registers).take(MAX_STACK_DEPTH);
        let count = addresses().count();
        lock::hold(|| frames.reserve_exact(count));
        addresses().take(count).for_each(|address| frames.push(address));
    }
    event.origin = Origin::Saved(frames.as_slice());
    frames
}
