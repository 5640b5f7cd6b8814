//! How AAPCS64 passes arguments. Registers go by their numbers in DWARF.

pub use super::super::passing::{Field, Passing};

/// `x0` to `x7`.
pub const INTEGER_REGISTERS: &[u16] = &[0, 1, 2, 3, 4, 5, 6, 7];
/// `v0` to `v7`.
pub const FLOAT_REGISTERS: &[u16] = &[64, 65, 66, 67, 68, 69, 70, 71];
pub const STACK_POINTER: u16 = 31;
/// What a call pushes.
pub const RETURN_ADDRESS_BYTES: usize = 0;
/// The rank among [`INTEGER_REGISTERS`] of the one that has a result's second word.
pub const SECOND_RESULT: u8 = 1;
/// Whether the address for a result in memory takes the first integer register.
pub const RESULT_ADDRESS_IS_AN_ARGUMENT: bool = false;
/// Whether a structure in memory is passed by an address, and not on the stack.
pub const PASSES_ADDRESS_OF_COPY: bool = true;
/// Whether later arguments leave the registers alone that a structure has not fitted into.
pub const OVERFLOW_USES_UP_REGISTERS: bool = true;

/// Up to four floats of one size take a vector register each. Any other small structure takes an integer register for each word.
pub fn passing(bytes: usize, fields: &[Field]) -> Passing {
    let is_like = |first: &&Field| fields.iter().all(|field| field.is_float && field.bytes == first.bytes);
    match fields.first().filter(is_like).map(|first| bytes / first.bytes) {
        Some(floats @ 1..=4) => Passing::Registers { integers: 0, floats: floats as u8 },
        _ if bytes > 16 => Passing::InMemory,
        _ => Passing::Registers { integers: bytes.div_ceil(8) as u8, floats: 0 },
    }
}
