//! Tells subscribers of a mapping call: first the ranges that it may take away, then the call, then what it did.

use hook::Registers;

use super::effects::{Effect, Request, can_matter};
use crate::subscribe::abi::{self, Event};
use crate::subscribe::{self, Phase, publish_inline};

/// The call that events are about.
#[derive(Clone, Copy)]
pub struct Cause<F> {
    pub name: &'static [u8],
    /// Gives the registers that its call stack starts at.
    pub from: F,
}

impl<F: Fn() -> Registers> Cause<F> {
    #[inline(always)]
    fn event(&self, kind: u32, address: usize, size: usize) -> Event {
        Event::new(kind, self.name, address, size).called_from((self.from)())
    }
}

/// Shows subscribers the ranges that a call may take away.
#[inline(always)]
pub fn publish_losses(request: Request<'_>, cause: Cause<impl Fn() -> Registers + Copy>) {
    if subscribe::wants(abi::UNMAP) && can_matter(request.number, *request.arguments) {
        request.possible_losses(
            #[inline(always)]
            |effect, address, size| {
                let detail = (effect == Effect::Discard).into();
                publish_inline(&mut Event { detail, ..cause.event(abi::UNMAP, address, size) }, Phase::Any);
            },
        );
    }
}

/// Lets subscribers change or settle the call. Then publishes what it did, and returns its result.
#[inline(never)]
fn intercept(
    number: i64,
    arguments: &[usize; 6],
    before: usize,
    cause: Cause<impl Fn() -> Registers + Copy>,
    make: impl Fn(Request<'_>) -> isize,
) -> isize {
    let mut event = Event { arguments: *arguments, ..cause.event(abi::MAPPING_CALL, 0, 0) };
    subscribe::publish(&mut event, Phase::Before);
    let mut request = Request { number, arguments, before };
    let wanted = event.arguments;
    if wanted != *request.arguments {
        request = Request::new(request.number, &wanted);
        publish_losses(request, cause);
    }
    // The kernel refuses to move the break by answering with the old one.
    let is_break = request.number == libc::SYS_brk;
    if event.settled == 0 {
        let result = make(request);
        event.error = match result {
            -4095..0 => -result as i32,
            _ if is_break && ![0, result as usize].contains(&request.arguments[0]) => libc::ENOMEM,
            _ => 0,
        };
        event.result = result as usize;
        event.settled = 1;
    }
    subscribe::publish(&mut event, Phase::After);
    let result = match event.error {
        0 => event.result as isize,
        _ if is_break => request.before as isize,
        error => -(error as isize),
    };
    publish_gains(request, cause, result);
    result
}

/// Shows subscribers what a call has mapped or protected.
#[inline(always)]
pub fn publish_gains(request: Request<'_>, cause: Cause<impl Fn() -> Registers + Copy>, result: isize) {
    if request.number != libc::SYS_mremap {
        request.effects(
            result,
            #[inline(always)]
            |effect, address, size| match effect {
                Effect::Map { .. } => publish_inline(&mut cause.event(abi::MAP, address, size), Phase::Any),
                Effect::Protect(prot) => publish_inline(
                    &mut Event { detail: prot.into(), ..cause.event(abi::PROTECT, address, size) },
                    Phase::Any,
                ),
                Effect::Unmap | Effect::Discard => {}
            },
        );
    } else if result >= 0 {
        // Subscribers were told that all of the old range could go, so all of the new one is a gain.
        publish_inline(&mut cause.event(abi::MAP, result as usize, request.arguments[2]), Phase::Any);
    }
}

/// Makes the call through `make`, unless a subscriber settles it, and returns as the kernel would.
#[inline(always)]
pub fn around(
    cause: Cause<impl Fn() -> Registers + Copy>,
    request: Request<'_>,
    make: impl Fn(Request<'_>) -> isize,
) -> isize {
    publish_losses(request, cause);
    if subscribe::wants(abi::MAPPING_CALL) {
        // The request is passed in parts, so that it need not be in memory, and its number stays a constant here.
        return intercept(request.number, request.arguments, request.before, cause, make);
    }
    let result = make(request);
    publish_gains(request, cause, result);
    result
}
