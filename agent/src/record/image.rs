//! What all the writers of one image share, and where lost events are counted.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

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
}

/// Whether the process writes a trace. An agent that only serves subscribers does not.
#[inline(always)]
pub fn is_on() -> bool {
    !LATEST.load(Acquire).is_null()
}

/// Counts an event that could not be recorded.
#[cold]
pub fn count_lost(cause: Errno) {
    // SAFETY: the pointer is null or from a leaked box.
    if let Some(image) = unsafe { LATEST.load(Acquire).as_ref() } {
        image.status.lose(cause);
    }
}

/// Counts an event that a hook has passed on unseen, because its thread is foreign or a seccomp filter has stopped all hooks.
#[cold]
pub fn count_foreign() {
    count_lost(if sandbox::is_confined() { Errno::PERM } else { Errno::NOTSUP });
}
