//! What a trace means. The Rust API is internal to inject.
//!
//! - A [`View`] is the part of a trace that a [`Filter`] lets through. `call_filter` has its [`Limits`] on calls, and
//!   `stopwatch` times a call.
//! - `stacks` ties each recorded address to a file, and `symbols` turns that into names. `python` knows whose code is whose.
//! - `summary` adds the events up, by process and by call stack; `sums` ranks the result, and `ranks` compares a job's.
//! - `coverage` tells which functions were hooked, and `caveats` which figures the events cannot support.
//! - `model` has the parts that reports are made of, in the terms of [`words`].
//! - [`formats`] writes them out, one module for each format.
//! - A [`Budget`] checks a trace against limits, with [`Suppressions`].
//! - [`pack()`] makes a trace that needs no other file.
//! - [`live`] is what a launcher does while its program runs, and at the end. A [`Tally`] gives its summary a head start.
//! - `follow` keeps the summary of a growing trace up to date, for the view in a [`terminal`] and for those who [`serve`] it.

mod budget;
mod call_filter;
mod caveats;
mod coverage;
mod follow;
pub mod formats;
pub mod live;
mod model;
mod options;
mod pack;
mod python;
mod ranks;
pub mod serve;
mod stacks;
mod stopwatch;
mod summary;
mod sums;
mod suppressions;
mod symbols;
mod tally;
pub mod terminal;
mod thread_filter;
mod tree;
mod view;
pub mod words;

pub use glob::Pattern;

pub use self::budget::{Budget, Verdict};
pub use self::call_filter::Limits;
pub use self::pack::pack;
pub use self::summary::SPACES;
pub use self::sums::Measure;
pub use self::suppressions::Suppressions;
pub use self::symbols::{Debuginfod, Frames, Search, Symbols, Variables};
pub use self::tally::Tally;
pub use self::thread_filter::ThreadFilter;
pub use self::tree::Direction;
pub use self::view::{Filter, View};
