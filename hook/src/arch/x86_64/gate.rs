//! The instructions of a [`Gate`].

use super::assemble::Assembler;
use crate::gate::{Allowance, CURRENT_TABLE, Cost, Gate, MARKS};
use crate::{Preserve, Refusal};

const JO: [u8; 2] = [0x0f, 0x80];
const JE: [u8; 2] = [0x0f, 0x84];
const JNE: [u8; 2] = [0x0f, 0x85];
const JBE: [u8; 2] = [0x0f, 0x86];

/// What a thread's static storage is found from.
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI keeps it there.
    unsafe { std::arch::asm!("mov {}, fs:[0]", out(reg) pointer, options(nostack, readonly, pure)) };
    pointer
}

/// Code for `address` that runs to its end for a call that passes, and otherwise goes to `listener`.
pub fn gate_code(gate: Gate, preserve: Preserve, address: usize, listener: usize) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(address);
    let (Allowance(offset), subtract) = match gate {
        Gate::Unmarked => return check_mark(&mut out, preserve, listener).map(|()| out.code),
        Gate::Affordable(allowance, cost) => {
            out.bytes(&[0x48, 0xa1]); // mov rax, [moffs64]
            out.word(CURRENT_TABLE.as_ptr() as usize);
            out.bytes(&[0x80, 0xb8, 0, 0x80, 0, 0, 0]); // cmp byte [rax+MARKS], 0
            out.relative(&JNE, listener)?;
            if let Cost::Product = cost {
                out.bytes(&[0x48, 0x89, 0xf8, 0x48, 0xf7, 0xe6]); // mov rax, rdi; mul rsi
                out.relative(&JO, listener)?;
            }
            (allowance, if let Cost::Product = cost { [0x49, 0x29, 0xc3] } else { [0x49, 0x29, 0xfb] }) // sub r11, rax or rdi
        }
        Gate::Both(allowance) => {
            out.bytes(&[0x48, 0x85, 0xff]); // test rdi, rdi
            out.relative(&JE, listener)?;
            check_mark(&mut out, preserve, listener)?;
            (allowance, [0x49, 0x29, 0xf3]) // sub r11, rsi
        }
    };
    let with_allowance = |opcode: u8| [&[0x64, 0x4c, opcode, 0x1c, 0x25][..], &offset.to_le_bytes()].concat();
    out.bytes(&with_allowance(0x8b)); // mov r11, fs:[offset]
    out.bytes(&subtract);
    out.relative(&JBE, listener)?;
    out.bytes(&with_allowance(0x89)); // mov fs:[offset], r11
    Ok(out.code)
}

fn check_mark(out: &mut Assembler, preserve: Preserve, listener: usize) -> Result<(), Refusal> {
    const _: () = assert!(MARKS == 0x8000, "the mask below has this number");
    let if_kept = |bytes: &'static [u8]| if preserve == Preserve::Convention { &[] } else { bytes };
    out.bytes(if_kept(&[0x50, 0x41, 0x53])); // push rax; push r11
    out.bytes(&[0x48, 0xa1]); // mov rax, [moffs64]
    out.word(CURRENT_TABLE.as_ptr() as usize);
    out.bytes(&[0x49, 0x89, 0xfb, 0x49, 0xc1, 0xeb, 15, 0x41, 0x31, 0xfb]); // mov r11, rdi; shr r11, 15; xor r11d, edi
    out.bytes(&[0x41, 0xc1, 0xeb, 4, 0x41, 0x81, 0xe3, 0xff, 0x7f, 0, 0]); // shr r11d, 4; and r11d, 0x7fff
    out.bytes(&[0x41, 0x80, 0x3c, 0x03, 0]); // cmp byte [r11+rax], 0
    out.bytes(if_kept(&[0x41, 0x5b, 0x58])); // pop r11; pop rax
    out.relative(&JNE, listener)
}
