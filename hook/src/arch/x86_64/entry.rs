//! The code between a stub and its handler, and the frames that it builds.

use std::arch::naked_asm;
use std::cell::Cell;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Acquire;

use crate::listener::personality;
use crate::{Listener, Preserve, Registers, SyscallHook, SyscallSet};

/// The call in [`forward`] returns within this many bytes of its start.
pub const FORWARD_BYTES: usize = 48;

/// A call that a listener has caught.
#[derive(Clone)]
#[repr(C)]
pub struct Call {
    /// The arguments that came in registers.
    pub arguments: [usize; 6],
    rax: usize,
    pub(crate) frame_pointer: usize,
    pub(crate) listener: &'static Listener,
    pub(crate) return_address: Cell<usize>,
}

impl Call {
    /// What the function has returned, for the listener of a [`Thunk`](crate::Thunk).
    #[inline(always)]
    pub fn result(&self) -> usize {
        self.rax
    }

    /// The integer register that has this rank among those that carry arguments.
    #[inline(always)]
    pub fn integer_register(&self, rank: usize) -> Option<usize> {
        self.arguments.get(rank).copied()
    }

    /// The low half of one of the first eight vector registers.
    ///
    /// # Safety
    ///
    /// The caller must be a handler, and not a fast path, of a hook that preserves more than [`Preserve::Convention`].
    pub unsafe fn float_register(&self, rank: usize) -> u64 {
        let saved = ((std::ptr::from_ref(self) as usize - 16) & !15) - 256;
        // SAFETY: `call_handler_preserving` has saved the registers there, below two pushed words.
        unsafe { *((saved + 16 * (rank % 8)) as *const u64) }
    }

    /// Whether the caller named `function` itself, and did not go through a slot or a pointer.
    ///
    /// # Safety
    ///
    /// The code before the return address must be readable.
    #[inline(always)]
    pub unsafe fn is_direct(&self, function: usize) -> bool {
        let after = self.return_address.get();
        // SAFETY: the five bytes before the return address are readable, as the caller has promised.
        let [opcode, distance @ ..] = unsafe { *((after - 5) as *const [u8; 5]) };
        opcode == 0xe8 && after.wrapping_add_signed(i32::from_le_bytes(distance) as isize) == function
    }

    /// The seventh argument, or whatever lies in its place.
    pub fn seventh(&self) -> usize {
        // SAFETY: stack arguments start at the caller's stack pointer, and the caller's frame is readable.
        unsafe { *(self.caller().stack_pointer as *const usize) }
    }

    /// The structure of more than two words that was passed by value as argument `place`, and the index in
    /// `arguments` of the argument after it.
    pub fn by_value<const WORDS: usize>(&self, place: usize) -> ([usize; WORDS], usize) {
        // SAFETY: stack arguments start at the caller's stack pointer, and the caller's frame is readable.
        (unsafe { *(self.caller().stack_pointer as *const _) }, place)
    }

    /// Makes a call that has a structure of more than two words among its arguments.
    ///
    /// # Safety
    ///
    /// As for [`Call::forward`].
    pub unsafe fn forward_with_stack<const WORDS: usize>(&self) -> usize {
        #[repr(C)]
        struct Structure<const WORDS: usize>([usize; WORDS]);
        type Function<T> = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, T) -> usize;
        let [a, b, c, d, e, f] = self.arguments;
        let (words, _) = self.by_value(0);
        let structure = Structure::<WORDS>(words);
        // SAFETY: `next` is code with the function's signature, which ignores arguments that it lacks.
        unsafe {
            std::mem::transmute::<usize, Function<_>>(self.listener.next.load(Acquire))(a, b, c, d, e, f, structure)
        }
    }

    /// Makes a call that has up to seven arguments, with these as the first six.
    ///
    /// # Safety
    ///
    /// Whatever the function requires must hold for these arguments.
    pub unsafe fn forward_seven(&self, [a, b, c, d, e, f]: [usize; 6]) -> usize {
        type Seven = unsafe extern "C-unwind" fn(usize, ...) -> usize;
        // SAFETY: `next` is code with the function's signature, which ignores arguments that it lacks.
        unsafe {
            std::mem::transmute::<usize, Seven>(self.listener.next.load(Acquire))(a, b, c, d, e, f, self.seventh())
        }
    }
}

