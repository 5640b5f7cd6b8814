//! Where the calling convention puts each argument, given the shapes of their types.

use trace::values::Type;

use super::plan::{Capture, Place, Slot};
use crate::sys::arch::convention::{self, Field, Passing};

/// What matters about a type for passing it.
#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    /// A number or a pointer, of up to eight bytes.
    Scalar(Type, u32),
    /// A number of more than eight bytes.
    Wide,
    /// A Rust `&str`.
    Str,
    /// Another Rust pointer with a length or a vtable.
    FatPointer,
    /// A structure that goes by C's rules: its size, and its numbers if it is small enough for them to matter.
    Structure(usize, Vec<Field>),
    /// An object that the caller passes the address of.
    Indirect,
    /// A small Rust structure or enum, which takes some registers. Rust does not say which.
    SmallRustValue,
    /// It takes no room.
    Empty,
    Unknown,
}

impl Shape {
    /// The slot for a value of this shape whose words are in `places`.
    pub fn slot(&self, name: String, places: &[Place]) -> Slot {
        let (kind, bytes, capture) = match (self, places) {
            (&Self::Scalar(Type::Text, bytes), &[place]) => (Type::Text, bytes, Some(Capture::CString(place))),
            (&Self::Scalar(kind, bytes), &[place]) => (kind, bytes, Some(Capture::Word(place))),
            (Self::Str, &[pointer, length]) => (Type::Text, 8, Some(Capture::Str { pointer, length })),
            (Self::FatPointer | Self::Indirect, &[place, ..]) => (Type::Address, 8, Some(Capture::Word(place))),
            _ => (Type::Unknown, 0, None),
        };
        Slot { name, kind, bytes, capture }
    }

    /// The slot for a result of this shape.
    pub fn result_slot(&self) -> Slot {
        let places: &[Place] = match self {
            Self::Scalar(Type::Float, _) => &[Place::FloatResult],
            Self::Scalar(..) | Self::FatPointer => &[Place::IntegerResult],
            Self::Str => &[Place::IntegerResult, Place::Integer(convention::SECOND_RESULT)],
            _ => &[],
        };
        self.slot(String::new(), places)
    }

    /// Whether the caller passes the address of room for such a result.
    fn is_returned_in_memory(&self) -> Option<bool> {
        match self {
            Self::Unknown => None,
            Self::Structure(bytes, fields) => {
                Some(!matches!(convention::passing(*bytes, fields), Passing::Registers { .. }))
            }
            shape => Some(*shape == Self::Indirect),
        }
    }
}

/// The registers and stack that the arguments so far have taken.
#[derive(Default)]
struct Taken {
    integers: u8,
    floats: u8,
    stack_bytes: usize,
}

impl Taken {
    fn stack(&mut self, bytes: usize) -> Place {
        let place = Place::Stack(self.stack_bytes);
        self.stack_bytes = self.stack_bytes.saturating_add(bytes.div_ceil(8).saturating_mul(8));
        place
    }

    fn word(&mut self, is_float: bool) -> Place {
        let (taken, most, place): (_, _, fn(u8) -> Place) = match is_float {
            true => (&mut self.floats, convention::FLOAT_REGISTERS.len(), Place::Float),
            false => (&mut self.integers, convention::INTEGER_REGISTERS.len(), Place::Integer),
        };
        if usize::from(*taken) == most {
            return self.stack(8);
        }
        *taken += 1;
        place(*taken - 1)
    }

    /// Places the next argument. Returns `None` if it is not known what that takes.
    fn argument(&mut self, shape: &Shape) -> Option<Vec<Place>> {
        Some(match shape {
            Shape::Scalar(kind, _) => vec![self.word(*kind == Type::Float)],
            Shape::Indirect => vec![self.word(false)],
            Shape::Str | Shape::FatPointer => vec![self.word(false), self.word(false)],
            Shape::Empty => Vec::new(),
            Shape::Structure(bytes, fields) => {
                self.structure(*bytes, convention::passing(*bytes, fields));
                Vec::new()
            }
            Shape::Wide | Shape::SmallRustValue | Shape::Unknown => return None,
        })
    }

    fn structure(&mut self, bytes: usize, passing: Passing) {
        let most_integers = convention::INTEGER_REGISTERS.len() as u8;
        let most_floats = convention::FLOAT_REGISTERS.len() as u8;
        match passing {
            Passing::InMemory if convention::PASSES_ADDRESS_OF_COPY => _ = self.word(false),
            Passing::InMemory => _ = self.stack(bytes),
            Passing::Registers { integers, floats } => {
                let integers = self.integers + integers;
                let floats = self.floats + floats;
                let fits = integers <= most_integers && floats <= most_floats;
                if fits || convention::OVERFLOW_USES_UP_REGISTERS {
                    self.integers = integers.min(most_integers);
                    self.floats = floats.min(most_floats);
                }
                if !fits {
                    self.stack(bytes);
                }
            }
        }
    }
}

/// The places of each argument's words, up to the first argument that cannot be placed.
pub fn places<'a>(parameters: impl IntoIterator<Item = &'a Shape>, result: &Shape) -> Vec<Vec<Place>> {
    let mut taken = Taken::default();
    if convention::RESULT_ADDRESS_IS_AN_ARGUMENT {
        let Some(is_in_memory) = result.is_returned_in_memory() else { return Vec::new() };
        taken.integers = is_in_memory.into();
    }
    parameters.into_iter().map_while(|shape| taken.argument(shape)).collect()
}
