//! Reads CPython's heap: the blocks in its `pools`, the `objects` in those, their `attributes`, and their `names`.
//!
//! Any word may be stale or half written, since a thread can have been stopped anywhere. So every read may fail.

mod attributes;
mod names;
mod objects;
mod pools;

pub use self::names::names;
pub use self::objects::Objects;
pub use self::pools::walk_pools;