/// A system call that a [`SyscallHook`] has caught.
#[repr(C)]
pub struct SystemCall {
    rax: usize,
    /// The six argument registers.
    pub arguments: [usize; 6],
    rbp: usize,
    /// The return address into the stub.
    stub: usize,
    resume_address: usize,
}

impl SystemCall {
    /// The number of the system call. Like the kernel, this ignores the upper half of the register.
    pub fn number(&self) -> i64 {
        (self.rax as u32).into()
    }

    /// Where the system call was made.
    pub fn site(&self) -> Registers {
        let stack_pointer = std::ptr::from_ref(self) as usize + size_of::<Self>() + 128;
        Registers {
            return_address: self.resume_address,
            stack_pointer,
            frame_pointer_slot: &raw const self.rbp as usize,
        }
    }

    /// Sets the result of the system call. Returns true, for the handler to return.
    pub fn finish(&mut self, result: isize) -> bool {
        self.rax = result as usize;
        true
    }
}

macro_rules! each_xmm {
    ($before:literal, $after:literal) => {
        concat!(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n movaps ", $before, ", ", $after, "\n .endr")
    };
}

/// Saves `rbp` and the named registers, with unwind rules for a caller whose stack pointer is `$cfa` up.
macro_rules! push_frame {
    ($cfa:literal, $registers:literal) => {
        concat!(
            "push rbp\n .cfi_adjust_cfa_offset 8\n .cfi_offset rbp, -8 - ",
            $cfa,
            "\n",
            ".irp r, ",
            $registers,
            "\n push \\r\n .cfi_adjust_cfa_offset 8\n .endr"
        )
    };
}

/// Builds a [`Call`], runs its fast path or else its handler, and restores every register but `rax` and `rbp`. Their saved values
/// are then at the top of the stack.
macro_rules! call_handler_preserving {
    () => {
        concat!(
            ".cfi_def_cfa_offset 16\n",
            push_frame!(16, "rax, r9, r8, rcx, rdx, rsi, rdi"),
            "\n mov rbp, rsp\n .cfi_def_cfa_register rbp\n",
            "push r10\n push r11\n and rsp, -16\n",
            "mov rax, [rbp + {listener}]\n mov rax, [rax + {fast_path}]\n test rax, rax\n jz 3f\n",
            "mov rdi, rbp\n call rax\n test edx, edx\n jnz 4f\n",
            "3: sub rsp, 256\n",
            each_xmm!("[rsp + 16 * \\n]", "xmm\\n"),
            "\n mov rdi, rbp\n mov rax, [rbp + {listener}]\n call [rax + {handler}]\n",
            each_xmm!("xmm\\n", "[rsp + 16 * \\n]"),
            "\n 4: lea rsp, [rbp - 16]\n",
            ".irp r, r11, r10, rdi, rsi, rdx, rcx, r8, r9\n pop \\r\n .endr"
        )
    };
}

/// The entry code that a stub jumps to.
pub fn entry_for(preserve: Preserve) -> usize {
    let entry = match preserve {
        Preserve::Convention => enter,
        Preserve::Everything => enter_preserving,
        Preserve::Frame => enter_ahead,
    };
    entry as usize
}

/// Stubs that are compiled in, for a process that may not make executable memory: each takes its listener and entry from a row of `code::FIXED_STUB_ROWS`.
#[unsafe(naked)]
pub unsafe extern "C" fn fixed_stubs() {
    naked_asm!(
        ".set .Lrow, 0",
        ".rept {count}",
        "push qword ptr [rip + {rows} + 16 * .Lrow]",
        "jmp qword ptr [rip + {rows} + 16 * .Lrow + 8]",
        ".set .Lrow, .Lrow + 1",
        ".endr",
        count = const crate::code::FIXED_STUBS,
        rows = sym crate::code::FIXED_STUB_ROWS,
    )
}

/// Entered from a stub that has pushed its [`Listener`].
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn enter() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_personality 0x1b, {personality}",
        ".cfi_def_cfa_offset 16",
        push_frame!(16, "rax, r9, r8, rcx, rdx, rsi, rdi"),
        "mov rdi, rsp",
        "mov rax, [rsp + {listener}]",
        "call [rax + {handler}]",
        "add rsp, {listener} + 8",
        ".cfi_def_cfa_offset 8",
        ".cfi_restore rbp",
        "ret",
        ".cfi_endproc",
        personality = sym personality,
        listener = const offset_of!(Call, listener),
        handler = const offset_of!(Listener, handler),
    )
}

