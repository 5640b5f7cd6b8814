//! Heap events: `install` finds the allocators' `functions` in each module, and leads them to the `handlers`
//! or their `plain` forms.
//! Subscribers can `intercept` a call, and their own calls are `divert`ed. Settings can `sample` the blocks, and `align` them.

mod align;
mod divert;
mod functions;
mod handlers;
mod install;
mod intercept;
mod plain;
mod sample;
mod scope;
mod target;

pub use self::align::USUAL_ALIGNMENT;
pub use self::divert::{PutOff, arm, hand_over};
pub use self::functions::FUNCTIONS;
pub use self::install::{Hooks, patch, pin_mmap_threshold};
pub use self::sample::{Sampler, is_gated};
pub use self::scope::{Scope, in_allocator};
