//! What all the writers of one image share, and where lost events are counted.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use protocol::attach::Lease;
use rustix::io::Errno;
use trace::clock::Clock;
use trace::folder::ImageFiles;
use trace::live::{Slot, Status};

use crate::sys::sandbox;

/// The files and clock of an image. It is never freed.
pub struct Image {
    pub files: ImageFiles,
    pub clock: Clock,
    pub status: &'static Status,
    /// The slot that holds the status.
    pub first_slot: &'static Slot,
    /// Present if an attacher records it.
    pub lease: Option<Lease>,
}

/// The latest image whose files could be made. A child that cannot make its own counts its losses in its parent's.
static LATEST: AtomicPtr<Image> = AtomicPtr::new(ptr::null_mut());

impl Image {
    /// Makes this the image that losses are counted in.
    pub fn into_latest(self) -> &'static Self {
        let image = Box::leak(Box::new(self));
        LATEST.store(image, Release);
        image
    }

    /// Whether recording is to stop: the launcher has said so, or the attacher is gone. It stays so.
    pub fn is_over(&self) -> bool {
        self.status.is_let_go() || self.lease.is_some_and(|lease| lease.holder().is_none())
    }
}

/// The latest image, while the process writes a trace.
pub fn latest() -> Option<&'static Image> {
    // SAFETY: the pointer is null or from a leaked box.
    unsafe { LATEST.load(Acquire).as_ref() }
}

/// Makes [`is_on`] false.
pub fn turn_off() {
    LATEST.store(ptr::null_mut(), Release);
}

/// Whether the process writes a trace. An agent that only serves subscribers does not, nor one that has been let go.
#[inline(always)]
pub fn is_on() -> bool {
    !LATEST.load(Acquire).is_null()
}

/// Counts an event that could not be recorded.
#[cold]
pub fn count_lost(cause: Errno) {
    if let Some(image) = latest().filter(|image| !image.is_over()) {
        image.status.lose(cause);
    }
}

/// Counts an event that a hook has passed on unseen, because its thread is foreign or a seccomp filter has stopped all hooks.
#[cold]
pub fn count_foreign() {
    count_lost(if sandbox::is_confined() { Errno::PERM } else { Errno::NOTSUP });
}
