//! Reduces a row of an unwind table to one word, a [`Step`], and applies that to a frame.

use gimli::{CfaRule, Encoding, Format, Operation, Register, RegisterRule, UnwindExpression, X86_64};
use hook::frames::Row;
use hook::{Registers, Thunk};

/// Offsets in the `ucontext_t` that the stack pointer points at when a signal handler has returned.
const SIGNAL_RBP: usize = 120;
const SIGNAL_RSP: usize = 160;
const SIGNAL_RIP: usize = 168;
/// A frame pointer that is further than this from the stack pointer is data, or points into another stack.
const MAX_FRAME_BYTES: usize = 8 << 20;

/// Removes pointer authentication from a word of the stack. This architecture has none.
#[inline(always)]
pub fn strip_signature(word: usize) -> usize {
    word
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
    /// Just above where `rbp` points, if that looks like a frame pointer: code without an unwind entry.
    FramePointer,
    /// At an offset from `rsp`.
    Stack,
    /// At an offset from `rbp`.
    Frame,
    /// Stored at an offset from `rbp`, which points at the caller's: a function that realigned its stack.
    Realigned,
    /// In the context that the kernel saved for a signal.
    Signal,
    /// A thunk has no frame, so the caller's is its own.
    Thunk,
}

/// How to get from a frame to its caller's, in 56 bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Step(pub u64);

impl Step {
    pub const END: Self = Self::new(Base::End, 0, 0);
    pub const OUTERMOST: Self = Self::new(Base::Outermost, 0, 0);
    pub const BY_TABLE: Self = Self::new(Base::Table, 0, 0);
    /// At the first instruction of a function.
    pub const ENTRY: Self = Self::new(Base::Stack, 8, 0);
    pub const THUNK: Self = Self::new(Base::Thunk, 0, 0);

    /// `saved_rbp` is where the caller's `rbp` is, from its stack pointer; 0 if it is still in the register.
    const fn new(base: Base, offset: i32, saved_rbp: i16) -> Self {
        Self(offset as u32 as u64 | (saved_rbp as u16 as u64) << 32 | (base as u64) << 48)
    }

    /// The step for the `rt_sigreturn` code that signal handlers return to, if that follows `address`. It may have no
    /// unwind entry.
    pub fn of_kernel(address: usize) -> Option<Self> {
        const SIGNAL_RETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
        let is_readable =
            |&next: &usize| hook::is_readable(next) && (next % 4096 < 4088 || hook::is_readable(next + 8));
        let next = Some(address.wrapping_add(1)).filter(is_readable)?;
        // SAFETY: the bytes are readable.
        (unsafe { *(next as *const [u8; 9]) } == SIGNAL_RETURN).then_some(Self::new(Base::Signal, 0, 0))
    }

    /// The step for code that has no unwind entry, at a call that ends with the byte at `address`.
    pub fn without_table(address: usize) -> Self {
        let next = address.wrapping_add(1);
        // SAFETY: the bytes are readable.
        let code =
            (hook::is_readable(next) && hook::is_readable(next + 4)).then(|| unsafe { *(next as *const [u8; 5]) });
        match code {
            // `add rsp, N` and `ret`, as in the trampolines that Python 3.12 makes for perf. They keep no frame pointer.
            Some([0x48, 0x83, 0xc4, bytes @ ..0x80, 0xc3]) => Self::new(Base::Stack, i32::from(bytes) + 8, 0),
            _ => Self::new(Base::FramePointer, 0, 0),
        }
    }

    /// The step that does what a row says, unless that does not fit in one.
    pub fn of(row: &Row<'_>) -> Option<Self> {
        let rules = &row.rules;
        if row.is_signal_frame {
            return Some(Self::new(Base::Signal, 0, 0));
        }
        if rules.register(X86_64::RA) != Some(RegisterRule::Offset(-8)) || rules.register(X86_64::RSP).is_some() {
            return None;
        }
        let from_rbp = |expression: &UnwindExpression<usize>, length: usize| {
            let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 4 };
            let operations: Vec<_> = row.expression(expression)?.operations(encoding).collect::<Result<_, _>>().ok()?;
            match operations[..] {
                [Operation::RegisterOffset { register: X86_64::RBP, offset, .. }]
                | [Operation::RegisterOffset { register: X86_64::RBP, offset, .. }, Operation::Deref { size: 8, .. }] => {
                    (operations.len() == length).then_some(offset)
                }
                _ => None,
            }
        };
        let (base, offset) = match rules.cfa() {
            CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => (Base::Stack, *offset),
            CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => (Base::Frame, *offset),
            CfaRule::Expression(expression) => (Base::Realigned, from_rbp(expression, 2)?),
            CfaRule::RegisterAndOffset { .. } => return None,
        };
        let saved_rbp = match (base, rules.register(X86_64::RBP)) {
            (Base::Realigned, Some(RegisterRule::Expression(expression))) if from_rbp(&expression, 1) == Some(0) => 0,
            (Base::Realigned, _) => return None,
            (_, None | Some(RegisterRule::SameValue)) => 0,
            (_, Some(RegisterRule::Offset(offset))) => offset,
            _ => return None,
        };
        Some(Self::new(base, offset.try_into().ok()?, saved_rbp.try_into().ok()?))
    }
}

