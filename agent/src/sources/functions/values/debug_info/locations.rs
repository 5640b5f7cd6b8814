//! Where the compiler says that a parameter is at its function's first instruction.
//!
//! Much of what it says holds only after the prologue, such as a slot in the function's own frame. Only a register that
//! carries arguments, the caller's stack and a constant are believed.

use gimli::{AttributeValue, Expression, Operation};

use super::super::plan::Place;
use crate::sys::arch::convention::{FLOAT_REGISTERS, INTEGER_REGISTERS, RETURN_ADDRESS_BYTES, STACK_POINTER};
use protocol::symbols::dwarf::{Entry, Reader};

/// A function's first instruction.
pub struct Start {
    /// Its address in the file.
    pub address: u64,
    /// What has been added to the file's addresses.
    pub bias: u64,
    /// Whether the function's frame base is its caller's stack pointer.
    is_based_on_caller: bool,
}

fn operations<'a>(entry: &Entry<'_, 'a>, expression: Expression<Reader<'a>>) -> Option<Vec<Operation<Reader<'a>>>> {
    expression.operations(entry.unit.encoding()).collect::<Result<_, _>>().ok()
}

fn register(number: gimli::Register) -> Option<Place> {
    let rank = |all: &[u16]| all.iter().position(|&own| own == number.0).map(|rank| rank as u8);
    rank(INTEGER_REGISTERS).map(Place::Integer).or_else(|| rank(FLOAT_REGISTERS).map(Place::Float))
}

/// Whether the compiler has said anything of where a parameter is.
pub fn is_located(parameter: &Entry<'_, '_>) -> bool {
    parameter.has(gimli::DW_AT_location)
}

impl Start {
    pub fn of(function: &Entry<'_, '_>, address: u64, bias: u64) -> Self {
        let base =
            function.attribute(gimli::DW_AT_frame_base).and_then(|base| operations(function, base.exprloc_value()?));
        Self { address, bias, is_based_on_caller: matches!(base.as_deref(), Some([Operation::CallFrameCFA])) }
    }

    /// The place of one word. `is_lasting` says that the description is for the whole function.
    fn place(&self, piece: &[Operation<Reader<'_>>], is_indirect: bool, is_lasting: bool) -> Option<Place> {
        use Operation::*;
        match *piece {
            [RegisterOffset { register: number, offset: 0, .. }] if is_indirect => register(number),
            _ if is_indirect => None,
            [Register { register: number }] => register(number),
            [FrameOffset { offset }] if self.is_based_on_caller => offset.try_into().ok().map(Place::Stack),
            [RegisterOffset { register, offset, .. }] if register.0 == STACK_POINTER && !is_lasting => {
                usize::try_from(offset).ok()?.checked_sub(RETURN_ADDRESS_BYTES).map(Place::Stack)
            }
            // A constant that does not last is what the function has assigned, and not what it was given.
            _ if !is_lasting => None,
            [UnsignedConstant { value }, StackValue] => Some(Place::Constant(value)),
            [SignedConstant { value }, StackValue] => Some(Place::Constant(value.cast_unsigned())),
            [Address { address }, StackValue] => Some(Place::Constant(address.wrapping_add(self.bias))),
            _ => None,
        }
    }

    /// The places of a parameter's words. For one that `is_indirect`, that is the place of its address.
    pub fn places(&self, parameter: &Entry<'_, '_>, is_indirect: bool) -> Option<Vec<Place>> {
        if let Some(constant) = parameter.attribute(gimli::DW_AT_const_value) {
            let word = match constant {
                AttributeValue::Sdata(value) => value.cast_unsigned(),
                AttributeValue::Block(bytes) if bytes.len() <= 8 => {
                    bytes.slice().iter().rfold(0, |word, &byte| word << 8 | u64::from(byte))
                }
                other => other.udata_value()?,
            };
            return (!is_indirect).then(|| vec![Place::Constant(word)]);
        }
        let location = parameter.attribute(gimli::DW_AT_location)?;
        let lasting = location.exprloc_value();
        let expression = lasting.or_else(|| {
            let mut list = parameter.unit.attr_locations(location).ok()??;
            let mut all = std::iter::from_fn(|| list.next().ok()?);
            Some(all.find(|one| (one.range.begin..one.range.end).contains(&self.address))?.data)
        })?;
        let all = operations(parameter, expression)?;
        let place = |piece: &[_]| match piece {
            [word @ .., Operation::Piece { size_in_bits: 64, bit_offset: None }] | word => {
                self.place(word, is_indirect, lasting.is_some())
            }
        };
        all.split_inclusive(|operation| matches!(operation, Operation::Piece { .. })).map(place).collect()
    }
}
