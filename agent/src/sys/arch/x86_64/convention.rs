//! How the System V convention passes arguments. Registers go by their numbers in DWARF.

pub use super::super::passing::{Field, Passing};

/// `rdi`, `rsi`, `rdx`, `rcx`, `r8` and `r9`.
pub const INTEGER_REGISTERS: &[u16] = &[5, 4, 1, 2, 8, 9];
/// `xmm0` to `xmm7`.
pub const FLOAT_REGISTERS: &[u16] = &[17, 18, 19, 20, 21, 22, 23, 24];
pub const STACK_POINTER: u16 = 7;
/// What a call pushes.
pub const RETURN_ADDRESS_BYTES: usize = 8;
/// The rank among [`INTEGER_REGISTERS`] of the one that has a result's second word.
pub const SECOND_RESULT: u8 = 2;
/// Whether the address for a result in memory takes the first integer register.
pub const RESULT_ADDRESS_IS_AN_ARGUMENT: bool = true;
/// Whether a structure in memory is passed by an address, and not on the stack.
pub const PASSES_ADDRESS_OF_COPY: bool = false;
/// Whether later arguments leave the registers alone that a structure has not fitted into.
pub const OVERFLOW_USES_UP_REGISTERS: bool = false;

/// Each word of a small structure takes a vector register if it has only floats, and else an integer register.
pub fn passing(bytes: usize, fields: &[Field]) -> Passing {
    if bytes > 16 {
        return Passing::InMemory;
    }
    let has =
        |word: usize, is_float: bool| fields.iter().any(|field| field.offset / 8 == word && field.is_float == is_float);
    Passing::Registers {
        integers: (0..2).filter(|&word| has(word, false)).count() as u8,
        floats: (0..2).filter(|&word| has(word, true) && !has(word, false)).count() as u8,
    }
}
