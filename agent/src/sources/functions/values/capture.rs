//! Builds the record of an entry or an exit, with its values.

use hook::Call;
use trace::values::{UNREAD, text_header};

use super::plan::{Capture, MAX_PARAMETERS, Place};
use super::strings;
use crate::record::own_stack;
use crate::sys::program_memory::read_value;
use crate::sys::settings::settings;

/// The head, the stamp and the stack pointer.
pub const FIXED_WORDS: usize = 3;
/// What a string takes if it cannot be read. No value needs more to be recorded at all.
const LEAST_WORDS: usize = 2;
/// It is built on the program's stack, which may be small.
const MAX_WORDS: usize = 160;
const _: () = assert!(FIXED_WORDS + LEAST_WORDS * MAX_PARAMETERS < MAX_WORDS);

fn word_at(place: Place, call: &Call) -> Option<usize> {
    match place {
        Place::Integer(rank) => call.integer_register(rank.into()),
        Place::IntegerResult => Some(call.result()),
        // SAFETY: the handlers of traced functions run with the vector registers saved.
        Place::Float(rank) => Some(unsafe { call.float_register(rank.into()) } as usize),
        Place::FloatResult => word_at(Place::Float(0), call),
        Place::Constant(value) => Some(value as usize),
        Place::Stack(offset) => {
            let stack_pointer = call.caller().stack_pointer;
            let address = stack_pointer.checked_add(offset)?;
            match own_stack::around(stack_pointer) {
                // SAFETY: the word is on the part of the thread's own stack that is known to be readable.
                Some(known) if address < known.end - 7 => Some(unsafe { (address as *const usize).read_unaligned() }),
                _ => read_value(address),
            }
        }
    }
}

/// A record under construction.
struct Record {
    words: [u64; MAX_WORDS],
    length: usize,
}

impl Record {
    fn push(&mut self, word: u64) {
        self.words[self.length] = word;
        self.length += 1;
    }

    /// Adds a string, of a known `length` or else up to its NUL, and leaves `reserved` words free.
    fn push_text(&mut self, address: usize, length: Option<usize>, reserved: usize) {
        let room = &mut self.words[self.length + 1..MAX_WORDS - reserved];
        // SAFETY: the bytes are those of the words, and any bytes are valid for both.
        let room = unsafe { std::slice::from_raw_parts_mut(room.as_mut_ptr().cast::<u8>(), size_of_val(room)) };
        // One byte more shows whether the string ends at the limit.
        let most = settings().map_or(0, |settings| settings.string_length).min(room.len() - 1);
        let wanted = length.map_or(most + 1, |length| length.min(most));
        let copied = if most == 0 { 0 } else { strings::copy(address, &mut room[..wanted], length.is_none()) };
        if copied == 0 && length != Some(0) {
            self.push(UNREAD);
            return self.push(address as u64);
        }
        let whole = length.or_else(|| room[..copied].iter().position(|&byte| byte == 0));
        let kept = whole.unwrap_or(copied).min(copied).min(most);
        // What lies after the string is none of the trace's business.
        room[kept..wanted].fill(0);
        self.push(text_header(kept, whole != Some(kept)));
        self.length += kept.div_ceil(8);
    }

    /// Adds the values, up to the first whose place cannot be read.
    fn capture(&mut self, captures: &[Capture], call: &Call) -> Option<()> {
        for (index, &capture) in captures.iter().enumerate() {
            let reserved = LEAST_WORDS * (captures.len() - index - 1);
            match capture {
                Capture::Word(place) => self.push(word_at(place, call)? as u64),
                Capture::CString(place) => self.push_text(word_at(place, call)?, None, reserved),
                Capture::Str { pointer, length } => {
                    self.push_text(word_at(pointer, call)?, Some(word_at(length, call)?), reserved);
                }
            }
        }
        Some(())
    }
}

/// Gives `finish` a record that has a call's values, after [`FIXED_WORDS`] that are still to be filled in.
#[inline(never)]
pub fn with_record(captures: &[Capture], call: &Call, finish: &mut dyn FnMut(&mut [u64])) {
    let mut record = Record { words: [0; MAX_WORDS], length: FIXED_WORDS };
    record.capture(captures, call);
    finish(&mut record.words[..record.length]);
}
