//! Reduces a row of an unwind table to one word, a [`Step`], and applies that to a frame.

use gimli::{AArch64, CfaRule, Encoding, Format, Operation, Register, RegisterRule, UnwindExpression};
use hook::frames::Row;
use hook::{Registers, Thunk};

/// Where `x29` is from the stack pointer when a signal handler has returned. `x30`, `sp` and `pc` follow it.
const SIGNAL_X29: usize = 544;
/// `mov x8, #139` and `svc #0`.
const SIGNAL_RETURN: [u32; 2] = [0xd280_1168, 0xd400_0001];
const FIELD_BITS: u32 = 22;
/// A frame pointer that is further than this from the stack pointer is data, or points into another stack.
const MAX_FRAME_BYTES: usize = 8 << 20;

/// A word of the stack without the signature that a return address may have.
#[inline(always)]
pub fn strip_signature(word: usize) -> usize {
    word & usize::MAX >> 16
}

fn uses_vector_length(row: &Row<'_>, expression: &UnwindExpression<usize>) -> bool {
    let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 4 };
    let mut operations =
        row.expression(expression).into_iter().flat_map(|all| all.operations(encoding).map_while(Result::ok));
    operations.any(|operation| matches!(operation, Operation::RegisterOffset { register: AArch64::VG, .. }))
}

/// How to find the caller's stack pointer.
#[derive(Clone, Copy)]
enum Base {
    /// There is no way to find it.
    End,
    /// There is no caller: the thread starts here.
    Outermost,
    /// By rules that do not fit in a step.
    Table,
    /// Somewhere above where `x29` points, if that looks like a frame pointer: code without an unwind entry.
    FramePointer,
    /// At an offset from `sp`.
    Stack,
    /// At an offset from `x29`.
    Frame,
    /// In the context that the kernel saved for a signal.
    Signal,
    /// The same as its own, in a thunk.
    Thunk,
}

/// How to get from a frame to its caller's, in 56 bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Step(pub u64);

impl Step {
    pub const END: Self = Self::new(Base::End, 0, 0, 0);
    pub const OUTERMOST: Self = Self::new(Base::Outermost, 0, 0, 0);
    pub const BY_TABLE: Self = Self::new(Base::Table, 0, 0, 0);
    /// At the first instruction of a function.
    pub const ENTRY: Self = Self::new(Base::Stack, 0, 0, 0);
    pub const THUNK: Self = Self::new(Base::Thunk, 0, 0, 0);

    /// All are in words. The return address is at `link` below the caller's stack pointer, and its `x29` at `frame` from
    /// there. Each is 0 if it is still in its register.
    const fn new(base: Base, offset: u64, link: u64, frame: i8) -> Self {
        Self(offset | link << FIELD_BITS | (frame as u8 as u64) << (2 * FIELD_BITS) | (base as u64) << 52)
    }

    /// The step at the kernel's way back from a signal handler, which has no unwind entry, if that follows `address`.
    pub fn of_kernel(address: usize) -> Option<Self> {
        let next = Some(address.wrapping_add(1))
            .filter(|&next| next.is_multiple_of(4) && hook::is_readable(next) && hook::is_readable(next + 4))?;
        // SAFETY: both words are aligned and readable.
        (unsafe { *(next as *const [u32; 2]) } == SIGNAL_RETURN).then_some(Self::new(Base::Signal, 0, 0, 0))
    }

    /// The step for code that has no unwind entry.
    pub fn without_table(_address: usize) -> Self {
        Self::new(Base::FramePointer, 0, 0, 0)
    }

    /// The step that does what a row says, unless that does not fit in one.
    pub fn of(row: &Row<'_>) -> Option<Self> {
        let words = |bytes: i64| u64::try_from(bytes / 8).ok().filter(|words| words >> FIELD_BITS == 0);
        let saved = |register| match row.rules.register(register) {
            None | Some(RegisterRule::SameValue) => Some(0),
            Some(RegisterRule::Offset(offset)) => words(-offset),
            _ => None,
        };
        let link = saved(row.return_address)?;
        let frame = saved(AArch64::X29)?;
        let (base, offset) = match *row.rules.cfa() {
            CfaRule::RegisterAndOffset { register: AArch64::SP, offset } => (Base::Stack, words(offset)?),
            CfaRule::RegisterAndOffset { register: AArch64::X29, offset } => (Base::Frame, words(offset)?),
            // A frame with scalable vectors in it. Those lie below the frame record, which `x29` points to.
            CfaRule::Expression(ref expression) if frame != 0 && uses_vector_length(row, expression) => {
                (Base::Frame, frame)
            }
            _ => return None,
        };
        Some(Self::new(base, offset, link, if frame == 0 { 0 } else { i8::try_from(link as i64 - frame as i64).ok()? }))
    }
}

