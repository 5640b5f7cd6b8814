//! What the agent knows about code objects: each one's number in the trace, and its lines.
//!
//! Their addresses are reused, so the agent stands in for the type's `tp_dealloc`, and forgets an object there.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use trace::message::{self, Message};

use super::layout::{Layout, Position};
use super::lines::Lines;
use super::memory::Memory;
use crate::record;
use crate::sys::fork;
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::program_memory::read_value;
use crate::sys::word_map::WordMap;

/// Characters kept of a function's name or a file's. Both together fit in one record, at four bytes each.
const MAX_CHARACTERS: usize = 2000;

/// The address of the [`Code`] for each code object's.
static CODES: WordMap = WordMap::new();
static LAST_NUMBER: Guarded<u32> = Guarded::new(0);
/// The address of `PyCode_Type`, once its `tp_dealloc` is the agent's, and the function that was there.
static CODE_TYPE: Guarded<usize> = Guarded::new(0);
static DEALLOC: AtomicUsize = AtomicUsize::new(0);
/// Counts the code objects that have ended: all, and those with each hash of their address.
static GENERATION: AtomicU64 = AtomicU64::new(0);
static GENERATIONS: [AtomicU64; 128] = [const { AtomicU64::new(0) }; _];

pub struct Code {
    pub number: u32,
    /// The serial number of the last image in which the trace was told of it.
    image: AtomicU32,
    /// The offset of the first instruction at which a frame is whole, in bytes.
    pub first_traceable: i64,
    pub lines: Lines,
}

/// Changes whenever an address may have come to mean other code.
#[inline(always)]
pub fn generation() -> u64 {
    GENERATION.load(Acquire)
}

#[inline(always)]
fn counter_of(object: usize) -> &'static AtomicU64 {
    &GENERATIONS[object.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - GENERATIONS.len().ilog2())]
}

/// Changes whenever this address may have.
#[inline(always)]
pub fn generation_of(object: usize) -> u64 {
    counter_of(object).load(Acquire)
}

/// Forgets all code, unless the agent has gone on hearing of each object's end. It has if this is the interpreter that it
/// had let go of, and not one that was loaded anew.
pub fn forget_unless_watched(held: Held<'_>, layout: &Layout) {
    let mut code_type = CODE_TYPE.borrow_mut(held);
    let dealloc = read_value::<usize>(code_type.wrapping_add(layout.type_dealloc()));
    if *code_type != 0 && dealloc != Some(on_dealloc as *const () as usize) {
        CODES.clear_where(held, &|_| true);
        *code_type = 0;
        GENERATIONS.iter().chain([&GENERATION]).for_each(|counter| _ = counter.fetch_add(1, Release));
    }
}

unsafe extern "C-unwind" fn on_dealloc(object: usize) {
    if let code @ 1.. = CODES.take(object as u64) {
        counter_of(object).fetch_add(1, Release);
        GENERATION.fetch_add(1, Release);
        // SAFETY: the map has the address of a leaked box. Only a thread that is running the code looks at that.
        lock::hold(|| drop(unsafe { Box::from_raw(code as *mut Code) }));
    }
    // SAFETY: it is the type's own `tp_dealloc`, which the interpreter meant to call.
    unsafe { std::mem::transmute::<usize, unsafe extern "C-unwind" fn(usize)>(DEALLOC.load(Acquire))(object) }
}

/// Reads objects that a frame of the calling thread keeps alive.
pub struct Reader<'a> {
    pub layout: &'a Layout,
    pub memory: &'a mut Memory,
}

