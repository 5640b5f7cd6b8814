//! What the program itself says: where its regions are, and when to record calls.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hook::Module;

use super::frames::Frame;
use super::tell::{End, close, open};
use super::{Traced, vampir};
use crate::start::settings;
use crate::table::{Table, mix};
use crate::thread::Thread;
use crate::{abi, recording, state};

/// Whether the process does the opposite of what `RECORD_CALLS` says.
static TOGGLED: AtomicBool = AtomicBool::new(false);
/// By a 64-bit hash of the name.
static REGIONS: Table = Table::new();

#[inline(always)]
fn is_on(thread: &Thread) -> bool {
    settings().is_some_and(|settings| settings.record_calls != TOGGLED.load(Relaxed)) && !thread.calls_off.get()
}

/// Whether the process records calls, and sets no limit on them.
#[inline(always)]
pub fn is_plain() -> bool {
    settings().is_some_and(|settings| {
        settings.record_calls != TOGGLED.load(Relaxed) && settings.call_depth as u64 | settings.min_duration_ns == 0
    })
}

/// Whether the trace gets a call that is within `depth` others.
#[inline(always)]
pub fn is_recording(thread: &Thread, depth: usize) -> bool {
    let is_shallow = settings().is_some_and(|settings| depth <= settings.call_depth.wrapping_sub(1));
    is_on(thread) && is_shallow && recording::is_on()
}

fn switch(change: impl FnOnce(&Thread)) {
    let (thread, before) = (Thread::current(), is_on(Thread::current()));
    change(thread);
    if is_on(thread) != before {
        vampir::switched(!before);
    }
}

/// Turns the process's recording of calls off if it is on, and on if it is off.
pub fn toggle() {
    switch(|_| {
        TOGGLED.fetch_not(Relaxed);
        state::end_era();
    });
}

fn region(name: &[u8]) -> Option<&'static Traced> {
    let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
    let hash = name.chunks(8).fold(name.len() as u64, |hash, bytes| mix(hash, word(bytes)));
    if REGIONS.get(hash) == 0 {
        state::with(|state| {
            if REGIONS.get(hash) == 0 {
                let region = Traced::leak(0, name, "");
                REGIONS.set(hash, std::ptr::from_ref(region) as u64, &mut state.tables);
            }
        });
    }
    // SAFETY: it is 0, or was set above.
    unsafe { (REGIONS.get(hash) as *const Traced).as_ref() }
}

/// Does what one of the `abi::MARK_` numbers says.
///
/// # Safety
///
/// For a region, `name` must point to `length` bytes.
pub unsafe extern "C" fn mark(what: u32, name: *const u8, length: usize) {
    let thread = Thread::current();
    // SAFETY: the caller's promise.
    let named = || (!thread.hub.is_sheltered()).then(|| region(unsafe { std::slice::from_raw_parts(name, length) }))?;
    match what {
        abi::MARK_ENTER => {
            let (is_recorded, function) = (is_recording(thread, thread.frames.depth()), named());
            let frame = Frame { function, is_recorded, is_chosen: true, ..Frame::BLANK };
            function.inspect(|region| _ = open(thread, region, frame, &[0; 6]));
        }
        abi::MARK_EXIT => {
            let find = |region| thread.frames.outwards().find(|(_, frame)| frame.is(region, Frame::NOWHERE));
            if let Some((index, _)) = named().and_then(find) {
                close(thread, index, End::Passed);
            }
        }
        abi::MARK_THREAD_OFF | abi::MARK_THREAD_ON => {
            switch(|thread| thread.calls_off.set(what == abi::MARK_THREAD_OFF))
        }
        abi::MARK_PROCESS_OFF | abi::MARK_PROCESS_ON => {
            let wanted = what == abi::MARK_PROCESS_ON;
            switch(|_| {
                TOGGLED.store(settings().is_some_and(|settings| settings.record_calls != wanted), Relaxed);
                state::end_era();
            });
        }
        _ => {}
    }
}

/// Lets a module that was built with `agent.h` reach [`mark`]. Its note says where it looks for that.
pub fn connect(module: &Module) {
    if let Some(body) = module.note(abi::MARK_NOTE).and_then(<[u8]>::first_chunk) {
        let variable = body.as_ptr().wrapping_offset(i32::from_ne_bytes(*body) as isize);
        // SAFETY: the header defines a pointer to such a function there.
        unsafe { variable.cast::<unsafe extern "C" fn(_, _, _)>().cast_mut().write_volatile(mark) };
    }
}
