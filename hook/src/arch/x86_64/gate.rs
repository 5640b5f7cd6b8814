//! The instructions of a [`Gate`].

use dynasmrt::x64::Rq;

use super::assemble::{Assembler, emit};
use crate::gate::{Allowance, CURRENT_TABLE, Cost, Gate, MARKS};
use crate::{Preserve, Refusal};

/// The address that the calling thread's static thread-local storage is relative to.
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI keeps the thread pointer in the first word that it points to.
    unsafe { std::arch::asm!("mov {}, fs:[0]", out(reg) pointer, options(nostack, readonly, pure)) };
    pointer
}

/// Code for `address` that falls through for a call that may skip the listener, and jumps to `stub` for any other.
pub fn gate_code(gate: Gate, preserve: Preserve, address: usize, stub: usize) -> Result<Vec<u8>, Refusal> {
    let mut out = Assembler::new(address);
    match gate {
        Gate::Unmarked => check_mark(&mut out, preserve, stub),
        Gate::Affordable(allowance, cost) => {
            emit!(out
                ; movabs rax, CURRENT_TABLE.as_ptr() as i64
                ; cmp BYTE [rax + MARKS as i32], 0
                ; jne extern stub
            );
            match cost {
                Cost::First => charge(&mut out, allowance, Rq::RDI, stub),
                Cost::Product => {
                    emit!(out
                        ; mov rax, rdi
                        ; mul rsi
                        ; jo extern stub
                    );
                    charge(&mut out, allowance, Rq::RAX, stub);
                }
            }
        }
        Gate::Both(allowance) => {
            emit!(out
                ; test rdi, rdi
                ; je extern stub
            );
            check_mark(&mut out, preserve, stub);
            charge(&mut out, allowance, Rq::RSI, stub);
        }
    }
    out.finish()
}

/// Jumps to `stub` if the first argument is marked. The index is that of [`crate::gate::mark_index`].
fn check_mark(out: &mut Assembler, preserve: Preserve, stub: usize) {
    let saves_registers = preserve != Preserve::Convention;
    if saves_registers {
        emit!(out; push rax; push r11);
    }
    emit!(out
        ; movabs rax, CURRENT_TABLE.as_ptr() as i64
        ; mov r11, rdi
        ; shr r11, 15
        ; xor r11d, edi
        ; shr r11d, 4
        ; and r11d, MARKS as i32 - 1
        ; cmp BYTE [rax + r11], 0
    );
    if saves_registers {
        emit!(out; pop r11; pop rax);
    }
    emit!(out; jne extern stub);
}

/// Subtracts `cost` from the thread's allowance, or jumps to `stub` if nothing would be left.
fn charge(out: &mut Assembler, allowance: Allowance, cost: Rq, stub: usize) {
    emit!(out
        ; fs mov r11, [allowance.offset]
        ; sub r11, Rq(cost)
        ; jbe extern stub
        ; fs mov [allowance.offset], r11
    );
}
