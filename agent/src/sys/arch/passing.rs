//! The terms in which each architecture's `convention` says how a structure is passed.

/// A number or a pointer within a structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub offset: usize,
    pub bytes: usize,
    pub is_float: bool,
}

/// How a structure is passed and returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passing {
    /// In this many registers of each kind, if that many are left.
    Registers {
        integers: u8,
        floats: u8,
    },
    InMemory,
}
