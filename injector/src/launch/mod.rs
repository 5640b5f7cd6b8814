//! What `inject-run` and [`Command`](crate::Command) share. It may change in any release.

#![allow(missing_docs)]

mod changes;
mod descendants;
pub mod drainer;
pub(crate) mod embedded;
pub mod exec;
pub mod library;
mod limit;
pub mod program;
pub mod watch;
