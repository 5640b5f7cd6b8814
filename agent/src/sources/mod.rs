//! The sources of events. Each is one folder that implements [`Source`](crate::loader::Source), and imports no other.

pub mod functions;
pub mod gpu;
pub mod heap;
pub mod leaks;
pub mod mapping;
pub mod process;
pub mod python;
pub mod tensors;
