//! What the agent and the reports both know about symbols, so that a function has one name in each.
//!
//! - [`demangle`] makes a symbol readable.
//! - [`debug_files`] lists where a module's debug information may be, and [`elf`] reads the parts of it that say so.
//! - [`dwarf`] walks that information's entries.
//! - [`perf_map`] reads the names that a runtime gives to its generated code.
//! - [`saved`] names the files in which a trace keeps what may be gone when it is read.

pub mod debug_files;
pub mod demangle;
pub mod dwarf;
pub mod elf;
pub mod perf_map;
pub mod saved;
