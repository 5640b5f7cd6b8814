//! The code between a stub and its handler, and the frames that it builds.

use std::arch::naked_asm;
use std::cell::Cell;
use std::mem::offset_of;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::thunk::{HALF_BYTES, THUNK_RETURN_OFFSET};
use crate::listener::personality;
use crate::{Listener, Preserve, Registers, SyscallHook, SyscallSet};

/// The call in [`forward`] returns within this many bytes of its start.
pub const FORWARD_BYTES: usize = 64;
/// Whether there are scalable vectors, whose upper parts a store to a 128-bit register would clear.
static HAS_SVE: AtomicBool = AtomicBool::new(false);

/// A call that a listener has caught.
#[derive(Clone)]
#[repr(C)]
pub struct Call {
    /// The first arguments, which came in registers.
    pub arguments: [usize; 6],
    /// `x6` to `x8`.
    more: [usize; 3],
    pub(crate) listener: &'static Listener,
    pub(crate) frame_pointer: usize,
    pub(crate) return_address: Cell<usize>,
}

impl Call {
    /// What the function has returned, for the listener of a [`Thunk`](crate::Thunk).
    #[inline(always)]
    pub fn result(&self) -> usize {
        self.arguments[0]
    }

    /// The integer register that has this rank among those that carry arguments.
    #[inline(always)]
    pub fn integer_register(&self, rank: usize) -> Option<usize> {
        self.arguments.get(rank).or_else(|| self.more[..2].get(rank - 6)).copied()
    }

    /// The low 64 bits of one of the first eight vector registers.
    ///
    /// # Safety
    ///
    /// The caller must be a handler, and not a fast path, of a hook that preserves more than [`Preserve::Convention`].
    pub unsafe fn float_register(&self, rank: usize) -> u64 {
        let mut vector_bytes: usize = 16;
        if HAS_SVE.load(Relaxed) {
            // SAFETY: the CPU has the instruction, which only tells the length of a vector.
            unsafe {
                std::arch::asm!(".arch_extension sve", "rdvl {}, 1", out(reg) vector_bytes, options(nomem, nostack))
            };
        }
        let saved = std::ptr::from_ref(self) as usize - 64 - 32 * vector_bytes;
        // SAFETY: `call_preserving` has saved the 32 vector registers there, below eight general ones.
        unsafe { *((saved + vector_bytes * (rank % 8)) as *const u64) }
    }

    /// Whether the caller named `function` itself, and did not go through a slot or a pointer.
    ///
    /// # Safety
    ///
    /// The code before the return address must be readable.
    #[inline(always)]
    pub unsafe fn is_direct(&self, function: usize) -> bool {
        let address = self.return_address.get() - 4;
        // SAFETY: the instruction before the return address is readable, as the caller has promised.
        super::instruction::Instruction { address, word: unsafe { *(address as *const u32) } }.kind()
            == super::instruction::Kind::Call(function)
    }

    /// The seventh argument, or whatever lies in its place.
    pub fn seventh(&self) -> usize {
        self.more[0]
    }

    /// The structure of more than two words that was passed by value as argument `place`, and the index in
    /// `arguments` of the argument after it.
    pub fn by_value<const WORDS: usize>(&self, place: usize) -> ([usize; WORDS], usize) {
        // SAFETY: such a structure is passed as a pointer to the caller's copy.
        (unsafe { *(self.arguments[place] as *const _) }, place + 1)
    }

    /// Makes a call that has a structure of more than two words among its arguments.
    ///
    /// # Safety
    ///
    /// As for [`Call::forward`].
    pub unsafe fn forward_with_stack<const WORDS: usize>(&self) -> usize {
        // SAFETY: all of the function's arguments are in registers, which `forward` passes on.
        unsafe { self.forward() }
    }

    /// Makes a call that has up to seven arguments, with these as the first six.
    ///
    /// # Safety
    ///
    /// Whatever the function requires must hold for these arguments.
    pub unsafe fn forward_seven(&self, arguments: [usize; 6]) -> usize {
        // SAFETY: all of the function's arguments are in registers, which `forward` passes on.
        unsafe { self.forward_with(arguments) }
    }
}

/// A system call that a [`SyscallHook`] has caught.
#[repr(C)]
pub struct SystemCall {
    /// The six argument registers.
    pub arguments: [usize; 6],
    /// `x6` to `x8`.
    more: [usize; 3],
    flags: usize,
    frame_pointer: usize,
    /// The site's `x30`, for unwinding a function that has not saved it.
    link: usize,
    /// The return address into the stub, and padding.
    stub: [usize; 2],
    /// What the stub has saved: `x16`, `x17` and `x30`.
    saved: [usize; 3],
    resume_address: usize,
}

impl SystemCall {
    /// The number of the system call. Like the kernel, this ignores the upper half of the register.
    pub fn number(&self) -> i64 {
        (self.more[2] as u32).into()
    }

    /// Where the system call was made.
    pub fn site(&self) -> Registers {
        let stack_pointer = std::ptr::from_ref(self) as usize + size_of::<Self>();
        Registers {
            return_address: self.resume_address,
            stack_pointer,
            frame_pointer_slot: &raw const self.frame_pointer as usize,
        }
    }

