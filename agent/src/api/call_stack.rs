//! The call stack of an event, for its callback.

use trace::record::MAX_STACK_DEPTH;

use super::{Error, Frame, additions};

/// In a callback, returns the call stack of its event: at most `depth` frames or 1,024, innermost first. The first is the
/// program's call of `malloc`, `mmap` or whatever has caused the event. Frames have addresses, and no names.
///
/// Heap, mapping and GPU events have a stack, and so has the entry to a function. For any other event, and outside a
/// callback, the result is empty. So it is for an event that was queued for a [`Lock`], unless the subscription asked
/// for [`Subscriber::stacks`].
///
/// ```
/// use inject_agent::{Event, Events, Frame, Lock, Subscriber};
///
/// static STACK: Lock<Vec<Frame>> = Lock::new(Vec::new());
///
/// let _subscription = Subscriber::new(Events::ALLOC).subscribe_with(&STACK, |stack, event| {
///     if let Event::Alloc { size: 1_000_000.., .. } = event {
///         *stack = inject_agent::call_stack(16).unwrap_or_default();
///     }
/// })?;
/// std::hint::black_box(vec![1u8; 2_000_000]);
/// assert!(STACK.lock().len() > 1);
/// # Ok::<(), inject_agent::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::OldAgent`] if the hooks belong to the first release.
///
/// [`Lock`]: crate::Lock
/// [`Subscriber::stacks`]: crate::Subscriber::stacks
pub fn call_stack(depth: usize) -> Result<Vec<Frame>, Error> {
    let write = additions("call_stack")?.call_stack;
    let mut addresses = vec![0; depth.min(MAX_STACK_DEPTH)];
    // SAFETY: the vector has room for that many.
    let count = unsafe { write(addresses.as_mut_ptr(), addresses.len()) };
    Ok(addresses[..count].iter().map(|&address| Frame { address, ..Frame::default() }).collect())
}