/// A frame of a stack that is being unwound.
#[derive(Clone, Copy, PartialEq)]
pub struct Frame {
    /// An address within the instruction that the frame is at.
    pub address: usize,
    sp: usize,
    /// Where `x29` is. It is read only if a step needs it: elsewhere it holds data, which would make
    /// equal stacks look different.
    x29_slot: usize,
    /// Whether `x30` is in the word after that. It is only in a frame that has not made a call.
    has_link: bool,
    /// Whether `sp` is only a lower bound, since a frame record does not say how much of its frame lies above it.
    is_sp_rough: bool,
}

impl Frame {
    pub const STACK_POINTER: Register = AArch64::SP;
    pub const INSTRUCTION_POINTER: Register = AArch64::PC;
    pub const FRAME_POINTER: Register = AArch64::X29;
    /// The registers that a function must keep for its caller.
    pub const PRESERVED: [Register; 12] = {
        use AArch64 as A;
        [A::X29, A::X30, A::X19, A::X20, A::X21, A::X22, A::X23, A::X24, A::X25, A::X26, A::X27, A::X28]
    };

    /// The frame of the function that this is inlined into. `values` gets the [`Self::PRESERVED`] registers.
    #[inline(always)]
    pub fn here(values: &mut [usize; Self::PRESERVED.len()]) -> Self {
        let (address, sp);
        // SAFETY: it writes only the twelve words.
        unsafe {
            std::arch::asm!(
                "stp x29, x30, [x0]", "stp x19, x20, [x0, #16]", "stp x21, x22, [x0, #32]",
                "stp x23, x24, [x0, #48]", "stp x25, x26, [x0, #64]", "stp x27, x28, [x0, #80]",
                "adr x1, .", "mov x2, sp",
                in("x0") values.as_mut_ptr(), out("x1") address, out("x2") sp,
            );
        }
        Self::new(address, sp, values.as_ptr() as usize)
    }

    /// A frame that has made a call, and whose frame pointer is stored at `x29_slot`.
    pub fn new(address: usize, sp: usize, x29_slot: usize) -> Self {
        Self { address, sp, x29_slot, has_link: false, is_sp_rough: false }
    }

    /// The registers that it knows the places of.
    pub fn slots(self) -> impl Iterator<Item = (Register, usize)> {
        [(AArch64::X29, self.x29_slot)].into_iter().chain(self.has_link.then_some((AArch64::X30, self.x29_slot + 8)))
    }

    pub fn of(registers: Registers) -> Self {
        let Registers { return_address, stack_pointer, frame_pointer_slot } = registers;
        Self { has_link: true, ..Self::new(return_address.wrapping_sub(1), stack_pointer, frame_pointer_slot) }
    }

    /// Where a signal has come.
    pub fn interrupted(context: &libc::ucontext_t) -> Self {
        let machine = &context.uc_mcontext;
        let x29_slot = &raw const machine.regs[29] as usize;
        Self { has_link: true, ..Self::new(machine.pc as usize, machine.sp as usize, x29_slot) }
    }

    pub fn stack_pointer(self) -> usize {
        self.sp
    }

    /// The frame that called this one. It depends on nothing but what `read` returns.
    #[inline(always)]
    pub fn caller(self, step: Step, mut read: impl FnMut(usize) -> Option<usize>) -> Option<Self> {
        let bytes = |index: u32| 8 * (step.0 >> (index * FIELD_BITS) & ((1 << FIELD_BITS) - 1)) as usize;
        let (offset, link, frame, base) =
            (bytes(0), bytes(1), 8 * (step.0 >> (2 * FIELD_BITS)) as i8 as isize, (step.0 >> 52) as u8 & 15);
        let sp = if base == Base::Stack as u8 && self.is_sp_rough && frame != 0 {
            read(self.x29_slot)?.wrapping_add(link).wrapping_add_signed(-frame)
        } else if base == Base::Stack as u8 {
            self.sp.wrapping_add(offset)
        } else if base == Base::Frame as u8 {
            read(self.x29_slot)?.wrapping_add(offset)
        } else if base == Base::FramePointer as u8 {
            let record = Some(read(self.x29_slot)?).filter(|x29| x29.wrapping_sub(self.sp) < MAX_FRAME_BYTES)?;
            return Some(Self {
                is_sp_rough: true,
                ..Self::new(read(record + 8)?.checked_sub(1)?, record + 16, record)
            });
        } else if base == Base::Signal as u8 {
            let x29_slot = self.sp.wrapping_add(SIGNAL_X29);
            return Some(Self { has_link: true, ..Self::new(read(x29_slot + 24)?, read(x29_slot + 16)?, x29_slot) });
        } else if base == Base::Thunk as u8 {
            return Some(Self {
                address: Thunk::at(self.address)?.return_address().checked_sub(1)?,
                has_link: false,
                ..self
            });
        } else {
            return None;
        };
        if sp < self.sp || link == 0 && !self.has_link {
            return None;
        }
        let address = read(if link == 0 { self.x29_slot + 8 } else { sp.wrapping_sub(link) })?.checked_sub(1)?;
        let x29_slot = if frame == 0 { self.x29_slot } else { sp.wrapping_sub(link).wrapping_add_signed(frame) };
        Some(Self::new(address, sp, x29_slot))
    }
}
