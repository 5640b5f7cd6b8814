//! Finds the alignment padding between functions, which has room for a jump and is never executed.

use std::ops::Range;

use iced_x86::{Code, FlowControl, Instruction, Mnemonic};

use super::JUMP_BYTES;
use super::assemble::decoder;
use super::prologue::{MAX_PROLOGUE_BYTES, SHORT_JUMP_REACH, each_jump, falls_through};
use crate::Module;
use crate::frames::functions_in;

/// The largest alignment that compilers give to functions.
const MAX_ALIGNMENT: usize = 64;

pub fn is_padding(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Nop || instruction.code() == Code::Int3
}

/// Where each unused run of padding starts, among those that a short jump from the instructions in `patched` may reach.
/// `far_targets` must hold every address near them that a 32-bit jump from another function goes to.
///
/// A jump is only ever written at the start of a run, which then no longer decodes as padding. So none is used twice.
pub fn unused_padding(module: &Module, patched: &Range<usize>, far_targets: &[usize]) -> Vec<usize> {
    let widen = |range: &Range<usize>| range.start.saturating_sub(SHORT_JUMP_REACH)..range.end + SHORT_JUMP_REACH;
    let in_reach = widen(patched);
    let functions = Vec::from_iter(functions_in(module, widen(&in_reach)));
    let mut targets = far_targets.to_vec();
    for function in &functions {
        each_jump(module.bytes(function), function.start, |jump| targets.push(jump.target));
    }
    let unused = functions.array_windows().filter(|[before, after]| {
        let gap = before.end..after.start;
        // The patch of a very short function runs on into the padding after it.
        let may_be_taken = before.len() < MAX_PROLOGUE_BYTES && before.start != patched.start;
        in_reach.contains(&gap.start)
            && !may_be_taken
            && !targets.iter().any(|target| (gap.start..gap.start + JUMP_BYTES).contains(target))
            && is_alignment_padding(module.bytes(&gap), gap.start)
            && stops_at_end(module.bytes(before), before.start)
    });
    unused.map(|[before, _]| before.end).collect()
}

/// Whether the bytes between two functions have room for a jump, and are only there to align the second.
fn is_alignment_padding(gap: &[u8], address: usize) -> bool {
    let alignment = 1 << ((address + gap.len()) | MAX_ALIGNMENT).trailing_zeros();
    let instructions = || decoder(gap, address).into_iter();
    // Assemblers pad with long `nop`s. A row of short ones is `-fpatchable-function-entry`, which calls may run through.
    let short_nops = || instructions().filter(|each| each.mnemonic() == Mnemonic::Nop && each.len() == 1).count();
    (JUMP_BYTES..alignment).contains(&gap.len()) && instructions().all(|each| is_padding(&each)) && short_nops() <= 1
}

/// Whether execution cannot run off the end of a function. A call that comes last is one that never returns.
fn stops_at_end(function: &[u8], address: usize) -> bool {
    let last = decoder(function, address).into_iter().last().filter(|last| !last.is_invalid());
    last.is_some_and(|last| {
        !falls_through(&last) || last.is_call_near() || last.flow_control() == FlowControl::IndirectCall
    })
}
