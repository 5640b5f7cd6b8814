//! x86-64: thread-local storage, switching stacks, and stepping from a frame to its caller.

mod strings;
mod switch;
mod tls;
mod unwind;

pub use switch::{keeping_vectors, on_stack, return_from_signal};
pub use tls::thread_block;
pub use unwind::{Frame, Step};

/// The calls that start a process besides `clone` and `clone3`, with the flags that they stand for.
pub const FORKS: &[(i64, i32)] = &[(libc::SYS_fork, 0), (libc::SYS_vfork, libc::CLONE_VM | libc::CLONE_VFORK)];