/// A frame of a stack that is being unwound.
#[derive(Clone, Copy, PartialEq)]
pub struct Frame {
    /// An address within the instruction that the frame is at.
    pub address: usize,
    rsp: usize,
    /// Where `rbp` is. It is read only if a step needs it: elsewhere it holds data, which would make
    /// equal stacks look different.
    rbp_slot: usize,
}

impl Frame {
    pub const STACK_POINTER: Register = X86_64::RSP;
    pub const INSTRUCTION_POINTER: Register = X86_64::RA;
    pub const FRAME_POINTER: Register = X86_64::RBP;
    /// The registers that a function must keep for its caller.
    pub const PRESERVED: [Register; 6] = [X86_64::RBP, X86_64::RBX, X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15];

    /// The frame of the function that this is inlined into. `values` gets the [`Self::PRESERVED`] registers.
    #[inline(always)]
    pub fn here(values: &mut [usize; Self::PRESERVED.len()]) -> Self {
        let (address, rsp);
        // SAFETY: it writes only the six words.
        unsafe {
            std::arch::asm!(
                "mov [rdi], rbp", "mov [rdi + 8], rbx", "mov [rdi + 16], r12",
                "mov [rdi + 24], r13", "mov [rdi + 32], r14", "mov [rdi + 40], r15",
                "lea rax, [rip]", "mov rcx, rsp",
                in("rdi") values.as_mut_ptr(), out("rax") address, out("rcx") rsp,
            );
        }
        Self::new(address, rsp, values.as_ptr() as usize)
    }

    /// A frame that has made a call, and whose frame pointer is stored at `rbp_slot`.
    pub fn new(address: usize, rsp: usize, rbp_slot: usize) -> Self {
        Self { address, rsp, rbp_slot }
    }

    /// The registers that it knows the places of.
    pub fn slots(self) -> impl Iterator<Item = (Register, usize)> {
        [(X86_64::RBP, self.rbp_slot)].into_iter()
    }

    pub fn of(registers: Registers) -> Self {
        Self {
            address: registers.return_address.wrapping_sub(1),
            rsp: registers.stack_pointer,
            rbp_slot: registers.frame_pointer_slot,
        }
    }

    /// The frame that a signal has interrupted.
    pub fn interrupted(context: &libc::ucontext_t) -> Self {
        let [rip, rsp, rbp] =
            [libc::REG_RIP, libc::REG_RSP, libc::REG_RBP].map(|index| &context.uc_mcontext.gregs[index as usize]);
        Self { address: *rip as usize, rsp: *rsp as usize, rbp_slot: std::ptr::from_ref(rbp) as usize }
    }

    pub fn stack_pointer(self) -> usize {
        self.rsp
    }

    /// The frame that called this one. It depends on nothing but what `read` returns.
    #[inline(always)]
    pub fn caller(self, step: Step, mut read: impl FnMut(usize) -> Option<usize>) -> Option<Self> {
        let offset = step.0 as i32 as isize;
        let saved_rbp = (step.0 >> 32) as i16 as isize;
        let base = (step.0 >> 48) as u8;
        let mut rbp_slot = self.rbp_slot;
        let rsp = if base == Base::Stack as u8 {
            self.rsp.wrapping_add_signed(offset)
        } else if base == Base::Frame as u8 {
            read(rbp_slot)?.wrapping_add_signed(offset)
        } else if base == Base::Realigned as u8 {
            rbp_slot = read(rbp_slot)?;
            read(rbp_slot.wrapping_add_signed(offset))?
        } else if base == Base::FramePointer as u8 {
            rbp_slot = Some(read(rbp_slot)?).filter(|rbp| rbp.wrapping_sub(self.rsp) < MAX_FRAME_BYTES)?;
            rbp_slot + 16
        } else if base == Base::Signal as u8 {
            let field = |offset: usize| self.rsp.wrapping_add(offset);
            return Some(Self {
                address: read(field(SIGNAL_RIP))?,
                rsp: read(field(SIGNAL_RSP))?,
                rbp_slot: field(SIGNAL_RBP),
            });
        } else if base == Base::Thunk as u8 {
            let address = Thunk::at(self.address)?.return_address().checked_sub(1)?;
            return Some(Self { address, rsp: self.rsp + Thunk::pushed_bytes(self.address), ..self });
        } else {
            return None;
        };
        if rsp < self.rsp {
            return None;
        }
        if saved_rbp != 0 {
            rbp_slot = rsp.wrapping_add_signed(saved_rbp);
        }
        Some(Self { address: read(rsp.wrapping_sub(8))?.checked_sub(1)?, rsp, rbp_slot })
    }
}
