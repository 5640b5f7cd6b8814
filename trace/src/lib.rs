//! What inject records, and how it gets from a thread to a file and back. `docs/format.md` specifies
//! the bytes. The Rust API is internal to inject.
//!
//! In the order that an event travels:
//!
//! - [`record`], [`gpu`] and [`message`]: an event as words, stamped by a [`clock`].
//! - [`ring`]: the queue that a thread puts it in, one of several in a [`live`] file.
//! - [`drain`]: moves it into a checksummed `chunk`, compressed by the `codec`.
//! - [`folder`]: where those files are, and which [`job`] they belong to.
//! - [`read`]: merges them back into events in time order.
//!
//! [`residency`] reads from the kernel what is in memory, and a [`notice`] is a backtrace on its way to a launcher.
//!
//! [`settings`] is the one table of settings, and [`handoff`] carries them across an exec, into
//! any [`program`] that can take the agent.

mod arch;
mod chunk;
pub mod clock;
mod codec;
pub mod drain;
pub mod file;
pub mod folder;
pub mod gpu;
pub mod handoff;
pub mod job;
pub mod live;
pub mod message;
pub mod notice;
pub mod program;
pub mod read;
pub mod record;
pub mod residency;
pub mod ring;
pub mod settings;

use std::sync::atomic;

/// The version of the trace format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u16 = 1;
