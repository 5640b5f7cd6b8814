//! The dispatcher, which runs subscribers' callbacks. Of all the copies of the agent in a process one does this, and the
//! others reach it through the table in [`abi`].
//!
//! `slots` holds the subscriptions and calls them: under the `shared_lock` if they ask for it, and under the `watchdog` if
//! that is on. A callback may have interrupted the allocator, so its frees are `deferred`.

pub mod abi;
pub mod call_stack;
pub mod deferred;
mod local;
pub mod shared_lock;
pub mod slots;
pub mod watchdog;

pub use self::local::{Local, as_callback};
pub use self::slots::{Phase, publish, publish_among, publish_inline, slots_wanting, wants};

/// Forgets the threads that a fork has left behind.
pub fn after_fork() {
    slots::after_fork();
    shared_lock::after_fork();
}
