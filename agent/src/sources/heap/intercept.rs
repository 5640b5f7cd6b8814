//! Lets subscribers see a heap call before and after it is made, and change it.

use hook::Call;

use super::functions::{Quirk, Shape, Size};
use super::target::Target;
use crate::subscribe::abi::{self, Event, Origin};
use crate::subscribe::{self, Phase};
use crate::sys::arch;
use crate::sys::thread::errno;

/// Shows subscribers an event of a call, with the vector registers kept if the caller may rely on them.
#[inline(never)]
pub fn publish(call: &Call, event: &mut Event, phase: Phase) {
    event.origin = Origin::Call(call.caller());
    if Target::of(call).keeps_registers {
        arch::keeping_vectors(&mut || subscribe::publish(event, phase));
    } else {
        subscribe::publish(event, phase);
    }
}

/// Makes the call, unless a subscriber settles it.
///
/// # Safety
///
/// The program must have made it.
#[inline(never)]
pub unsafe fn forward(call: &Call) -> usize {
    let target = Target::of(call);
    let is_free = matches!(target.shape, Shape::Free);
    let detail = if is_free { abi::CANNOT_FAIL } else { 0 };
    let mut event = Event { detail, arguments: call.arguments, ..Event::new(abi::HEAP_CALL, target.name, 0, 0) };
    publish(call, &mut event, Phase::Before);
    if event.error > 0
        && (target.may_throw || target.quirk == Quirk::FreesOnFailure)
        && let Some(Size::At(size) | Size::Product(_, size)) = target.shape.size()
    {
        // Only the function itself can throw, or free the old block as it fails. Asked for too much, it does so.
        event.arguments[size] = isize::MAX as usize;
        event.settled = 0;
    }
    // A free cannot fail.
    if event.settled == 0 || event.error != 0 && is_free {
        // SAFETY: the call is the program's, and a subscriber that changes its arguments answers for them.
        event.result = unsafe { call.forward_with(event.arguments) };
        event.error = match target.shape {
            _ if target.returns_error() => event.result as i32,
            Shape::Allocate(_) | Shape::Reallocate(..) if event.result == 0 && target.size(call, 0) != 0 => {
                errno().get().max(1)
            }
            _ => 0,
        };
        event.settled = 1;
    }
    publish(call, &mut event, Phase::After);
    match event.error {
        0 => event.result,
        error if target.returns_error() => error as usize,
        error => {
            errno().set(error);
            0
        }
    }
}