    /// Sets the result of the system call. Returns true, for the handler to return.
    pub fn finish(&mut self, result: isize) -> bool {
        self.arguments[0] = result as usize;
        true
    }
}

/// Stores or loads `x0` to `x7` at the top of the stack.
macro_rules! arguments {
    ($pair:literal) => {
        concat!(
            $pair,
            " x0, x1, [sp]\n",
            $pair,
            " x2, x3, [sp, 16]\n",
            $pair,
            " x4, x5, [sp, 32]\n",
            $pair,
            " x6, x7, [sp, 48]\n"
        )
    };
}

/// Stores or loads the other registers that a handler may change, below the frame that `x29` points into. It uses `x17`.
macro_rules! others {
    ($one:literal, $pair:literal) => {
        concat!(
            $pair,
            " x9, x10, [x29, -96]\n",
            $pair,
            " x11, x12, [x29, -112]\n",
            $pair,
            " x13, x14, [x29, -128]\n",
            $pair,
            " x15, x18, [x29, -144]\n",
            "adrp x17, {has_sve}\n ldrb w17, [x17, :lo12:{has_sve}]\n cbnz w17, 7f\n",
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n",
            $one,
            " q\\n, [sp, 16 * \\n]\n .endr\n b 8f\n 7:\n",
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n",
            $one,
            " z\\n, [sp, 2 + \\n, mul vl]\n .endr\n",
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n",
            $one,
            " p\\n, [sp, \\n, mul vl]\n .endr\n 8:\n"
        )
    };
}

/// Runs the handler at `[x16 + handler]` on the frame at the top of the stack, with all registers saved. Its result is left in `x16`.
macro_rules! call_preserving {
    () => {
        concat!(
            ".arch_extension sve\n mov x0, sp\n sub sp, sp, 64\n",
            "adrp x17, {has_sve}\n ldrb w17, [x17, :lo12:{has_sve}]\n cbnz w17, 5f\n sub sp, sp, 512\n b 6f\n",
            "5: addvl sp, sp, -32\n addvl sp, sp, -2\n 6:\n",
            others!("str", "stp"),
            "ldr x17, [x16, {handler}]\n blr x17\n mov x16, x0\n",
            others!("ldr", "ldp"),
            "sub sp, x29, 80\n",
            arguments!("ldp"),
            "ldr x8, [sp, 64]\n"
        )
    };
}

/// Builds a [`Call`] for the listener in `x16`.
macro_rules! push_call {
    () => {
        concat!(
            "bti c\n sub sp, sp, 96\n .cfi_def_cfa_offset 96\n",
            arguments!("stp"),
            "stp x8, x16, [sp, 64]\n stp x29, x30, [sp, 80]\n .cfi_offset x29, -16\n .cfi_offset x30, -8\n add x29, sp, 80\n .cfi_def_cfa x29, 16\n"
        )
    };
}

macro_rules! pop_call {
    () => {
        ".cfi_def_cfa sp, 96\n ldp x29, x30, [sp, 80]\n .cfi_restore x29\n .cfi_restore x30\n add sp, sp, 96\n .cfi_def_cfa_offset 0"
    };
}

fn detect_sve() {
    const HWCAP_SVE: u64 = 1 << 22;
    // SAFETY: `getauxval` only reads what the kernel passed to the process.
    HAS_SVE.store(unsafe { libc::getauxval(libc::AT_HWCAP) } & HWCAP_SVE != 0, Relaxed);
}

/// The entry code that a stub jumps to, with its [`Listener`] in `x16`.
pub fn entry_for(preserve: Preserve) -> usize {
    detect_sve();
    let entry = match preserve {
        Preserve::Convention => enter,
        Preserve::Everything => enter_preserving,
        Preserve::Frame => enter_ahead,
    };
    entry as usize
}

/// What a site's stub calls.
pub fn site_entry() -> usize {
    detect_sve();
    enter_site as *const () as usize
}

/// Stubs that are compiled in, for a process that may not make executable memory: each takes its listener and entry from a row of `code::FIXED_STUB_ROWS`.
#[unsafe(naked)]
pub unsafe extern "C" fn fixed_stubs() {
    naked_asm!(
        ".set .Lrow, 0",
        ".rept {count}",
        "bti c",
        "adrp x17, {rows} + 16 * .Lrow",
        "add x17, x17, :lo12:{rows} + 16 * .Lrow",
        "ldp x16, x17, [x17]",
        "br x17",
        "nop; nop; nop",
        ".set .Lrow, .Lrow + 1",
        ".endr",
        count = const crate::code::FIXED_STUBS,
        rows = sym crate::code::FIXED_STUB_ROWS,
    )
}

#[unsafe(naked)]
unsafe extern "C-unwind" fn enter() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_personality 0x1b, {personality}",
        push_call!(),
        "mov x0, sp",
        "ldr x17, [x16, {handler}]",
        "blr x17",
        pop_call!(),
        "ret",
        ".cfi_endproc",
        personality = sym personality,
        handler = const offset_of!(Listener, handler),
    )
}

