//! Walks the stack of a stopped thread, only to learn whose code it is in.

use gimli::{BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, RegisterRule, UnwindContext, UnwindSection};

use super::arch::{self, FRAME_POINTER, RETURN_ADDRESS, Registers, STACK_POINTER};
use super::modules::{Lookup, Module, Modules, Role};
use super::process::Process;

/// A deeper stack is not walked to its end, since the thread is waiting.
const MAX_FRAMES: usize = 1024;

/// How a walk has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// At a frame that says that it has no caller.
    Outermost,
    /// At the frame of a signal handler's return.
    Signal,
    /// At code that has no rule which can be followed.
    Lost,
    /// At this address, whose module has not been read yet.
    Unknown(u64),
}

pub struct Stack {
    /// Innermost first.
    pub roles: Vec<Role>,
    pub end: End,
}

#[derive(Clone, Copy)]
struct Frame {
    /// An address within the instruction that the frame is at.
    address: u64,
    stack_pointer: u64,
    frame_pointer: u64,
    /// The return address, if a register has it.
    link: Option<u64>,
}

impl Frame {
    fn caller(self, process: &Process, module: &Module, context: &mut UnwindContext<usize>) -> Result<Self, End> {
        let bases = BaseAddresses::default()
            .set_eh_frame_hdr(module.eh_frame_hdr.address)
            .set_eh_frame(module.eh_frame.address);
        let index = EhFrameHdr::new(&module.eh_frame_hdr.bytes, NativeEndian).parse(&bases, 8).or(Err(End::Lost))?;
        let mut section = EhFrame::new(&module.eh_frame.bytes, NativeEndian);
        section.set_vendor(arch::UNWIND_VENDOR);
        let table = index.table().ok_or(End::Lost)?;
        let entry =
            table.fde_for_address(&section, &bases, self.address, EhFrame::cie_from_offset).or(Err(End::Lost))?;
        if entry.is_signal_trampoline() {
            return Err(End::Signal);
        }
        let row = entry.unwind_info_for_address(&section, &bases, context, self.address).or(Err(End::Lost))?;
        let stack_pointer = match *row.cfa() {
            CfaRule::RegisterAndOffset { register: STACK_POINTER, offset } => {
                self.stack_pointer.wrapping_add_signed(offset)
            }
            CfaRule::RegisterAndOffset { register: FRAME_POINTER, offset } => {
                self.frame_pointer.wrapping_add_signed(offset)
            }
            _ => return Err(End::Lost),
        };
        let restore = |register, now: Option<u64>| match row.register(register) {
            Some(RegisterRule::Offset(offset)) => process.word(stack_pointer.wrapping_add_signed(offset)).ok(),
            None | Some(RegisterRule::SameValue) => now,
            Some(_) => None,
        };
        if row.register(RETURN_ADDRESS) == Some(RegisterRule::Undefined) {
            return Err(End::Outermost);
        }
        let return_address = arch::strip_signature(restore(RETURN_ADDRESS, self.link).ok_or(End::Lost)?);
        // A signal handler's restorer may have no unwind entry, or one that starts after the byte before it.
        if process.read(return_address, arch::RESTORER.len() as u64).is_ok_and(|code| code == arch::RESTORER) {
            return Err(End::Signal);
        }
        let frame_pointer = restore(FRAME_POINTER, Some(self.frame_pointer)).unwrap_or(0);
        let address = return_address.checked_sub(1).filter(|_| stack_pointer >= self.stack_pointer).ok_or(End::Lost)?;
        Ok(Self { address, stack_pointer, frame_pointer, link: None })
    }
}

pub fn walk(process: &Process, modules: &Modules, registers: &Registers) -> Stack {
    let mut frame = Frame {
        address: registers.program_counter(),
        stack_pointer: registers.stack_pointer(),
        frame_pointer: registers.frame_pointer(),
        link: registers.link(),
    };
    let mut context = UnwindContext::new();
    let mut roles = Vec::new();
    let end = loop {
        let module = match modules.at(frame.address) {
            Lookup::In(module) if roles.len() < MAX_FRAMES => module,
            Lookup::In(_) | Lookup::Nowhere => break End::Lost,
            Lookup::Unknown => break End::Unknown(frame.address),
        };
        roles.push(module.role);
        match frame.caller(process, module, &mut context) {
            Ok(caller) => frame = caller,
            Err(end) => break end,
        }
    };
    Stack { roles, end }
}
