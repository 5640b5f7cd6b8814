//! Takes a mapping call past its subscribers: the ranges that it may take, the call, and what it did.

use trace::record::CallId;

use super::effects::{Effect, Request, can_matter};
use crate::abi::{self, Event};
use crate::calls;
use crate::hub::{self, Phase};

pub const KINDS: u32 = abi::MAP | abi::UNMAP | abi::PROTECT | abi::MAPPING_CALL;

#[inline(always)]
fn announce_losses(request: Request<'_>, name: &[u8]) {
    if hub::wants(abi::UNMAP) && can_matter(request.number, *request.arguments) {
        request.risks(
            #[inline(always)]
            |effect, address, size| {
                let detail = (effect == Effect::Discard).into();
                hub::publish(&mut Event { detail, ..Event::new(abi::UNMAP, name, address, size) }, Phase::Any);
            },
        );
    }
}

/// Lets subscribers change or settle the call. Then announces what it did, and returns its result.
#[inline(never)]
fn intercept(
    number: i64,
    arguments: &[usize; 6],
    before: usize,
    name: &[u8],
    make: impl Fn(Request<'_>) -> isize,
) -> isize {
    let mut event = Event { arguments: *arguments, ..Event::new(abi::MAPPING_CALL, name, 0, 0) };
    hub::publish(&mut event, Phase::Before);
    let (mut request, wanted) = (Request { number, arguments, before }, event.arguments);
    if wanted != *request.arguments {
        request = Request::new(request.number, &wanted);
        announce_losses(request, name);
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
        (event.result, event.settled) = (result as usize, 1);
    }
    hub::publish(&mut event, Phase::After);
    let result = match event.error {
        0 => event.result as isize,
        _ if is_break => request.before as isize,
        error => -(error as isize),
    };
    announce_gains(request, name, result);
    result
}

#[inline(always)]
fn announce_gains(request: Request<'_>, name: &[u8], result: isize) {
    if request.number != libc::SYS_mremap {
        request.effects(
            result,
            #[inline(always)]
            |effect, address, size| match effect {
                Effect::Map { .. } => hub::publish(&mut Event::new(abi::MAP, name, address, size), Phase::Any),
                Effect::Protect(prot) => hub::publish(
                    &mut Event { detail: prot.into(), ..Event::new(abi::PROTECT, name, address, size) },
                    Phase::Any,
                ),
                Effect::Unmap | Effect::Discard => {}
            },
        );
    } else if result >= 0 {
        // All of the old range was said to be at risk.
        hub::publish(&mut Event::new(abi::MAP, name, result as usize, request.arguments[2]), Phase::Any);
    }
}

/// Makes the call through `make`, unless a subscriber settles it, and returns as the kernel would.
#[inline(always)]
pub fn around(call: CallId, request: Request<'_>, make: impl Fn(Request<'_>) -> isize) -> isize {
    let name = calls::name(call);
    announce_losses(request, name);
    if hub::wants(abi::MAPPING_CALL) {
        // In parts, so that the request need not be in memory, and its number stays a constant here.
        return intercept(request.number, request.arguments, request.before, name, make);
    }
    let result = make(request);
    announce_gains(request, name, result);
    result
}
