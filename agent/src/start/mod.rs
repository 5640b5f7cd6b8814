//! Starts the agent, and wires the layers together.
//!
//! It starts `preloaded` or `attached`, to write a trace, or `on_demand`, when the first subscriber comes. An attachment is
//! a `conversation` with the attacher, under the `loader_lock`, on a thread that then goes back to its `blocked_call`.
//! `sources` is the one table of sources, `abi_table` holds the functions that subscribers call, and `plugins` loads the
//! libraries that the settings name.

mod abi_table;
mod attach;
mod attached;
mod blocked_call;
mod conversation;
mod loader_lock;
mod on_demand;
mod plugins;
mod preloaded;
mod sources;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use self::attached::serve;
pub use self::loader_lock::run_pending;
use crate::loader;

/// Call it before the constructors of as many modules as possible. The first call starts the agent.
pub extern "C" fn before_constructors() {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    if HAS_STARTED.swap(true, Relaxed) {
        loader::before_constructors();
    } else {
        preloaded::start();
    }
}
