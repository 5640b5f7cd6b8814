//! aarch64.
//!
//! Before a thread stops, the kernel has already set its registers up to make a blocked call again, and has forgotten that
//! it was in one. So what it was doing comes from `/proc`, just before the stop.

use std::io;

use gimli::{AArch64, Register};

use super::{KEEP_SIGNAL_STACK, SignalFrame, SystemCall, put};
use crate::attach::process::Asleep;
use crate::attach::ptrace::{NT_PRSTATUS, Thread};

/// A function keeps no data below its stack pointer.
pub const RED_ZONE_BYTES: u64 = 0;
/// `mov x8, 139; svc 0`, as the vDSO has it for signal handlers to return to.
pub const RESTORER: &[u8] = &[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4];
/// A restorer that leaves a function's result where [`Registers::result`] finds it.
pub const RESULT_RESTORER: &[u8] = RESTORER;
/// The calls that make a process or a thread.
pub const FORKS: &[i64] = &[libc::SYS_clone, libc::SYS_clone3];
/// The calls that only this architecture has, and that fail after any signal handler.
pub(super) const OLD_WAITS: &[i64] = &[];
/// The sets of registers that may have a pointer. A CPU may lack the last.
pub const REGISTER_SETS: [usize; 3] = [NT_PRSTATUS, NT_PRFPREG, NT_ARM_SVE];
pub const STACK_POINTER: Register = AArch64::SP;
pub const FRAME_POINTER: Register = AArch64::X29;
pub const RETURN_ADDRESS: Register = AArch64::X30;
pub const UNWIND_VENDOR: gimli::Vendor = gimli::Vendor::AArch64;

const INSTRUCTION_BYTES: u64 = 4;

const NT_PRFPREG: usize = 2;
const NT_ARM_TLS: usize = 0x401;
const NT_ARM_SVE: usize = 0x405;
const NT_ARM_SSVE: usize = 0x40b;
const FPSIMD_MAGIC: u64 = 0x4650_8001;
const SVE_MAGIC: u64 = 0x5356_4501;
/// The 32 vector registers, and then the status and control registers.
const FPSIMD_BYTES: usize = 32 * 16 + 16;
/// The header of the SVE registers has this size both for a tracer and in a frame.
const SVE_HEADER_BYTES: usize = 16;
/// Offsets in a frame, which is a `siginfo` and a `ucontext`.
const SIGNAL_STACK: usize = 128 + 16;
const MASK: usize = 128 + 40;
const GENERAL_REGISTERS: usize = 128 + 176 + 8;
const RECORDS: usize = 128 + 176 + 288;
const RECORDS_BYTES: usize = 4096;

/// If the word at `index` is the program counter in a signal frame, the stack pointer that is saved with it.
pub fn saved_stack_pointer(words: &[u64], index: usize) -> Option<u64> {
    (words.get(index + 3)? & 0xffff_ffff == FPSIMD_MAGIC).then_some(*words.get(index.checked_sub(1)?)?)
}

/// Removes pointer authentication from a return address.
pub fn strip_signature(address: u64) -> u64 {
    address & ((1 << 48) - 1)
}

/// The length of a vector in bytes, and the registers, if a set of SVE's kind is in use.
fn scalable_registers(thread: &Thread, kind: usize) -> Option<(usize, Vec<u8>)> {
    const IS_IN_USE: u8 = 1;
    let mut set = thread.register_set(kind, 16 << 10).ok()?;
    let header: [u8; SVE_HEADER_BYTES] = *set.first_chunk()?;
    let size = u32::from_ne_bytes([header[0], header[1], header[2], header[3]]) as usize;
    let vector_bytes = u16::from_ne_bytes([header[8], header[9]]).into();
    (header[12] & IS_IN_USE != 0 && size > SVE_HEADER_BYTES).then(|| (vector_bytes, set.split_off(SVE_HEADER_BYTES)))
}

/// The floating-point and vector registers, as the records of a signal frame.
pub struct VectorState(Vec<u8>);