/// Like [`enter`], for callers that may keep a value in any register and leave the stack unaligned.
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn enter_preserving() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_personality 0x1b, {personality}",
        call_handler_preserving!(),
        "mov rbp, [rsp + 8]",
        ".cfi_def_cfa rsp, 32",
        "add rsp, 24",
        ".cfi_def_cfa_offset 8",
        ".cfi_restore rbp",
        "ret",
        ".cfi_endproc",
        personality = sym personality,
        listener = const offset_of!(Call, listener),
        handler = const offset_of!(Listener, handler),
        fast_path = const offset_of!(Listener, fast_path),
    )
}

/// Like [`enter_preserving`], and then goes on to the function with no frame left: by a jump, or through
/// the thunk that the handler has returned.
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn enter_ahead() {
    naked_asm!(
        ".cfi_startproc",
        call_handler_preserving!(),
        "mov rbp, [rsp + 8]",
        ".cfi_def_cfa rsp, 32",
        ".cfi_restore rbp",
        "mov [rsp + 8], rax",
        "test rax, rax",
        "mov rax, [rsp + 16]",
        "mov rax, [rax + {next}]",
        "mov [rsp + 16], rax",
        "mov rax, [rsp]",
        // The two targets are read from the red zone, which a signal leaves alone.
        "lea rsp, [rsp + 24]",
        ".cfi_def_cfa_offset 8",
        "jnz 2f",
        "jmp [rsp - 8]",
        "2: lea rsp, [rsp + 8]",
        ".cfi_def_cfa_offset 0",
        "jmp [rsp - 24]",
        ".cfi_endproc",
        listener = const offset_of!(Call, listener),
        handler = const offset_of!(Listener, handler),
        fast_path = const offset_of!(Listener, fast_path),
        next = const offset_of!(Listener, next),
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
        "push rbp",
        ".cfi_adjust_cfa_offset 8",
        ".cfi_offset rbp, -16",
        ".irp field, {return_address}, {rbp}\n push qword ptr [rdi + \\field]\n .cfi_adjust_cfa_offset 8\n .endr",
        "mov rbp, rsp",
        "mov r11, [rdi + {listener}]",
        "mov rsi, [rdi + 8]",
        "mov rdx, [rdi + 16]",
        "mov rcx, [rdi + 24]",
        "mov r8, [rdi + 32]",
        "mov r9, [rdi + 40]",
        "mov rax, [rdi + 48]",
        "mov rdi, [rdi]",
        "call [r11 + {next}]",
        "mov rbp, [rsp + 16]",
        "add rsp, 24",
        ".cfi_def_cfa_offset 8",
        ".cfi_restore rbp",
        "ret",
        ".cfi_endproc",
        return_address = const offset_of!(Call, return_address),
        rbp = const offset_of!(Call, frame_pointer),
        listener = const offset_of!(Call, listener),
        next = const offset_of!(Listener, next),
    )
}

/// Called from a site's stub with the [`SyscallHook`] in `r11`. Leaves `rcx` zero if the call has been made.
///
/// Its unwind rules skip the stub, which has none, and lead straight to the site.
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn enter_site() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_def_cfa_offset 144",
        ".cfi_offset rip, -136",
        "mov ecx, eax",
        "cmp ecx, {limit}",
        "jae 2f",
        "shr ecx, 6",
        "mov rcx, [r11 + rcx * 8]",
        "bt rcx, rax",
        "jc 3f",
        "2: mov ecx, 1",
        "ret",
        "3:",
        push_frame!(144, "r9, r8, r10, rdx, rsi, rdi, rax"),
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "and rsp, -16",
        "sub rsp, 256",
        each_xmm!("[rsp + 16 * \\n]", "xmm\\n"),
        "mov rdi, rbp",
        "call [r11 + {handler}]",
        each_xmm!("xmm\\n", "[rsp + 16 * \\n]"),
        "movzx ecx, al",
        "xor ecx, 1",
        "mov rsp, rbp",
        ".irp r, rax, rdi, rsi, rdx, r10, r8, r9, rbp\n pop \\r\n .endr",
        ".cfi_def_cfa rsp, 144",
        ".cfi_restore rbp",
        "ret",
        ".cfi_endproc",
        limit = const SyscallSet::LIMIT,
        handler = const offset_of!(SyscallHook, handler),
    )
}
