//! Finds the jumps that go near the start of a function. A patch must not replace bytes that one of them goes to.

use std::ops::Range;

use crate::frames::{Entry, functions_in};
use crate::symbols::Function;
use crate::{Module, arch};

/// A direct jump. They sort by target.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Jump {
    pub target: usize,
    pub source: usize,
}

/// The jumps that go near the start of some functions.
pub struct JumpTargets {
    sorted: Vec<Jump>,
}

/// The addresses that matter to the patch of the function at `address`: all that it could move, or use as padding.
fn surroundings(address: usize) -> Range<usize> {
    address.saturating_sub(arch::SHORT_JUMP_REACH)..address + arch::MAX_MOVED_BYTES
}

/// The bytes of a function that a patch may move.
fn movable(function: Function) -> Range<usize> {
    let whole = if function.size <= arch::MAX_MOVED_BYTES { function.size } else { 0 };
    function.address..function.address + whole.max(arch::MAX_PATCH_OFFSET + arch::JUMP_BYTES)
}

/// A search for the jumps that go near some functions of a module.
pub struct JumpSearch<'a> {
    module: &'a Module,
    /// The [`movable`] bytes of each, in order.
    spans: Vec<Range<usize>>,
    near_any: Range<usize>,
}

impl<'a> JumpSearch<'a> {
    /// Prepares a search for all the `functions` that are to be patched.
    pub fn new(module: &'a Module, functions: impl IntoIterator<Item = Function>) -> Self {
        let mut spans = Vec::from_iter(functions.into_iter().map(|function| movable(module.sized(function))));
        spans.sort_unstable_by_key(|span| (span.start, span.end));
        let around = |(first, last): (&Range<usize>, &Range<usize>)| {
            surroundings(first.start).start..surroundings(last.start).end
        };
        Self { module, near_any: spans.first().zip(spans.last()).map(around).unwrap_or_default(), spans }
    }

    /// Where the functions start, in order. With the module's code, that decides what the far jumps are.
    pub fn starts(&self) -> impl ExactSizeIterator<Item = usize> {
        self.spans.iter().map(|span| span.start)
    }

    #[inline(always)]
    fn is_near(&self, Jump { target, .. }: Jump) -> bool {
        let nearest = || &self.spans[self.spans.partition_point(|span| surroundings(span.start).start <= target) - 1];
        self.near_any.contains(&target) && surroundings(nearest().start).contains(&target)
    }

    /// The far jumps in some code, each piece of which comes with the address that it runs at. This takes most of the time.
    fn far_jumps<'b>(&self, code: impl Iterator<Item = (usize, &'b [u8])>) -> Vec<Jump> {
        let mut found = Vec::new();
        for (address, bytes) in code.filter(|_| !self.spans.is_empty()) {
            arch::each_far_jump(bytes, address, |jump| found.extend(self.is_near(jump).then_some(jump)));
        }
        found
    }

    /// The far jumps that the module has in its `file`, where no patch has replaced any.
    pub fn far_jumps_in_file(&self, file: &[u8]) -> Option<Vec<Jump>> {
        Some(self.far_jumps(self.module.code_in_file(file).collect::<Option<Vec<_>>>()?.into_iter()))
    }

    /// Completes the search. It looks through all of the module's code, unless the `far_jumps` are known.
    pub fn finish(self, far_jumps: Option<Vec<Jump>>) -> JumpTargets {
        let module = self.module;
        let in_memory = || self.far_jumps(module.code().map(|code| (code.as_ptr() as usize, code)));
        let mut sorted = far_jumps.unwrap_or_else(in_memory);
        // Short jumps are too easy to mistake for other bytes, so the functions that could hold them are decoded.
        let mut decoded_to = 0;
        for span in &self.spans {
            let start = span.start.saturating_sub(arch::SHORT_JUMP_REACH).max(decoded_to);
            let end = span.end + arch::SHORT_JUMP_REACH;
            decoded_to = decoded_to.max(end);
            for function in functions_in(module, start..end) {
                let note = |jump| sorted.extend(self.is_near(jump).then_some(jump));
                arch::each_jump(module.bytes(&function), function.start, note);
                decoded_to = decoded_to.max(function.end);
            }
        }
        sorted.sort_unstable();
        JumpTargets { sorted }
    }
}

impl JumpTargets {
    /// Looks through `module` once, for all the `functions` that are to be patched.
    pub fn scan(module: &Module, functions: impl IntoIterator<Item = Function>) -> Self {
        JumpSearch::new(module, functions).finish(None)
    }

    /// The jumps from other functions that go near the start of `function`. Some may be false: see [`Jump::may_be_real`].
    pub(crate) fn entering(&self, function: Function) -> impl Iterator<Item = &Jump> {
        let near = surroundings(function.address);
        let own = function.address..function.address + function.size;
        let from_start = &self.sorted[self.sorted.partition_point(|jump| jump.target < near.start)..];
        from_start
            .iter()
            .take_while(move |jump| near.contains(&jump.target))
            .filter(move |jump| !own.contains(&jump.source))
    }
}

impl Module {
    /// The addresses of a function, and of the parts that the compiler has moved out of it because they seldom run. Those are
    /// told from the functions that it calls last by a jump into their middle.
    pub fn parts_of_function(&self, address: usize) -> Vec<Range<usize>> {
        let Some(main) = Entry::at(self, address).map(|entry| entry.function()) else { return Vec::new() };
        let mut parts = vec![main.clone()];
        arch::each_jump(self.bytes(&main), main.start, |Jump { target, .. }| {
            if !parts.iter().any(|part| part.contains(&target)) {
                let part = Entry::at(self, target).map(|entry| entry.function());
                parts.extend(part.filter(|part| part.start != target));
            }
        });
        parts
    }
}

impl Jump {
    /// False if decoding the function around the source shows that the jump is only bytes within other instructions.
    pub fn may_be_real(&self, module: &Module) -> bool {
        let Some(function) = Entry::at(module, self.source).map(|entry| entry.function()) else { return true };
        // A patch can leave part of an instruction behind, which misleads the decoder. It is near the function's
        // start, or it jumps out of the module.
        let mut may_be_real = self.source < function.start + 2 * arch::MAX_PATCH_OFFSET;
        let in_module = module.range();
        arch::each_jump(module.bytes(&function), function.start, |jump| {
            may_be_real |= jump.target == self.target || !in_module.contains(&jump.target);
        });
        may_be_real
    }
}
