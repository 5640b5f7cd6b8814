//! What the program itself says through `agent.h` or the Rust API: where its regions are, and when to record calls.

use hook::Module;

use super::emit::{End, close, open};
use super::local::Local;
use super::shadow_stack::Frame;
use super::traced::Traced;
use super::{fast_path, switches};
use crate::record;
use crate::subscribe::{self, abi};
use crate::sys::word_map::{WordMap, mix};
use crate::sys::{foreign, lock};

/// The address of each region's [`Traced`], by a 64-bit hash of its name.
static REGIONS: WordMap = WordMap::new();

fn region(name: &[u8]) -> Option<&'static Traced> {
    let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
    let hash = name.chunks(8).fold(name.len() as u64, |hash, bytes| mix(hash, word(bytes)));
    if REGIONS.get(hash) == 0 {
        lock::with(|held| {
            if REGIONS.get(hash) == 0 {
                let region = Traced::leak(0, name, "", None, fast_path::exit_hook);
                REGIONS.set(held, hash, std::ptr::from_ref(region) as u64);
            }
        });
    }
    // SAFETY: the value is 0, or the address of a `Traced`, which is never freed.
    unsafe { (REGIONS.get(hash) as *const Traced).as_ref() }
}

/// Does what one of the `abi::MARK_` numbers says.
///
/// # Safety
///
/// For a region, `name` must point to `length` bytes.
pub unsafe extern "C" fn mark(what: u32, name: *const u8, length: usize) {
    if !foreign::is_native() {
        return record::count_foreign();
    }
    let thread = Local::current();
    let named_region = || {
        // SAFETY: this is called only for a region, whose name has `length` bytes.
        let name = unsafe { std::slice::from_raw_parts(name, length) };
        if subscribe::Local::current().is_in_callback() { None } else { region(name) }
    };
    match what {
        abi::MARK_ENTER => {
            let is_recorded = switches::is_recording(thread, thread.frames.depth());
            if let Some(region) = named_region() {
                let frame = Frame { function: Some(region), is_recorded, is_chosen: true, ..Frame::BLANK };
                open(thread, region, frame, None);
            }
        }
        abi::MARK_EXIT => {
            let find = |region| thread.frames.outwards().find(|(_, frame)| frame.is(region, Frame::NOWHERE));
            if let Some((index, _)) = named_region().and_then(find) {
                close(thread, index, End::WithoutResult);
            }
        }
        abi::MARK_THREAD_OFF | abi::MARK_THREAD_ON => switches::switch_thread(what == abi::MARK_THREAD_ON),
        abi::MARK_PROCESS_OFF | abi::MARK_PROCESS_ON => switches::switch_process(what == abi::MARK_PROCESS_ON),
        _ => {}
    }
}

/// Lets a module that was built with `agent.h` reach [`mark`]. Its note says where it looks for that function.
pub fn connect(module: &Module) {
    if let Some(body) = module.note(abi::MARK_NOTE).and_then(<[u8]>::first_chunk) {
        let variable = body.as_ptr().wrapping_offset(i32::from_ne_bytes(*body) as isize);
        // SAFETY: the header defines a pointer to such a function there.
        unsafe { variable.cast::<unsafe extern "C" fn(_, _, _)>().cast_mut().write_volatile(mark) };
    }
}
