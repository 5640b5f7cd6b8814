//! Where a function's values are as it is entered and as it returns, and what they are.

use trace::values::{Parameter, Signature, Type};

/// Later parameters are left out, so that a record has a bound.
pub const MAX_PARAMETERS: usize = 32;
/// A longer name is cut short, so that a signature fits in a record.
const MAX_NAME_BYTES: usize = 100;
/// How many registers are recorded for a function that nothing is known about.
const BARE_REGISTERS: u8 = 6;

/// Where a word is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In an integer register, by its rank among those that carry arguments.
    Integer(u8),
    /// In a vector register, likewise.
    Float(u8),
    /// This many bytes above the caller's stack pointer.
    Stack(usize),
    /// The compiler has built the value into the function.
    Constant(u64),
    IntegerResult,
    FloatResult,
}

/// How to capture one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capture {
    Word(Place),
    /// The string that a pointer leads to, up to its NUL.
    CString(Place),
    /// A Rust `&str`.
    Str {
        pointer: Place,
        length: Place,
    },
}

/// A parameter or a result.
pub struct Slot {
    pub name: String,
    pub kind: Type,
    pub bytes: u32,
    /// None if it is not known where the value is.
    pub capture: Option<Capture>,
}

impl Slot {
    fn parameter(&self) -> Parameter {
        let name = self.name[..self.name.floor_char_boundary(MAX_NAME_BYTES)].into();
        Parameter { name, kind: self.capture.map_or(Type::Unknown, |_| self.kind).into(), bytes: self.bytes }
    }
}

/// All that a hook needs to record a function's values.
pub struct Plan {
    pub signature: Signature,
    pub arguments: Vec<Capture>,
    pub result: Option<Capture>,
    /// The arguments' registers, if each is a word in an integer register. The fast path can record those.
    pub registers: Option<Box<[u8]>>,
}

impl Plan {
    pub fn new(mut parameters: Vec<Slot>, result: Option<Slot>) -> Self {
        parameters.truncate(MAX_PARAMETERS);
        let result = result.filter(|slot| slot.capture.is_some());
        let arguments = Vec::from_iter(parameters.iter().filter_map(|slot| slot.capture));
        let register = |capture: &Capture| match *capture {
            Capture::Word(Place::Integer(rank)) => Some(rank),
            _ => None,
        };
        Self {
            signature: Signature {
                parameters: parameters.iter().map(Slot::parameter).collect(),
                result: result.as_ref().map(Slot::parameter),
            },
            registers: arguments.iter().map(register).collect(),
            arguments,
            result: result.and_then(|slot| slot.capture),
        }
    }

    /// For a function that nothing is known about.
    pub fn of_registers() -> Self {
        let slot = |name, place| Slot { name, kind: Type::Register, bytes: 8, capture: Some(Capture::Word(place)) };
        let parameters = (0..BARE_REGISTERS).map(|rank| slot(unnamed(rank.into()), Place::Integer(rank)));
        Self::new(parameters.collect(), Some(slot(String::new(), Place::IntegerResult)))
    }

    /// Whether the result is a word in an integer register.
    #[inline(always)]
    pub fn has_integer_result(&self) -> bool {
        matches!(self.result, Some(Capture::Word(Place::IntegerResult)))
    }
}

/// The name of a parameter that has none, by its index.
pub fn unnamed(index: usize) -> String {
    format!("arg{}", index + 1)
}
