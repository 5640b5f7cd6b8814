//! What the output formats share. No format imports another: whatever two of them need is here.
//!
//! - `events` replays a trace with its call stacks, and `fields` is one event as the formats list it.
//! - `document` is the summary as a JSON value.
//! - `prose` puts totals and call stacks into lines for people.
//! - `calls` is what both say about calls, `call_tree` has their trees, and `values` their arguments and results.
//! - `comparison` says why two traces may not be comparable.
//! - `growth`, `leaks` and `holders` are what both say about those.
//! - `python` is what both say about Python's objects and imports, and about tensors.

pub mod call_tree;
pub mod calls;
pub mod comparison;
pub mod document;
pub mod events;
pub mod fields;
pub mod growth;
pub mod holders;
pub mod leaks;
pub mod prose;
pub mod python;
pub mod values;
