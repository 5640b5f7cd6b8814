//! Lets subscribers see a heap call before and after it is made, and change it.

use hook::Call;

use super::functions::{Shape, Size};
use super::target::Target;
use crate::abi::{self, Event};
use crate::hub::{self, Phase};

/// Shows subscribers an event of a call, with the vector registers kept if the caller may rely on them.
#[inline(never)]
pub fn publish(call: &Call, event: &mut Event, phase: Phase) {
    if Target::of(call).keeps_registers {
        crate::arch::keeping_vectors(&mut || hub::publish(event, phase));
    } else {
        hub::publish(event, phase);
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
    let mut event = Event { arguments: call.arguments, ..Event::new(abi::HEAP_CALL, target.name, 0, 0) };
    publish(call, &mut event, Phase::Before);
    if let (1.., Shape::Allocate(Size::At(size) | Size::Product(_, size)), true) =
        (event.error, target.shape, target.may_throw)
    {
        // Null is no way for it to fail. Asked for too much, it fails as it should.
        (event.arguments[size], event.settled) = (isize::MAX as usize, 0);
    }
    // SAFETY: the call is the program's, and a subscriber that changes it answers for that. `errno` is this thread's.
    unsafe {
        // A free cannot fail.
        if event.settled == 0 || event.error != 0 && matches!(target.shape, Shape::Free) {
            let result = call.forward_with(event.arguments);
            let error = match target.shape {
                Shape::AllocateInto(_) => result as i32,
                Shape::Allocate(_) | Shape::Reallocate(..) if result == 0 && target.size(call, 0) != 0 => {
                    (*libc::__errno_location()).max(1)
                }
                _ => 0,
            };
            (event.result, event.error, event.settled) = (result, error, 1);
        }
        publish(call, &mut event, Phase::After);
        match (event.error, target.shape) {
            (0, _) => event.result,
            (error, Shape::AllocateInto(_)) => error as usize,
            (error, _) => {
                *libc::__errno_location() = error;
                0
            }
        }
    }
}
