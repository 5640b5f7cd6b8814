//! The agent's part in the launcher's scan for leaks: it asks for one, keeps out of its way, and gives it hints.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use protocol::scan::{Caller, Request, Stage};
use trace::message::Message;
use trace::scan::{Clue, Hint};

use super::image::{self, Image};
use super::{Local as RecordLocal, message, python};
use crate::sys::lock::{self, Held};
use crate::sys::settings::settings;
use crate::sys::thread::{sleep_us, static_thread_local, without_signals};
use crate::sys::{arch, fork};

const POLL_US: u32 = 200;
/// A launcher that has shown no sign of life during this many sleeps is taken to be gone. Counting sleeps, and not time,
/// leaves out any time for which the process was stopped.
const MAX_SILENT_POLLS: u32 = 40_000;

/// The serial numbers of the latest image that has had its holders found, and of the latest whose launcher was gone.
static HAS_HOLDERS: AtomicU32 = AtomicU32::new(0);
static HAS_NO_LAUNCHER: AtomicU32 = AtomicU32::new(0);

/// All zeros is a thread whose blocks are not ignored.
struct Local {
    /// How many calls of `__lsan_disable` have not been undone.
    disabled: Cell<u32>,
}

static_thread_local!(Local, "inject_scan_local");

/// Whether the process is to be scanned.
#[inline(always)]
pub fn is_wanted() -> bool {
    settings().is_some_and(|settings| settings.leaks)
}

fn scanned_image() -> Option<&'static Image> {
    image::latest().filter(|_| is_wanted() && HAS_NO_LAUNCHER.load(Relaxed) != fork::image_serial())
}

/// Sleeps while `must_wait`, or until the launcher is gone.
fn wait(image: &Image, mut must_wait: impl FnMut() -> bool) {
    let turnstile = image.status.turnstile();
    let mut heartbeat = turnstile.heartbeat();
    let mut silent_polls = 0;
    while must_wait() && !image.is_over() {
        sleep_us(POLL_US);
        let latest = turnstile.heartbeat();
        silent_polls = if std::mem::replace(&mut heartbeat, latest) == latest { silent_polls + 1 } else { 0 };
        if silent_polls == MAX_SILENT_POLLS {
            return HAS_NO_LAUNCHER.store(fork::image_serial(), Relaxed);
        }
    }
}

/// Whether the thread is in no hook that the scan would have to wait for, and holds no lock that such a hook may need.
fn can_pause() -> bool {
    let local = RecordLocal::current();
    !local.is_recording() && local.allocator_scope.get().is_none() && !lock::is_held_here()
}

/// Must come before each call that is recorded [around a release](super::ThreadRecorder::around_release). In the middle
/// of one, the trace cannot tell where a block is. So a scan waits for those that are under way, and holds up new ones.
#[inline(always)]
pub(super) fn wait_if_scanning() {
    #[inline(never)]
    fn look() {
        if let Some(image) = scanned_image().filter(|image| image.status.turnstile().is_closed() && can_pause()) {
            wait(image, || image.status.turnstile().is_closed());
        }
    }
    if is_wanted() {
        look();
    }
}

/// Has the launcher scan the process, and waits for that. Holders are asked for only once.
pub fn ask(stage: Stage, caller: Caller) {
    lock::notice_fork();
    let Some(image) = scanned_image().filter(|_| fork::is_own_process()) else { return };
    if HAS_HOLDERS.swap(fork::image_serial(), Relaxed) == fork::image_serial() && stage == Stage::Holders {
        return;
    }
    let request = Request { stage: stage as usize, caller };
    let address = (&raw const request).expose_provenance() as u64;
    let turnstile = image.status.turnstile();
    without_signals(|| {
        // Another thread may be exiting too.
        wait(image, || !turnstile.ask(address));
        wait(image, || turnstile.request() == Some(address));
        turnstile.withdraw(address);
    });
}

/// Has the holders found if Python has begun to shut down. Its modules are still whole for a moment then.
pub fn ask_if_python_ends() {
    if python::is_present()
        && HAS_HOLDERS.load(Relaxed) != fork::image_serial()
        && python::is_finalizing()
        && can_pause()
    {
        let here = 0usize;
        let stack_pointer = &raw const here as usize;
        ask(Stage::Holders, Caller { stack_pointer, thread_pointer: arch::thread_pointer(), ..Caller::default() });
    }
}

/// Tells the scan something, if there is to be one.
pub fn hint(held: Held<'_>, clue: Clue) {
    if is_wanted() {
        message(held, Message::Hint(Hint { clue: Some(clue) }));
    }
}

/// Has the block around an address never count as lost.
pub fn ignore(address: usize) {
    lock::with(|held| hint(held, Clue::Ignore(address as u64)));
}

/// Has the blocks that the calling thread allocates from now on ignored, or undoes one such call.
pub fn ignore_new_blocks(ignores: bool) {
    Local::current().disabled.update(|depth| depth.saturating_add_signed(if ignores { 1 } else { -1 }));
}

/// Must follow the record of each new heap block, in a process that is to be scanned.
pub fn after_allocation(block: usize) {
    if Local::current().disabled.get() > 0 && block != 0 {
        ignore(block);
    }
    ask_if_python_ends();
}
