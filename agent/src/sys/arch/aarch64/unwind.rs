//! Reduces a row of an unwind table to one word, a [`Step`], and applies that to a frame.

use gimli::{AArch64, CfaRule, RegisterRule, UnwindContext};
use hook::frames::Entry;
use hook::{Registers, Thunk};

/// Where `x29` is from the stack pointer when a signal handler has returned. `x30`, `sp` and `pc` follow it.
const SIGNAL_X29: usize = 544;
/// `mov x8, #139` and `svc #0`.
const SIGNAL_RETURN: [u32; 2] = [0xd280_1168, 0xd400_0001];
const FIELD_BITS: u32 = 22;

/// A word of the stack without the signature that a return address may have.
#[inline(always)]
pub fn strip_signature(word: usize) -> usize {
    word & usize::MAX >> 16
}

/// How to find the caller's stack pointer.
#[derive(Clone, Copy)]
enum Base {
    /// There is no caller, or no way to find it.
    End,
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
#[derive(Clone, Copy)]
pub struct Step(pub u64);

impl Step {
    pub const END: Self = Self::new(Base::End, 0, 0, 0);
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

    /// The step for `address`, within the function of `entry`.
    pub fn of(entry: &Entry<'_>, address: usize) -> Option<Self> {
        let mut context = UnwindContext::new();
        let row = entry
            .description
            .unwind_info_for_address(&entry.section, &entry.bases, &mut context, address as u64)
            .ok()?;
        let words = |bytes: i64| u64::try_from(bytes / 8).ok().filter(|words| words >> FIELD_BITS == 0);
        let saved = |register| match row.register(register) {
            None | Some(RegisterRule::SameValue) => Some(0),
            Some(RegisterRule::Offset(offset)) => words(-offset),
            _ => None,
        };
        let link = saved(entry.description.cie().return_address_register())?;
        let frame = saved(AArch64::X29)?;
        let (base, offset) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register: AArch64::SP, offset } => (Base::Stack, words(offset)?),
            CfaRule::RegisterAndOffset { register: AArch64::X29, offset } => (Base::Frame, words(offset)?),
            // A frame with scalable vectors in it. Those lie below the frame record, which `x29` points to.
            CfaRule::Expression(_) if frame != 0 => (Base::Frame, frame),
            _ => return None,
        };
        Some(Self::new(base, offset, link, if frame == 0 { 0 } else { i8::try_from(link as i64 - frame as i64).ok()? }))
    }
}

/// A frame of a stack that is being unwound.
#[derive(Clone, Copy)]
pub struct Frame {
    /// An address within the instruction that the frame is at.
    pub address: usize,
    sp: usize,
    /// Where `x29` is. It is read only if a step needs it: elsewhere it holds data, which would make
    /// equal stacks look different.
    x29_slot: usize,
    /// Whether `x30` is in the word after that. It is only in a frame that has not made a call.
    has_link: bool,
}

impl Frame {
    pub fn of(registers: Registers) -> Self {
        let Registers { return_address, stack_pointer, frame_pointer_slot } = registers;
        Self {
            address: return_address.wrapping_sub(1),
            sp: stack_pointer,
            x29_slot: frame_pointer_slot,
            has_link: true,
        }
    }

    /// Where a signal has come.
    pub fn interrupted(context: &libc::ucontext_t) -> Self {
        let machine = &context.uc_mcontext;
        Self {
            address: machine.pc as usize,
            sp: machine.sp as usize,
            x29_slot: &raw const machine.regs[29] as usize,
            has_link: true,
        }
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
        let sp = if base == Base::Stack as u8 {
            self.sp.wrapping_add(offset)
        } else if base == Base::Frame as u8 {
            read(self.x29_slot)?.wrapping_add(offset)
        } else if base == Base::Signal as u8 {
            let x29_slot = self.sp.wrapping_add(SIGNAL_X29);
            return Some(Self { address: read(x29_slot + 24)?, sp: read(x29_slot + 16)?, x29_slot, has_link: true });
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
        Some(Self { address, sp, x29_slot, has_link: false })
    }
}
