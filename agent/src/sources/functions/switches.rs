//! Whether calls are being recorded. The process and each thread have a switch, and the settings can set limits.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::local::Local;
use crate::record;
use crate::sys::fast_path;
use crate::sys::settings::settings;

/// Whether the process does the opposite of what `RECORD_CALLS` says.
static IS_TOGGLED: AtomicBool = AtomicBool::new(false);
static OBSERVER: OnceLock<fn(bool)> = OnceLock::new();

#[inline(always)]
fn is_process_on() -> bool {
    settings().is_some_and(|settings| settings.record_calls != IS_TOGGLED.load(Relaxed))
}

#[inline(always)]
fn is_on(thread: &Local) -> bool {
    is_process_on() && !thread.is_off.get()
}

/// Whether the process records calls, and sets no limit on their depth.
#[inline(always)]
pub fn records_every_depth() -> bool {
    is_process_on() && settings().is_some_and(|settings| settings.call_depth == 0)
}

/// Whether the trace gets a call that is within `depth` others.
#[inline(always)]
pub fn is_recording(thread: &Local, depth: usize) -> bool {
    let is_shallow = settings().is_some_and(|settings| depth <= settings.call_depth.wrapping_sub(1));
    is_on(thread) && is_shallow && record::is_on()
}

/// Has `observer` told whenever a thread turns its own recording on or off, by either switch. Only the first call counts.
pub fn on_switch(observer: fn(bool)) {
    let _ = OBSERVER.set(observer);
}

fn switch(change: impl FnOnce()) {
    let thread = Local::current();
    let was_on = is_on(thread);
    change();
    if let Some(observer) = OBSERVER.get().filter(|_| is_on(thread) != was_on) {
        observer(!was_on);
    }
}

/// Turns the process's recording of calls off if it is on, and on if it is off.
pub fn toggle() {
    switch(|| {
        IS_TOGGLED.fetch_not(Relaxed);
        fast_path::invalidate();
    });
}

pub fn switch_process(on: bool) {
    switch(|| {
        IS_TOGGLED.store(settings().is_some_and(|settings| settings.record_calls != on), Relaxed);
        fast_path::invalidate();
    });
}

pub fn switch_thread(on: bool) {
    switch(|| Local::current().is_off.set(!on));
}
