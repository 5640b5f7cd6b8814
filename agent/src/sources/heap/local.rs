//! What the heap's hooks keep for each thread.

use crate::record::sample::Sampler;
use crate::sys::thread::static_thread_local;

/// All zeros is a thread that has made no heap call.
pub struct Local {
    pub sampler: Sampler,
}

static_thread_local!(Local, "inject_heap_local");
