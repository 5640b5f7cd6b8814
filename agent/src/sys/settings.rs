//! The settings of this process. They are fixed before the first hook is installed, and change only for a new attachment.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use protocol::settings::Settings;

/// Null, or a leaked box.
static SETTINGS: AtomicPtr<Settings> = AtomicPtr::new(ptr::null_mut());

/// The settings, or `None` if the agent has not started.
#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    // SAFETY: the pointer is null, or to settings that are never changed or freed.
    unsafe { SETTINGS.load(Acquire).as_ref() }
}

/// Fixes the settings to what `read` returns, unless they are fixed already.
pub fn get_or_init(read: impl FnOnce() -> Settings) -> &'static Settings {
    settings().unwrap_or_else(|| {
        let own = &*Box::leak(Box::new(read()));
        let _ = SETTINGS.compare_exchange(ptr::null_mut(), ptr::from_ref(own).cast_mut(), AcqRel, Acquire);
        settings().unwrap_or(own)
    })
}

/// Puts other settings in place. A hook that is under way may still use the old ones.
pub fn replace(new: Settings) {
    SETTINGS.store(Box::leak(Box::new(new)), Release);
}