impl Reader<'_> {
    /// What is known about a code object, which the trace has then been told of. It lasts while the frame does.
    #[inline(always)]
    pub fn code<'frame>(&mut self, object: usize) -> Option<&'frame Code> {
        // SAFETY: the value is 0 or the address of a box, which is freed only with the object.
        let known = || unsafe { (CODES.get(object as u64) as *const Code).as_ref() };
        let defined = || known().filter(|code| code.image.load(Acquire) == fork::image_serial());
        defined().or_else(|| lock::with(|held| defined().or_else(|| self.define(held, object, known()))).flatten())
    }

    #[cold]
    fn define<'frame>(&mut self, held: Held<'_>, object: usize, known: Option<&'frame Code>) -> Option<&'frame Code> {
        self.watch_type_of(held, object)?;
        let name = String::from_utf8_lossy(&self.text(object + self.layout.code_name)?).into_owned();
        let file = self.text(object + self.layout.code_file)?;
        let code = match known {
            Some(code) => code,
            None => &*Box::leak(Box::new(self.describe(held, object)?)),
        };
        record::message(held, Message::Code(message::Code { number: code.number, name, file }));
        code.image.store(fork::image_serial(), Release);
        CODES.set(held, object as u64, std::ptr::from_ref(code) as u64);
        Some(code)
    }

    /// Makes sure that the object is code, and that the agent will hear of its end.
    fn watch_type_of(&mut self, held: Held<'_>, object: usize) -> Option<()> {
        let own_type: usize = self.memory.read(object.wrapping_add(self.layout.object_type()))?;
        let mut code_type = CODE_TYPE.borrow_mut(held);
        if *code_type == 0 {
            let name = self.memory.read(own_type.wrapping_add(self.layout.type_name()))?;
            (self.memory.read(name) == Some(*b"code\0")).then_some(())?;
            // SAFETY: this is `PyCode_Type`, which is writable, and whose `tp_dealloc` the interpreter only reads.
            let dealloc = unsafe { AtomicUsize::from_ptr((own_type + self.layout.type_dealloc()) as *mut usize) };
            DEALLOC.store(dealloc.load(Relaxed), Release);
            dealloc.store(on_dealloc as *const () as usize, Release);
            *code_type = own_type;
        }
        (own_type == *code_type).then_some(())
    }

    fn describe(&mut self, held: Held<'_>, object: usize) -> Option<Code> {
        let Self { layout, memory } = self;
        let table: usize = memory.read(object + layout.code_lines)?;
        let length = memory.read(table.wrapping_add(layout.object_bytes))?;
        // SAFETY: the code object keeps its table alive.
        let table = unsafe { memory.bytes(table + layout.after_hash(), length) }?;
        let lines = Lines::decode(layout.line_table, table, memory.read(object + layout.code_first_line)?);
        let first_traceable = match layout.position {
            Position::Index { .. } => i64::MIN,
            Position::Pointer(bytecode) => 2 * i64::from(memory.read::<u32>(object + bytecode.first_traceable)?),
        };
        let mut number = LAST_NUMBER.borrow_mut(held);
        *number = number.checked_add(1)?;
        Some(Code { number: *number, image: AtomicU32::new(0), first_traceable, lines })
    }

    /// The `str` that a field points to, as UTF-8. The bytes of a file's name that were not UTF-8 are given back as they were.
    fn text(&mut self, field: usize) -> Option<Vec<u8>> {
        let Self { layout, memory } = self;
        let object: usize = memory.read(field)?;
        let length = memory.read::<usize>(object.wrapping_add(layout.object_bytes))?.min(MAX_CHARACTERS);
        let state = memory.read::<u32>(object + layout.after_hash())? >> layout.kind_bit;
        let width = Some(state as usize & 7).filter(|width| [1, 2, 4].contains(width))?;
        let is_compact = state & 8 != 0;
        let is_ascii = state & 16 != 0;
        let data = match (is_compact, is_ascii) {
            (true, true) => object + layout.ascii_bytes,
            (true, false) => object + layout.compact_bytes,
            (false, _) => memory.read(object + layout.compact_bytes)?,
        };
        let mut text = Vec::with_capacity(length);
        // SAFETY: the code object keeps its strings alive.
        for unit in unsafe { memory.bytes(data, length * width) }?.chunks(width) {
            match unit.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte)) {
                byte @ (0..0x80 | 0xdc80..=0xdcff) => text.push(byte as u8),
                other => {
                    let character = char::from_u32(other).unwrap_or(char::REPLACEMENT_CHARACTER);
                    text.extend(character.encode_utf8(&mut [0; 4]).bytes());
                }
            }
        }
        Some(text)
    }
}
