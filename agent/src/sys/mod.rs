//! What the agent uses in place of libc and `std`, neither of which a hook may call: its own memory, stacks,
//! thread-local storage and lock. Nothing here knows of events.

pub mod arch;
pub mod arena;
pub mod environment;
pub mod fast_path;
pub mod foreign;
pub mod fork;
pub mod lock;
pub mod log;
pub mod maps;
pub mod memory;
pub mod number_table;
pub mod own_pages;
pub mod program_memory;
pub mod queue;
mod robust_futex;
pub mod sandbox;
pub mod settings;
pub mod side_stack;
pub mod thread;
pub mod word_map;
