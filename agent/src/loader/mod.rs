//! Follows which modules are loaded, and tells each [`Source`] of events of a load, an unload, a fork and the exit.
//!
//! `modules` finds and `classify` describes them. `system_calls` patches their system-call sites for the sources that
//! want those, and `dlopen` uses the loader's own sites to learn when to look.
//! `attach` patches their functions, and `jump_cache` saves it a search of their code.

mod attach;
mod classify;
mod dlopen;
mod jump_cache;
mod modules;
mod source;
pub mod system_calls;

pub use self::attach::{attach, attach_where_possible};
pub use self::classify::holds_agent;
pub use self::dlopen::{DynamicLoader, before_constructors, discover_in_running_process};
pub use self::jump_cache::jump_targets;
pub use self::modules::{discover_modules, forget_hooks, hookable_modules, patcher, pin, threads};
pub use self::source::{
    Source, SyscallHandler, after_fork, before_exit, before_new_image, call_names, can_deliver, enable, set_sources,
};
