//! Patches a function's entry, so that its calls are caught however the caller found it.
//!
//! The patch is a jump to the first listener's relay. Each listener forwards to the next, and the last
//! to a trampoline: the replaced instructions, moved, and a jump to the rest of the function.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::frames::Entry;
use crate::gate;
use crate::symbols::Function;
use crate::{Hook, Listener, Module, Patcher, Preserve, Refusal, Threads, arch, code};

/// The jumps that go near the start of some functions: where each goes, and where it is.
pub struct JumpTargets(Vec<(usize, usize)>);

/// The bytes of a function that a patch may move.
fn movable(function: Function) -> Range<usize> {
    let whole = if function.size <= arch::MAX_MOVED_BYTES { function.size } else { 0 };
    function.address..function.address + whole.max(arch::MAX_PROLOGUE_BYTES)
}

impl JumpTargets {
    /// Looks through `module` once, for all the `functions` that are to be patched.
    pub fn scan(module: &Module, functions: impl IntoIterator<Item = Function>) -> Self {
        let mut spans: Vec<Range<usize>> =
            functions.into_iter().map(|function| movable(module.sized(function))).collect();
        spans.sort_unstable_by_key(|span| (span.start, span.end));
        let (Some(first), Some(last)) = (spans.first(), spans.last()) else { return Self(Vec::new()) };
        let mut landings = Vec::new();
        let mut note = |source: usize, target: usize| {
            let span_below = || &spans[spans.partition_point(|span| span.start < target) - 1];
            if (first.start + 1..last.end).contains(&target) && target < span_below().end {
                landings.push((target, source));
            }
        };
        module.code().for_each(|code| arch::far_jump_targets(code, code.as_ptr() as usize, &mut note));
        // Short jumps are too easy to mistake for other bytes, so their surroundings are decoded.
        let mut decoded_to = 0;
        for span in &spans {
            let mut address = span.start.saturating_sub(arch::SHORT_JUMP_REACH).max(decoded_to);
            while address < span.end + arch::SHORT_JUMP_REACH {
                let function = Entry::at(module, address).map_or(address..address, |entry| entry.function());
                arch::jump_targets(bytes(module, &function), function.start, &mut note);
                address = function.end.max(address + 1);
            }
            decoded_to = address;
        }
        landings.sort_unstable();
        Self(landings)
    }

    /// Where other functions jump into this one.
    fn in_function(&self, function: Function) -> Vec<usize> {
        let (span, own) = (movable(function), function.address..function.address + function.size);
        let from_start = &self.0[self.0.partition_point(|&(target, _)| target < span.start)..];
        let within = from_start.iter().take_while(|(target, _)| span.contains(target));
        within.filter(|(_, source)| !own.contains(source)).map(|&(target, _)| target).collect()
    }
}

pub(crate) fn bytes<'a>(module: &'a Module, range: &Range<usize>) -> &'a [u8] {
    let rest = module.bytes_from(range.start);
    &rest[..range.len().min(rest.len())]
}

/// Why a function that is not in memory could not be traced, as far as its own bytes tell. `code` starts with it.
pub fn obstacle_in(code: &[u8], function: Function) -> Option<Refusal> {
    let plan = arch::Prologue::plan(code, function.address, function.size, &[]);
    plan.and_then(|plan| if plan.reenters { Err(Refusal::JumpedInto) } else { plan.trampoline(function.address) }).err()
}

impl Module {
    /// A function with its size: from the unwind tables, if its symbol gives none.
    fn sized(&self, function: Function) -> Function {
        let to_end = || Entry::at(self, function.address).map_or(0, |entry| entry.function().end - function.address);
        Function { size: if function.size == 0 { to_end() } else { function.size }, ..function }
    }

    /// Why a function must keep its return address, if its unwind tables show a reason.
    pub fn frame_obstacle(&self, function: Function) -> Option<Refusal> {
        let code = bytes(self, &(function.address..function.address + self.sized(function).size));
        arch::frame_obstacle(&Entry::at(self, function.address)?, code, function.address)
    }

