//! What the agent and the launcher agree on for one run. None of it is stored in a trace. The Rust API is internal
//! to inject.
//!
//! - [`settings`] is the one table of settings.
//! - [`handoff`] carries them across an exec, into any [`program`] that can take the agent.
//! - [`job`] says which processes are one run, and that run makes a [`claim`] on its trace's folder.
//! - [`processes`] finds the process behind an image, and tells whether it has ended.
//! - [`spares`] are rings files for processes that can no longer create their own.
//! - To [`attach`] is to start the agent in a process that is running, if its [`seccomp`] filter allows that.
//! - [`residency`] asks the kernel how much of a process is in memory.
//! - A process that exits asks for a [`scan`] of its memory.
//! - [`symbols`] are found and demangled in the same way by the agent and the reports.
//! - A [`notice`] is a backtrace on its way from a signal handler to the launcher.

pub mod attach;
pub mod claim;
pub mod handoff;
pub mod job;
pub mod notice;
pub mod processes;
pub mod program;
pub mod residency;
pub mod scan;
pub mod seccomp;
pub mod settings;
mod signal;
pub mod spares;
pub mod symbols;

pub use self::signal::signal_name;
