//! What the heap's hooks keep for each thread.

use super::sample::Sampler;
use crate::record::allocator_scope::has_gates;
use crate::sys::fast_path::{self, Epoch, Validation};
use crate::sys::lock;
use crate::sys::thread::static_thread_local;

/// All zeros is a thread that has made no heap call.
pub struct Local {
    /// The epoch in which it last saw that the process has no subscriber.
    pub validation: Validation,
    pub sampler: Sampler,
}

static_thread_local!(Local, "inject_heap_local");

impl Local {
    /// Lets this thread take the fast path, and all threads pass sampling's gates, if the process has no subscriber.
    #[cold]
    pub fn validate(&self, has_subscribers: impl FnOnce() -> bool) {
        let Some(epoch) = Epoch::current().filter(|_| !has_subscribers()) else { return };
        self.validation.set(epoch);
        if has_gates() {
            lock::hold(|| fast_path::open_gates(epoch));
        }
    }
}
