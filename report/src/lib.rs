//! What a trace means. The Rust API is internal to inject.
//!
//! - `stacks` ties each recorded address to a file, and `symbols` turns that into names.
//! - `summary` adds the events up, by process and by call stack; `sites` ranks the result.
//! - `coverage` tells which functions were hooked.
//! - [`formats`] writes it out, one module for each format, in the terms of [`words`].

mod coverage;
pub mod formats;
mod sites;
mod stacks;
mod summary;
mod symbols;
pub mod words;
