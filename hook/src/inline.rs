//! Patches a function's entry, so that its calls are caught however the caller found it.
//!
//! The patch is a jump to the first listener's relay. Each listener forwards to the next, and the last
//! to a trampoline: the replaced instructions, moved, and a jump to the rest of the function.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::frames::Entry;
use crate::symbols::Function;
use crate::{Hook, Listener, Module, Patcher, Refusal, Threads, arch, code};

/// The places near the start of some functions that code of their module jumps to.
pub struct Landings(Vec<usize>);

impl Landings {
    /// Looks through `module` once, for all the `functions` that are to be patched.
    pub fn survey(module: &Module, functions: impl IntoIterator<Item = Function>) -> Self {
        let mut starts: Vec<usize> = functions.into_iter().map(|function| function.address).collect();
        starts.sort_unstable();
        starts.dedup();
        let (Some(&first), Some(&last)) = (starts.first(), starts.last()) else { return Self(Vec::new()) };
        let mut landings = Vec::new();
        let mut note = |target: usize| {
            let start_below = || starts[starts.partition_point(|&start| start < target) - 1];
            if (first + 1..last + arch::MAX_PROLOGUE_BYTES).contains(&target)
                && target - start_below() < arch::MAX_PROLOGUE_BYTES
            {
                landings.push(target);
            }
        };
        module.code().for_each(|code| arch::far_jump_targets(code, code.as_ptr() as usize, &mut note));
        // Short jumps are too easy to mistake for other bytes, so their surroundings are decoded.
        let mut decoded_to = 0;
        for &start in &starts {
            let mut address = start.saturating_sub(arch::SHORT_JUMP_REACH).max(decoded_to);
            while address < start + arch::MAX_PROLOGUE_BYTES + arch::SHORT_JUMP_REACH {
                let function = Entry::at(module, address).map_or(address..address, |entry| entry.function());
                arch::jump_targets(bytes(module, &function), function.start, &mut note);
                address = function.end.max(address + 1);
            }
            decoded_to = address;
        }
        Self(landings)
    }
}

pub(crate) fn bytes<'a>(module: &'a Module, range: &Range<usize>) -> &'a [u8] {
    let rest = module.bytes_from(range.start);
    &rest[..range.len().min(rest.len())]
}

impl Module {
    /// Where a function goes, if it is nothing but a jump.
    pub fn forwards(&self, function: Function) -> Option<usize> {
        arch::only_jump(self.bytes_from(function.address), function.address)
    }
}

impl Patcher {
    /// An address that calls `function` through `hook`. The function itself is left as it is.
    pub fn wrap(&mut self, module: &Module, function: Function, hook: Hook) -> Result<usize, Refusal> {
        self.relays
            .add(&module.range(), |_| Ok(arch::listener_relay(Listener::leak(hook, function.address), hook.preserve)))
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
        landings: &Landings,
        hook: Hook,
        threads: Threads,
    ) -> Result<&'static Listener, Refusal> {
        let listener = Listener::leak(hook, 0);
        let relay = arch::listener_relay(listener, hook.preserve);
        if let Some(last) = self.functions.get(&function.address) {
            listener.next.store(last.next.load(Relaxed), Relaxed);
            last.next.store(self.relays.add(&module.range(), |_| Ok(relay))?, Release);
        } else {
            let unwind_size =
                || Entry::at(module, function.address).map_or(0, |entry| entry.function().end - function.address);
            let size = if function.size == 0 { unwind_size() } else { function.size };
            let prologue =
                arch::Prologue::plan(module.bytes_from(function.address), function.address, size, &landings.0)?;
            if threads == Threads::Running && !prologue.is_one_instruction() {
                return Err(Refusal::Live);
            }
            let address = self.relays.add(&module.range(), |address| {
                let trampoline = address + relay.len();
                listener.next.store(trampoline, Release);
                Ok([relay, prologue.trampoline(trampoline)?].concat())
            })?;
            // SAFETY: the listener leads to the trampoline, and live code loses one instruction only.
            unsafe { code::redirect(prologue.address(), module.protection(function.address), address, threads)? };
        }
        self.functions.insert(function.address, listener);
        Ok(listener)
    }
}
