//! Runs a program under inject and gets its events, or reads those of a saved trace.
//!
//! [`Command`] does the first and [`read`] the second. The events are those that `inject-agent` gives
//! to subscribers within a program.

#[doc(hidden)]
pub mod attach;
mod capture;
mod child;
#[doc(hidden)]
pub mod cli;
mod command;
#[doc(hidden)]
pub mod huge_pages;
#[doc(hidden)]
pub mod launch;
mod records;
mod run;
mod scan;
mod stacks;

pub use agent::{Event, Events, Frame, GpuMemory, Record, Space, Vendor};

pub use self::child::Child;
pub use self::command::Command;
pub use self::records::{Records, read, read_with_stacks};
pub use self::run::Outcome;
