//! Patches a function's entry, so that its calls are caught however the caller found it.
//!
//! The patch is a jump to the first listener's stub. Each listener forwards to the next, and the last
//! to a trampoline: the replaced instructions, moved, and a jump to the rest of the function.

use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::arch::{self, Prologue};
use crate::frames::Entry;
use crate::symbols::Function;
use crate::undo::Patch;
use crate::{Batch, Hook, JumpTargets, Listener, Module, Patcher, Preserve, Refusal, Threads, code, gate};

const CACHE_LINE_BYTES: usize = 64;
/// The plan for a very short function looks at the padding after it, but no further than this.
const BYTES_PAST_END: usize = 32;

/// Why a function that is not in memory could not be traced, as far as its own bytes tell. `code` starts with it.
pub fn obstacle_in(code: &[u8], function: Function) -> Option<Refusal> {
    let plan = Prologue::plan(code, function.address, function.size, &[]);
    plan.and_then(|plan| if plan.reenters { Err(Refusal::JumpedInto) } else { plan.trampoline(function.address) }).err()
}

impl Module {
    /// `function` with its size, which comes from the unwind tables if its symbol gives none.
    pub(crate) fn sized(&self, function: Function) -> Function {
        let to_end = || Entry::at(self, function.address).map_or(0, |entry| entry.function().end - function.address);
        Function { size: if function.size == 0 { to_end() } else { function.size }, ..function }
    }

    /// Why a function's return address must not be replaced, if its code and unwind tables show a reason.
    pub fn frame_obstacle(&self, function: Function) -> Option<Refusal> {
        let code = self.bytes(&(function.address..function.address + self.sized(function).size));
        arch::frame_obstacle(&Entry::at(self, function.address)?, code, function.address)
    }

    /// Where a function goes, if it is nothing but a jump.
    pub fn forwards(&self, function: Function) -> Option<usize> {
        arch::only_jump(self.bytes_from(function.address), function.address)
    }
}

/// Decides which of a function's instructions the patch replaces, and how it is written. Those may include a jump that
/// is still in the `batch`.
fn plan(
    batch: &Batch,
    module: &Module,
    function: Function,
    targets: &JumpTargets,
    preserve: Preserve,
    threads: Threads,
) -> Result<(Prologue, Threads), Refusal> {
    let function = module.sized(function);
    let code = batch.preview(module, &(function.address..function.address + function.size + BYTES_PAST_END));
    let plan_avoiding = |targets: Vec<usize>| {
        let prologue = Prologue::plan(&code, function.address, function.size, &targets)?;
        // Each turn of such a loop would be taken for a call.
        if prologue.reenters && preserve == Preserve::Frame {
            return Err(Refusal::JumpedInto);
        }
        let threads = prologue.point().mode_for(threads);
        if threads == Threads::Running
            && !(prologue.is_one_instruction() && arch::can_write_live(prologue.point().address))
        {
            return Ok((arch::plan_live(module, function, &targets)?, threads));
        }
        Ok((prologue, threads))
    };
    // Ruling out false jumps takes decoding, so it is left until they may be the reason for a refusal.
    match plan_avoiding(targets.entering(function).map(|jump| jump.target).collect()) {
        Err(Refusal::JumpedInto | Refusal::Live) => {
            let real = targets.entering(function).filter(|jump| jump.may_be_real(module));
            plan_avoiding(real.map(|jump| jump.target).collect())
        }
        outcome => outcome,
    }
}

/// The code that comes before a function's trampoline.
struct EntryCode {
    bytes: Vec<u8>,
    /// The address within the code that the patch jumps to.
    patch_target: usize,
}

impl EntryCode {
    fn assemble(start: usize, preamble: Vec<u8>, stub: Vec<u8>, hook: Hook) -> Result<Self, Refusal> {
        let Some(gate) = hook.gate else { return Ok(Self { bytes: [preamble, stub].concat(), patch_target: start }) };
        // The patch jumps past the stub, to the gate. That starts a cache line, and falls through into the trampoline.
        let mut bytes = stub;
        let patch_target = (start + bytes.len()).next_multiple_of(CACHE_LINE_BYTES);
        bytes.resize(patch_target - start, 0);
        bytes.extend(preamble);
        bytes.extend(arch::gate_code(gate, hook.preserve, start + bytes.len(), start)?);
        Ok(Self { bytes, patch_target })
    }
}

impl Patcher {
    /// An address that calls `function` through `hook`. The function itself is left as it is.
    pub fn wrap(&mut self, module: &Module, function: Function, hook: Hook) -> Result<usize, Refusal> {
        self.stubs.add_for(&module.range(), Listener::leak(hook, function.address), hook.preserve)
    }

    /// A function's last listener, for a caller that is about to put more behind it. A gate would let calls skip that
    /// too, so if the function has one, the gates are closed.
    fn listener_to_extend(&self, function: usize) -> Option<&'static Listener> {
        if self.gated.contains(&function) {
            gate::close_for_good();
        }
        self.functions.get(&function).copied()
    }

    /// Code that another patcher can patch in place of a function that is patched here. Every call runs it after the listeners.
    pub fn patchable_stub(&mut self, function: usize) -> Option<usize> {
        let last = self.listener_to_extend(function)?;
        let stub = code::on_own_page(&arch::patchable_stub(last.next.load(Relaxed)).ok()?).ok()?;
        last.next.store(stub, Release);
        Some(stub)
    }

    /// Sends every call of `function` to `hook`, after the listeners that it already has. If an undo has spared
    /// a listener with the same handler, that one serves again, with its old context.
    ///
    /// # Safety
    ///
    /// `function` must be in `module` and among those that `targets` were scanned for, the handler
    /// must suit its signature, and `threads` must be true.
    pub unsafe fn attach(
        &mut self,
        module: &Module,
        function: Function,
        targets: &JumpTargets,
        hook: Hook,
        threads: Threads,
    ) -> Result<&'static Listener, Refusal> {
        let spared = self.journal.spared.get(&function.address);
        if let Some(listener) = spared.filter(|listener| listener.handler.load(Relaxed) == hook.handler as usize) {
            return Ok(listener);
        }
        let listener = Listener::leak(hook, 0);
        let wrapped = (hook.preserve != Preserve::Frame).then_some((function.address, listener));
        let stub = arch::listener_stub(listener, hook.preserve)?;
        let near = arch::must_reach(module.range(), function.address);
        if let Some(last) = self.listener_to_extend(function.address) {
            listener.next.store(last.next.load(Relaxed), Relaxed);
            last.next.store(self.stubs.add(&near, |_| Ok(stub))?, Release);
        } else {
            let (prologue, threads) = plan(&self.batch, module, function, targets, hook.preserve, threads)?;
            let mut patch_target = 0;
            self.stubs.add(&near, |start| {
                let entry = EntryCode::assemble(start, prologue.preamble()?, stub, hook)?;
                let trampoline = start + entry.bytes.len();
                patch_target = entry.patch_target;
                listener.next.store(trampoline, Release);
                Ok([entry.bytes, prologue.trampoline(trampoline)?].concat())
            })?;
            if threads == Threads::Stopped {
                self.batch.moves.extend(prologue.moves(listener.next())?);
            }
            // SAFETY: the listener leads to the trampoline. Threads are moved there, or only one instruction is replaced.
            let write = unsafe { self.redirect(module, prologue.point(), patch_target, threads)? };
            self.journal.patches.push(Patch { write, wrapped });
            self.gated.extend(hook.gate.map(|_| function.address));
        }
        self.journal.wrappers.extend(wrapped);
        self.functions.insert(function.address, listener);
        Ok(listener)
    }
}
