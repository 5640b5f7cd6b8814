//! What inject records, and how it gets from a thread to a file and back. `docs/format.md` specifies
//! the bytes. The Rust API is internal to inject.
//!
//! In the order that an event travels:
//!
//! - [`record`], [`gpu`], [`python`], [`tensor`], [`values`] and [`message`]: an event as words, stamped by a [`clock`].
//!   An [`edit`] defines a stack by an earlier one.
//! - [`ring`]: the queue that a thread puts it in, one of several in a [`live`] file.
//! - [`drain`]: moves it into a checksummed `chunk`, compressed by the `codec`.
//! - [`folder`]: where those files are.
//! - [`read`]: merges them back into events in time order.
//!
//! [`residency`] is a reading of which pages were in memory.

mod arch;
mod chunk;
pub mod clock;
mod codec;
pub mod drain;
pub mod edit;
pub mod file;
pub mod folder;
pub mod gpu;
pub mod live;
pub mod message;
pub mod python;
pub mod read;
pub mod record;
pub mod residency;
pub mod ring;
pub mod scan;
pub mod tensor;
pub mod values;

use std::sync::atomic;

/// The version of the trace format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u16 = 2;