    /// Where a function goes, if it is nothing but a jump.
    pub fn forwards(&self, function: Function) -> Option<usize> {
        arch::only_jump(self.bytes_from(function.address), function.address)
    }
}

/// The code for `start` that comes before a function's trampoline, and the address in it that the patch leads to.
fn way_in(start: usize, preamble: Vec<u8>, relay: Vec<u8>, hook: Hook) -> Result<(Vec<u8>, usize), Refusal> {
    let Some(gate) = hook.gate else { return Ok(([preamble, relay].concat(), start)) };
    // The patch leads past the relay: to the gate, which starts a cache line and runs on into the trampoline.
    let mut code = relay;
    let entry = (start + code.len()).next_multiple_of(64);
    code.resize(entry - start, 0);
    code.extend(preamble);
    code.extend(arch::gate_code(gate, hook.preserve, start + code.len(), start)?);
    Ok((code, entry))
}

impl Patcher {
    /// An address that calls `function` through `hook`. The function itself is left as it is.
    pub fn wrap(&mut self, module: &Module, function: Function, hook: Hook) -> Result<usize, Refusal> {
        self.relays.add_for(&module.range(), Listener::leak(hook, function.address), hook.preserve)
    }

    /// The listener that more is about to be put behind. A gate would lead calls past that as well.
    fn last_listener(&self, function: usize) -> Option<&'static Listener> {
        if self.gated.contains(&function) {
            gate::close_for_good();
        }
        self.functions.get(&function).copied()
    }

    /// Code for another patcher to take for a function that is patched here. Every call passes it after the listeners.
    pub fn patchable_stub(&mut self, function: usize) -> Option<usize> {
        let last = self.last_listener(function)?;
        let pad = code::own_page(&arch::pad(last.next.load(Relaxed))).ok()?;
        last.next.store(pad, Release);
        Some(pad)
    }

    /// Sends every call of `function` to `hook`, after the listeners that it already has.
    ///
    /// # Safety
    ///
    /// `function` must be in `module` and among those that `landings` were surveyed for, the handler
    /// must suit its signature, and `threads` must be true.
    pub unsafe fn attach(
        &mut self,
        module: &Module,
        function: Function,
        landings: &JumpTargets,
        hook: Hook,
        threads: Threads,
    ) -> Result<&'static Listener, Refusal> {
        let (listener, preserve) = (Listener::leak(hook, 0), hook.preserve);
        let relay = arch::listener_relay(listener, preserve);
        if let Some(last) = self.last_listener(function.address) {
            listener.next.store(last.next.load(Relaxed), Relaxed);
            last.next
                .store(self.relays.add(&arch::must_reach(module.range(), function.address), |_| Ok(relay))?, Release);
        } else {
            let (function @ Function { address, size }, code) =
                (module.sized(function), module.bytes_from(function.address));
            let prologue = arch::Prologue::plan(code, address, size, &landings.in_function(function))?;
            // Each turn of such a loop would be taken for a call.
            if prologue.reenters && preserve == Preserve::Frame {
                return Err(Refusal::JumpedInto);
            }
            if threads == Threads::Running && !prologue.is_one_instruction() {
                return Err(Refusal::Live);
            }
            let mut entry = 0;
            self.relays.add(&arch::must_reach(module.range(), address), |start| {
                let mut code;
                (code, entry) = way_in(start, prologue.preamble(), relay, hook)?;
                listener.next.store(start + code.len(), Release);
                code.extend(prologue.trampoline(start + code.len())?);
                Ok(code)
            })?;
            // SAFETY: the listener leads to the trampoline, and live code loses one instruction only.
            unsafe { code::redirect(prologue.address(), module.protection(address), entry, threads)? };
            self.gated.extend(hook.gate.map(|_| address));
        }
        self.functions.insert(function.address, listener);
        Ok(listener)
    }
}