impl VectorState {
    /// `None` if a plain frame cannot hold them: in streaming mode, or while vectors of over 512 bits are in use.
    pub fn of(thread: &Thread) -> io::Result<Option<Self>> {
        let fpsimd = thread.register_set(NT_PRFPREG, FPSIMD_BYTES)?;
        let (vectors, status_and_control) = fpsimd.split_at(32 * 16);
        let header = FPSIMD_MAGIC | (FPSIMD_BYTES as u64) << 32;
        let mut records = [&header.to_ne_bytes(), &status_and_control[..8], vectors].concat();
        if let Some((vector_bytes, mut registers)) = scalable_registers(thread, NT_ARM_SVE) {
            // There are 32 vectors, 16 predicates and the first-fault register.
            registers.resize((32 * vector_bytes + 17 * vector_bytes / 8).next_multiple_of(16), 0);
            let header = SVE_MAGIC | ((SVE_HEADER_BYTES + registers.len()) as u64) << 32;
            records.extend([&header.to_ne_bytes(), &(vector_bytes as u64).to_ne_bytes(), &registers[..]].concat());
        }
        // A record of zeros ends the list.
        let fits = records.len() + 16 <= RECORDS_BYTES && scalable_registers(thread, NT_ARM_SSVE).is_none();
        Ok(fits.then_some(Self(records)))
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Registers(libc::user_regs_struct);

impl Registers {
    /// Whether a system call's result takes the place of its first argument.
    pub const LOSE_FIRST_ARGUMENT: bool = true;

    pub fn program_counter(&self) -> u64 {
        self.0.pc
    }

    pub fn set_program_counter(&mut self, address: u64) {
        self.0.pc = address;
    }

    pub fn stack_pointer(&self) -> u64 {
        self.0.sp
    }

    pub fn frame_pointer(&self) -> u64 {
        self.0.regs[29]
    }

    /// The return address, where a register holds it.
    pub fn link(&self) -> Option<u64> {
        Some(self.0.regs[30])
    }

    pub fn thread_pointer(&self, thread: &Thread) -> io::Result<u64> {
        let bytes = thread.register_set(NT_ARM_TLS, 8)?;
        Ok(u64::from_ne_bytes(bytes.try_into().map_err(|_| io::ErrorKind::InvalidData)?))
    }

    /// A function's result, when its thread enters `rt_sigreturn` from the [`RESULT_RESTORER`].
    pub fn result(&self) -> u64 {
        self.0.regs[0]
    }

    /// A system call's result, when its thread leaves it.
    pub fn system_call_result(&self) -> u64 {
        self.0.regs[0]
    }

    /// Whether a thread that has stopped at a system call is entering the `rt_sigreturn` for the frame at `address`.
    pub fn is_returning_through(&self, address: u64) -> bool {
        self.0.regs[8] == libc::SYS_rt_sigreturn as u64 && self.0.sp == address
    }

    /// The call that the thread was asleep in, if it is still there or `back` bytes before that.
    fn still_in(&self, asleep: Option<Asleep>, back: u64) -> Option<Asleep> {
        asleep.filter(|asleep| {
            (asleep.number as u64, asleep.stack_pointer, asleep.program_counter)
                == (self.0.regs[8], self.0.sp, self.0.pc + back)
        })
    }

    /// Only a blocked call is known.
    pub fn system_call(&self, asleep: Option<Asleep>) -> Option<SystemCall> {
        let number = self.still_in(asleep, INSTRUCTION_BYTES)?.number;
        Some(SystemCall { number, second_argument: self.0.regs[1], is_blocked: true })
    }

    /// A stop makes `epoll_wait` and a few others fail with `EINTR`. This has the thread make such a call again, unless a
    /// signal has come. Returns whether it has changed anything.
    pub fn restart_if_cut_short(&mut self, asleep: Option<Asleep>, has_signal_pending: impl FnOnce() -> bool) -> bool {
        // `close` has closed the descriptor even if it fails.
        let Some(call) = self.still_in(asleep, 0).filter(|call| call.number != libc::SYS_close) else { return false };
        let is_cut_short = self.0.regs[0] as i64 == -i64::from(libc::EINTR) && !has_signal_pending();
        if is_cut_short {
            self.0.regs[0] = call.first_argument;
            self.0.pc -= INSTRUCTION_BYTES;
        }
        is_cut_short
    }

    /// The last call with a timeout whose number `code` loads.
    pub fn timed_wait_in(code: &[u8]) -> Option<i64> {
        const MOVE_TO_X8: u32 = 0xd280_0008;
        const VALUE_BITS: u32 = 0xffff << 5;
        let mut words = code.as_chunks().0.iter().rev().map(|&bytes| u32::from_le_bytes(bytes));
        let loaded = words.find(|word| word & !VALUE_BITS == MOVE_TO_X8).map(|word| ((word & VALUE_BITS) >> 5).into());
        loaded.filter(|number| [libc::SYS_nanosleep, libc::SYS_clock_nanosleep, libc::SYS_futex].contains(number))
    }

    /// The registers with which the thread makes its blocked `call` again.
    pub fn repeating(mut self, call: SystemCall) -> Self {
        self.0.regs[8] = call.number as u64;
        self
    }

    /// The words of a signal frame, by their offsets, that have the call which these registers repeat fail with `EINTR`.
    pub fn failure_in_frame(&self) -> [(u32, u64); 2] {
        const X0: u32 = GENERAL_REGISTERS as u32;
        const PC: u32 = X0 + 32 * 8;
        [(X0, -libc::EINTR as u64), (PC, self.0.pc + INSTRUCTION_BYTES)]
    }

    /// Lays out a frame just below `top`, for a function to return through a restorer to this state.
    pub fn signal_frame(&self, vectors: &VectorState, mask: u64, top: u64, _restorer: u64) -> SignalFrame {
        let mut bytes = vec![0; RECORDS + RECORDS_BYTES];
        put(&mut bytes, SIGNAL_STACK, &[0, KEEP_SIGNAL_STACK, 0]);
        put(&mut bytes, MASK, &[mask]);
        put(&mut bytes, GENERAL_REGISTERS, &[&self.0.regs[..], &[self.0.sp, self.0.pc, self.0.pstate]].concat());
        bytes[RECORDS..][..vectors.0.len()].copy_from_slice(&vectors.0);
        SignalFrame { address: top.saturating_sub(bytes.len() as u64) & !15, bytes }
    }

    /// The registers with which the thread calls `function` from `frame`, and returns to `restorer`.
    pub fn calling(mut self, function: u64, arguments: [u64; 6], frame: &SignalFrame, restorer: u64) -> Self {
        const BRANCH_TYPE: u64 = 3 << 10;
        self.0.regs[..6].copy_from_slice(&arguments);
        self.0.regs[30] = restorer;
        self.0.pc = function;
        self.0.sp = frame.address;
        self.0.pstate &= !BRANCH_TYPE;
        self
    }
}
