//! x86-64.

use std::arch::x86_64::__cpuid_count;
use std::io;

use gimli::{Register, X86_64};

use super::{KEEP_SIGNAL_STACK, SignalFrame, SystemCall, put};
use crate::attach::process::Asleep;
use crate::attach::ptrace::{NT_PRSTATUS, Thread};

/// A function may keep data this far below its stack pointer.
pub const RED_ZONE_BYTES: u64 = 128;
/// `mov rax, 15; syscall`, as libc has it for signal handlers to return to.
pub const RESTORER: &[u8] = &[0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
/// A restorer that first puts a function's result where [`Registers::result`] finds it: `mov rdi, rax`.
pub const RESULT_RESTORER: &[u8] = &[0x48, 0x89, 0xc7, 0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
/// The calls that make a process or a thread.
pub const FORKS: &[i64] = &[libc::SYS_clone, libc::SYS_clone3, libc::SYS_fork, libc::SYS_vfork];
/// The calls that only this architecture has, and that fail after any signal handler.
pub(super) const OLD_WAITS: &[i64] = &[libc::SYS_pause, libc::SYS_poll, libc::SYS_select, libc::SYS_epoll_wait];
/// The sets of registers that may have a pointer. A CPU may lack the last.
pub const REGISTER_SETS: [usize; 3] = [NT_PRSTATUS, NT_PRFPREG, NT_X86_XSTATE];
pub const STACK_POINTER: Register = X86_64::RSP;
pub const FRAME_POINTER: Register = X86_64::RBP;
pub const RETURN_ADDRESS: Register = X86_64::RA;
pub const UNWIND_VENDOR: gimli::Vendor = gimli::Vendor::Default;

const SYSCALL_BYTES: u64 = 2;
/// The kernel's own results for a call that is to be made again.
const ERESTARTSYS: i64 = 512;
const ERESTARTNOHAND: i64 = 514;
const ERESTART_RESTARTBLOCK: i64 = 516;

const NT_PRFPREG: usize = 2;
const NT_X86_XSTATE: usize = 0x202;
/// Offsets in an `xsave` area: the bytes that are left to software, and the set of components that are in use.
const SOFTWARE_BYTES: usize = 464;
const XSTATE_BV: usize = 512;
const XSAVE_HEADER_END: usize = 576;
const FP_XSTATE_MAGIC1: u64 = 0x4650_5853;
const FP_XSTATE_MAGIC2: u64 = 0x4650_5845;
/// AMX's tiles, for which a thread's frames have room only once it has used them.
const TILE_DATA: u64 = 1 << 18;
/// The return address, a `ucontext` and a `siginfo`.
const FRAME_BYTES: usize = 8 + 304 + 128;
const USER_CODE_SEGMENT: u64 = 0x33;

/// If the word at `index` is the program counter in a signal frame, the stack pointer that is saved with it.
pub fn saved_stack_pointer(words: &[u64], index: usize) -> Option<u64> {
    (words.get(index + 2)? & 0xffff == USER_CODE_SEGMENT).then_some(*words.get(index.checked_sub(1)?)?)
}

/// Removes pointer authentication from a return address. This architecture has none.
pub fn strip_signature(address: u64) -> u64 {
    address
}

/// The size of an `xsave` area for these components.
fn xsave_bytes(components: u64) -> usize {
    let places = (2..64).filter(|index| components >> index & 1 == 1).map(|index| __cpuid_count(0xd, index));
    places.map(|place| (place.ebx + place.eax) as usize).fold(XSAVE_HEADER_END, usize::max)
}

/// The floating-point and vector registers, as a signal frame has them.
pub struct VectorState(Vec<u8>);

impl VectorState {
    /// `None` if no frame can hold them.
    pub fn of(thread: &Thread) -> io::Result<Option<Self>> {
        let mut area = match thread.register_set(NT_X86_XSTATE, 64 << 10) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {
                let mut legacy = thread.register_set(NT_PRFPREG, XSTATE_BV)?;
                legacy[SOFTWARE_BYTES..].fill(0);
                return Ok(Some(Self(legacy)));
            }
            area => area?,
        };
        let words: &[[u8; 8]] = area.as_chunks().0;
        let [enabled, in_use] = [SOFTWARE_BYTES, XSTATE_BV].map(|offset| u64::from_ne_bytes(words[offset / 8]));
        let components = enabled & (!TILE_DATA | in_use);
        let size = xsave_bytes(components);
        // The kernel restores only the SSE registers, silently, unless it finds both marks. Some versions look for the
        // second at the end of the thread's own area, which has the tiles if it has ever used them.
        let ends = [size, area.len()];
        area.resize(size.max(area.len()) + 8, 0);
        area[SOFTWARE_BYTES..XSTATE_BV].fill(0);
        put(&mut area, SOFTWARE_BYTES, &[FP_XSTATE_MAGIC1 | (size as u64 + 4) << 32, components, size as u64]);
        ends.into_iter().for_each(|end| put(&mut area, end, &[FP_XSTATE_MAGIC2]));
        Ok(Some(Self(area)))
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Registers(libc::user_regs_struct);

impl Registers {
    /// Whether a system call's result takes the place of its first argument.
    pub const LOSE_FIRST_ARGUMENT: bool = false;

    pub fn program_counter(&self) -> u64 {
        self.0.rip
    }

    pub fn set_program_counter(&mut self, address: u64) {
        self.0.rip = address;
    }

    pub fn stack_pointer(&self) -> u64 {
        self.0.rsp
    }

    pub fn frame_pointer(&self) -> u64 {
        self.0.rbp
    }

    /// The return address, where a register holds it.
    pub fn link(&self) -> Option<u64> {
        None
    }

    pub fn thread_pointer(&self, _: &Thread) -> io::Result<u64> {
        Ok(self.0.fs_base)
    }

    /// A function's result, when its thread enters `rt_sigreturn` from the [`RESULT_RESTORER`].
    pub fn result(&self) -> u64 {
        self.0.rdi
    }

    /// A system call's result, when its thread leaves it.
    pub fn system_call_result(&self) -> u64 {
        self.0.rax
    }

    /// Whether a thread that has stopped at a system call is entering the `rt_sigreturn` for the frame at `address`.
    pub fn is_returning_through(&self, address: u64) -> bool {
        self.0.orig_rax == libc::SYS_rt_sigreturn as u64 && self.0.rsp == address + 8
    }

    pub fn system_call(&self, _: Option<Asleep>) -> Option<SystemCall> {
        let number = Some(self.0.orig_rax as i32).filter(|&number| number >= 0)?.into();
        let is_blocked = (ERESTARTSYS..=ERESTART_RESTARTBLOCK).contains(&(self.0.rax as i64).wrapping_neg());
        Some(SystemCall { number, second_argument: self.0.rsi, is_blocked })
    }

    /// A stop makes `epoll_wait` and a few others fail with `EINTR`. This has the kernel make such a call again, unless a
    /// signal handler runs first. Returns whether it has changed anything.
    pub fn restart_if_cut_short(&mut self, _: Option<Asleep>, _has_signal_pending: impl FnOnce() -> bool) -> bool {
        // `close` has closed the descriptor even if it fails.
        let can_repeat = self.system_call(None).is_some_and(|call| call.number != libc::SYS_close);
        let is_cut_short = can_repeat && self.0.rax as i64 == -i64::from(libc::EINTR);
        if is_cut_short {
            self.0.rax = -ERESTARTNOHAND as u64;
        }
        is_cut_short
    }

    /// The last call with a timeout whose number `code` loads.
    pub fn timed_wait_in(code: &[u8]) -> Option<i64> {
        let loaded = code.array_windows().rev().find_map(|bytes| match *bytes {
            [0xb8, low, high, 0, 0] => Some(u16::from_le_bytes([low, high]).into()),
            _ => None,
        });
        loaded.filter(|number| {
            [libc::SYS_nanosleep, libc::SYS_clock_nanosleep, libc::SYS_poll, libc::SYS_futex].contains(number)
        })
    }

    /// The registers with which the thread makes its blocked `call` again.
    pub fn repeating(mut self, call: SystemCall) -> Self {
        self.0.rip -= SYSCALL_BYTES;
        self.0.rax = call.number as u64;
        self
    }

    /// The words of a signal frame, by their offsets, that have the call which these registers repeat fail with `EINTR`.
    pub fn failure_in_frame(&self) -> [(u32, u64); 2] {
        const RAX: u32 = 19 * 8;
        const RIP: u32 = 22 * 8;
        [(RAX, -libc::EINTR as u64), (RIP, self.0.rip + SYSCALL_BYTES)]
    }

    /// Lays out a frame just below `top`, for a function to return through `restorer` to this state.
    pub fn signal_frame(&self, vectors: &VectorState, mask: u64, top: u64, restorer: u64) -> SignalFrame {
        /// `UC_FP_XSTATE`, `UC_SIGCONTEXT_SS` and `UC_STRICT_RESTORE_SS`.
        const FLAGS: u64 = 7;
        let Self(all) = self;
        let vectors_address = top.saturating_sub(vectors.0.len() as u64) & !63;
        // A function starts with its stack pointer eight bytes off a multiple of 16.
        let address = (vectors_address.saturating_sub(FRAME_BYTES as u64) & !15).saturating_sub(8);
        let mut bytes = vec![0; (vectors_address - address) as usize];
        let words = [
            &[restorer, FLAGS, 0, 0, KEEP_SIGNAL_STACK, 0][..],
            &[all.r8, all.r9, all.r10, all.r11, all.r12, all.r13, all.r14, all.r15],
            &[all.rdi, all.rsi, all.rbp, all.rbx, all.rdx, all.rax, all.rcx, all.rsp, all.rip, all.eflags],
            &[all.cs | all.ss << 48, 0, 0, 0, 0, vectors_address],
            &[0; 8],
            &[mask],
        ];
        bytes.resize(bytes.len().max(FRAME_BYTES), 0);
        put(&mut bytes, 0, &words.concat());
        bytes.extend(&vectors.0);
        SignalFrame { address, bytes }
    }

    /// The registers with which the thread calls `function` from `frame`, whose restorer it is given again.
    pub fn calling(mut self, function: u64, arguments: [u64; 6], frame: &SignalFrame, _restorer: u64) -> Self {
        const DIRECTION_FLAG: u64 = 1 << 10;
        let all = &mut self.0;
        [all.rdi, all.rsi, all.rdx, all.rcx, all.r8, all.r9] = arguments;
        all.rip = function;
        all.rsp = frame.address;
        all.rax = 0;
        // The kernel must not restart the call that the thread was in.
        all.orig_rax = u64::MAX;
        all.eflags &= !DIRECTION_FLAG;
        self
    }
}
