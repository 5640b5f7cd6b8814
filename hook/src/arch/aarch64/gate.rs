//! The instructions of a [`Gate`].

use super::assemble::{Assembler, emit};
use crate::gate::{Allowance, CURRENT_TABLE, Cost, Gate, MARKS};
use crate::{Preserve, Refusal};

/// The number of the system register that holds the thread pointer. `dynasm` knows none by name.
const TPIDR_EL0: u32 = 0x5e82;

/// The address that the calling thread's static thread-local storage is relative to.
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads the register.
    unsafe { std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, pure)) };
    pointer
}

/// Code for `address` that falls through for a call that may skip the listener, and jumps to `stub` for any other.
/// `stub` must be within 1 MiB.
pub fn gate_code(gate: Gate, _preserve: Preserve, address: usize, stub: usize) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(address);
    match gate {
        Gate::Unmarked => check_mark(&mut out, stub),
        Gate::Affordable(allowance, cost) => {
            load_table(&mut out);
            emit!(out
                ; add x17, x17, (MARKS >> 12) as u32, lsl 12
                ; ldrb w16, [x17]
            );
            jump_unless_x16_is_zero(&mut out, stub);
            match cost {
                Cost::First => charge(&mut out, allowance, 0, stub),
                Cost::Product => {
                    emit!(out
                        ; mul x9, x0, x1
                        ; umulh x16, x0, x1
                    );
                    jump_unless_x16_is_zero(&mut out, stub);
                    charge(&mut out, allowance, 9, stub);
                }
            }
        }
        Gate::Both(allowance) => {
            let to_stub = out.distance_to(stub) as i32;
            emit!(out; cbz x0, to_stub);
            check_mark(&mut out, stub);
            charge(&mut out, allowance, 1, stub);
        }
    }
    out.finish()
}

/// Leaves the address of the current table in `x17`.
fn load_table(out: &mut Assembler) {
    out.load_constant(17, CURRENT_TABLE.as_ptr() as usize);
    emit!(out; ldr x17, [x17]);
}

fn jump_unless_x16_is_zero(out: &mut Assembler, stub: usize) {
    let to_stub = out.distance_to(stub) as i32;
    emit!(out; cbnz x16, to_stub);
}

/// Jumps to `stub` if the first argument is marked. The index is that of [`crate::gate::mark_index`].
fn check_mark(out: &mut Assembler, stub: usize) {
    load_table(out);
    emit!(out
        ; lsr x16, x0, 4
        ; eor x16, x16, x0, lsr 19
        ; and x16, x16, MARKS as u64 - 1
        ; ldrb w16, [x17, x16]
    );
    jump_unless_x16_is_zero(out, stub);
}

/// Subtracts a register from the thread's allowance, or jumps to `stub` if nothing would be left.
fn charge(out: &mut Assembler, allowance: Allowance, cost_register: u8, stub: usize) {
    out.load_constant(16, allowance.offset as usize);
    emit!(out
        ; mrs x17, TPIDR_EL0
        ; ldr x10, [x17, x16]
        ; subs x10, x10, X(cost_register)
    );
    let to_stub = out.distance_to(stub) as i32;
    emit!(out
        ; b.ls to_stub
        ; str x10, [x17, x16]
    );
}