/// Like [`enter`], for callers that may keep a value in any register.
#[unsafe(naked)]
unsafe extern "C-unwind" fn enter_preserving() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_personality 0x1b, {personality}",
        push_call!(),
        call_preserving!(),
        "mov x0, x16",
        pop_call!(),
        "ret",
        ".cfi_endproc",
        personality = sym personality,
        handler = const offset_of!(Listener, handler),
        has_sve = sym HAS_SVE,
    )
}

/// Where a thunk goes when its function has returned.
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn enter_returning() {
    naked_asm!(
        ".cfi_startproc",
        "add x17, x30, {half}",
        "sub x17, x17, {offset}",
        "ldp x30, x16, [x17]",
        "b {enter}",
        ".cfi_endproc",
        half = const HALF_BYTES,
        offset = const THUNK_RETURN_OFFSET,
        enter = sym enter_preserving,
    )
}

/// Like [`enter_preserving`], and then goes on to the function with no frame left: by a jump, or through
/// the thunk that the handler has returned.
#[unsafe(naked)]
unsafe extern "C-unwind" fn enter_ahead() {
    naked_asm!(
        ".cfi_startproc",
        push_call!(),
        call_preserving!(),
        "cmp x16, 0",
        "b.eq 2f",
        "add x16, x16, 8",
        "str x16, [sp, {return_address}]",
        "2:",
        "ldr x16, [sp, {listener}]",
        "ldr x17, [x16, {next}]",
        "ldr x16, [x16, {slot}]",
        pop_call!(),
        "b.ne 3f",
        "br x17",
        "3: br x30",
        ".cfi_endproc",
        listener = const offset_of!(Call, listener),
        handler = const offset_of!(Listener, handler),
        next = const offset_of!(Listener, next),
        slot = const offset_of!(Listener, slot),
        return_address = const offset_of!(Call, return_address),
        has_sve = sym HAS_SVE,
    )
}

/// Calls what follows the call's listener, with the registers that the call came with.
///
/// Its frame links to the caller's, for a function that walks frame pointers as sanitizers do.
///
/// # Safety
///
/// As for [`Call::forward`].
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn forward(call: &Call) -> usize {
    naked_asm!(
        ".cfi_startproc",
        "ldp x16, x17, [x0, {frame_pointer}]",
        "stp x16, x17, [sp, -32]!",
        ".cfi_def_cfa_offset 32",
        "stp x29, x30, [sp, 16]",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov x29, sp",
        "ldp x8, x16, [x0, 64]",
        "ldp x6, x7, [x0, 48]",
        "ldp x4, x5, [x0, 32]",
        "ldp x2, x3, [x0, 16]",
        "ldp x0, x1, [x0]",
        "ldr x17, [x16, {next}]",
        "ldr x16, [x16, {slot}]",
        "blr x17",
        "ldp x29, x30, [sp, 16]",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "add sp, sp, 32",
        ".cfi_def_cfa_offset 0",
        "ret",
        ".cfi_endproc",
        frame_pointer = const offset_of!(Call, frame_pointer),
        slot = const offset_of!(Listener, slot),
        next = const offset_of!(Listener, next),
    )
}

/// Called from a site's stub with the [`SyscallHook`] in `x16`. Leaves `x16` zero if the call is still to be made.
///
/// Its unwind rules skip the stub, which has none, and lead straight to the site.
#[unsafe(naked)]
unsafe extern "C-unwind" fn enter_site() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_return_column x16",
        ".cfi_def_cfa_offset 32",
        ".cfi_offset x16, -8",
        ".cfi_offset x30, -16",
        "bti c",
        "lsr w17, w8, {limit_bits}",
        "cbnz w17, 2f",
        "lsr w17, w8, 6",
        "ldr x17, [x16, x17, lsl 3]",
        "lsr x17, x17, x8",
        "tbnz x17, 0, 3f",
        "2: mov x16, 0",
        "ret",
        "3: sub sp, sp, 112",
        ".cfi_def_cfa_offset 144",
        arguments!("stp"),
        "mrs x17, nzcv",
        "stp x8, x17, [sp, 64]",
        "ldr x17, [sp, 128]",
        "stp x29, x17, [sp, 80]",
        ".cfi_offset x29, -64",
        "str x30, [sp, 96]",
        "add x29, sp, 80",
        ".cfi_def_cfa x29, 64",
        call_preserving!(),
        "and x16, x16, 1",
        "ldr x17, [sp, 72]",
        "msr nzcv, x17",
        "ldr x30, [sp, 96]",
        ".cfi_def_cfa sp, 144",
        "ldr x29, [sp, 80]",
        ".cfi_restore x29",
        "add sp, sp, 112",
        ".cfi_def_cfa_offset 32",
        "ret",
        ".cfi_endproc",
        limit_bits = const SyscallSet::LIMIT.ilog2(),
        handler = const offset_of!(SyscallHook, handler),
        has_sve = sym HAS_SVE,
    )
}
