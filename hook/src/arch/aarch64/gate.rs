//! The instructions of a [`Gate`].

use super::assemble::Assembler;
use crate::gate::{Allowance, CURRENT_TABLE, Cost, Gate, MARKS};
use crate::{Preserve, Refusal};

const CBZ_X0: u32 = 0xb400_0000;
const CBNZ_X16: u32 = 0xb500_0010;
const B_LS: u32 = 0x5400_0009;

/// What a thread's static storage is found from.
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads the register.
    unsafe { std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, pure)) };
    pointer
}

/// Code for `address` that runs to its end for a call that passes, and otherwise goes to `listener`, which is near.
pub fn gate_code(gate: Gate, _preserve: Preserve, address: usize, listener: usize) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(address);
    let Allowance(offset) = match gate {
        Gate::Unmarked => {
            check_mark(&mut out, listener);
            return Ok(out.code);
        }
        Gate::Affordable(allowance, cost) => {
            out.constant(17, CURRENT_TABLE.as_ptr() as usize);
            out.instructions(&[0xf940_0231, 0x9140_2231]); // ldr x17, [x17]; add x17, x17, MARKS
            out.instructions(&[0x3940_0230]); // ldrb w16, [x17]
            out.branch(CBNZ_X16, listener);
            if let Cost::Product = cost {
                out.instructions(&[0x9b01_7c09, 0x9bc1_7c10]); // mul x9, x0, x1; umulh x16, x0, x1
                out.branch(CBNZ_X16, listener);
            } else {
                out.instructions(&[0xaa00_03e9]); // mov x9, x0
            }
            allowance
        }
        Gate::Both(allowance) => {
            out.branch(CBZ_X0, listener);
            check_mark(&mut out, listener);
            out.instructions(&[0xaa01_03e9]); // mov x9, x1
            allowance
        }
    };
    out.constant(16, offset as usize);
    out.instructions(&[0xd53b_d051, 0xf870_6a2a, 0xeb09_014a]); // mrs x17, tpidr_el0; ldr x10, [x17, x16]; subs x10, x10, x9
    out.branch(B_LS, listener);
    out.instructions(&[0xf830_6a2a]); // str x10, [x17, x16]
    Ok(out.code)
}

fn check_mark(out: &mut Assembler, listener: usize) {
    const _: () = assert!(MARKS == 0x8000, "the mask below has this number");
    out.constant(17, CURRENT_TABLE.as_ptr() as usize);
    out.instructions(&[0xf940_0231]); // ldr x17, [x17]
    out.instructions(&[0xd344_fc10, 0xca40_4e10]); // lsr x16, x0, 4; eor x16, x16, x0, lsr 19
    out.instructions(&[0x9240_3a10, 0x3870_6a30]); // and x16, x16, 0x7fff; ldrb w16, [x17, x16]
    out.branch(CBNZ_X16, listener);
}
