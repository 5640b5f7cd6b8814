//! The words through which an image and its launcher arrange a scan of its memory.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// All zeros is no scan, and no request for one.
#[repr(C)]
pub struct Turnstile {
    /// The address, in the process, of the request that a thread is waiting on.
    request: AtomicU64,
    is_closed: AtomicU32,
    heartbeat: AtomicU32,
}

impl Turnstile {
    /// Posts a request, unless another is there. Returns whether it has.
    pub fn ask(&self, address: u64) -> bool {
        self.request.compare_exchange(0, address, SeqCst, SeqCst).is_ok()
    }

    /// The address of the request that is waiting.
    pub fn request(&self) -> Option<u64> {
        Some(self.request.load(SeqCst)).filter(|&address| address != 0)
    }

    /// Takes a request away, which lets its thread go on.
    pub fn withdraw(&self, address: u64) {
        let _ = self.request.compare_exchange(address, 0, SeqCst, SeqCst);
    }

    /// Whether threads must wait before they move or unmap memory.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst) != 0
    }

    /// Has them wait, or no longer.
    pub fn close(&self, is_closed: bool) {
        self.is_closed.store(is_closed.into(), SeqCst);
    }

    /// A number that changes for as long as the launcher lives.
    pub fn heartbeat(&self) -> u32 {
        self.heartbeat.load(Relaxed)
    }

    /// Changes that number.
    pub fn beat(&self) {
        self.heartbeat.fetch_add(1, Relaxed);
    }
}
