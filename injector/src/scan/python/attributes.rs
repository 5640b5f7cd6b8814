//! Reads the names and values in a dictionary, a class or an instance.

use super::objects::{MAX_NAME_CHARACTERS, Objects, field, flag};
use crate::scan::memory::Memory;

/// An object with more attributes than this uses them as a table, and their names are the program's data.
const MAX_ATTRIBUTES: u64 = 1000;
/// The most names that are read of a module, and the most modules.
const MAX_ENTRIES: u64 = 50_000;
/// The size of a `PyMemberDef`, and its types for a reference.
const MEMBER_BYTES: u64 = 40;
const OBJECT_MEMBERS: [u32; 2] = [6, 16];

/// A name, and the address of its value.
pub type Attribute = (String, u64);

impl Objects {
    pub fn string(&mut self, memory: &mut Memory<'_>, object: u64) -> Option<String> {
        (self.type_at(memory, object)?.flags & flag::IS_STRING != 0).then_some(())?;
        let length = self.field(memory, object, 0)?.min(MAX_NAME_CHARACTERS as u64);
        let state = self.field(memory, object, 16)? >> self.interpreter.kind_bit;
        let width = Some(state & 7).filter(|width| [1, 2, 4].contains(width) && state & 8 != 0)?;
        let data = object + if state & 16 != 0 { self.interpreter.ascii_bytes } else { self.interpreter.compact_bytes };
        let character = |index: u64| {
            let mut bytes = (0..width).rev().map(|byte| memory.byte(data + index * width + byte));
            char::from_u32(bytes.try_fold(0, |value, byte| Some(value << 8 | u32::from(byte?)))?)
        };
        (0..length).map(character).collect()
    }

    /// The entries of a `PyDictKeysObject` whose keys are strings. Their values are in the array at `values`, if there is one.
    fn keyed(&mut self, memory: &mut Memory<'_>, keys: u64, values: Option<u64>, most: u64) -> Option<Vec<Attribute>> {
        let second = memory.word(keys.checked_add(8)?)?;
        let (count, first, entry_bytes) = if self.interpreter.minor < 11 {
            let index_bytes = 1 << (u64::from(second > 0xff) + u64::from(second > 0xffff));
            (memory.word(keys + 32)?, (keys + 40).checked_add(second.checked_mul(index_bytes)?)?, 24)
        } else {
            let [_, index_bits, kind, ..] = second.to_le_bytes();
            (memory.word(keys + 24)?, keys + 32 + (1 << index_bits.min(40)), if kind == 0 { 24 } else { 16 })
        };
        let entry = |index: u64| {
            // An entry ends with its key and its value.
            let key = first.checked_add((index + 1) * entry_bytes - 16)?;
            let value = memory.word(values.map_or(key + 8, |values| values.wrapping_add(8 * index)))?;
            let key = memory.word(key).filter(|_| value != 0)?;
            Some((self.string(memory, key)?, value))
        };
        (count <= most).then(|| (0..count).filter_map(entry).collect())
    }

    /// Where the array is in a `PyDictValues`.
    fn array_in(&self, values: u64) -> u64 {
        values.wrapping_add(if self.interpreter.minor >= 13 { 8 } else { 0 })
    }

    fn entries_up_to(&mut self, memory: &mut Memory<'_>, dict: u64, most: u64) -> Option<Vec<Attribute>> {
        (self.type_at(memory, dict)?.flags & flag::IS_DICT != 0).then_some(())?;
        let keys = self.field(memory, dict, 16)?;
        let values = Some(self.field(memory, dict, 24)?).filter(|&values| values != 0);
        self.keyed(memory, keys, values.map(|values| self.array_in(values)), most)
    }

    /// The entries of a dictionary whose keys are strings, in order.
    pub fn entries(&mut self, memory: &mut Memory<'_>, dict: u64) -> Vec<Attribute> {
        self.entries_up_to(memory, dict, MAX_ENTRIES).unwrap_or_default()
    }

    /// The address of an object's dictionary, and of the values that it keeps without one. Either may be 0.
    fn storage(&mut self, memory: &mut Memory<'_>, object: u64, of_type: u64, flags: u64) -> Option<[u64; 2]> {
        let mut before = |bytes: u64| memory.word(object.checked_sub(bytes)?);
        Some(match self.interpreter.minor {
            _ if flags & flag::MANAGED_DICT == 0 => {
                let offset = self.field(memory, of_type, field::DICT_OFFSET)?;
                [memory.word(object + Some(offset).filter(|offset| (1..1 << 20).contains(offset))?)?, 0]
            }
            ..=11 => [before(24)?, before(32)?],
            12 => before(24).map(|either| if either & 1 == 1 { [0, either.wrapping_add(1)] } else { [either, 0] })?,
            _ => {
                let dict = before(if self.interpreter.is_free_threaded { 8 } else { 24 })?;
                let inline = object.checked_add(self.field(memory, of_type, field::BASIC_SIZE)?)?;
                let is_valid = flags & flag::INLINE_VALUES != 0 && memory.byte(inline + 3)? != 0;
                [dict, if is_valid { inline } else { 0 }]
            }
        })
    }

    /// The dictionary of an object that has made one.
    pub fn dictionary(&mut self, memory: &mut Memory<'_>, object: u64) -> Option<u64> {
        let &super::objects::Type { address, flags, .. } = self.type_at(memory, object)?;
        if flags & flag::IS_TYPE != 0 {
            return self.field(memory, object, field::DICT);
        }
        self.storage(memory, object, address, flags).map(|[dict, _]| dict).filter(|&dict| dict != 0)
    }

    /// The attributes in an object's `__slots__`.
    fn slots(&mut self, memory: &mut Memory<'_>, object: u64, of_type: u64) -> Vec<Attribute> {
        let mut found = Vec::new();
        for base in self.bases(memory, of_type) {
            let is_class = self.field(memory, base, field::FLAGS).is_some_and(|flags| flags & flag::HEAP_TYPE != 0);
            let Some(table) = self.field(memory, base, field::MEMBERS).filter(|_| is_class) else { continue };
            for member in (0..MAX_ATTRIBUTES).map(|index| table.wrapping_add(index * MEMBER_BYTES)) {
                let [name, kind, offset] = [0, 8, 16].map(|at| memory.word(member.wrapping_add(at)).unwrap_or(0));
                if name == 0 {
                    break;
                }
                let value =
                    memory.word(object.wrapping_add(offset)).filter(|_| OBJECT_MEMBERS.contains(&(kind as u32)));
                found.extend(value.map(|value| (memory.c_string(name, MAX_NAME_CHARACTERS), value)));
            }
        }
        found
    }

    /// The attributes that an instance or a class has itself.
    pub fn attributes(&mut self, memory: &mut Memory<'_>, object: u64) -> Vec<Attribute> {
        let Some(&super::objects::Type { address, flags, .. }) = self.type_at(memory, object) else {
            return Vec::new();
        };
        let shared = match self.storage(memory, object, address, flags) {
            Some([_, values]) if values != 0 => {
                // A class's `ht_cached_keys` is the fourth field after its table for buffers, which has two.
                let keys =
                    self.field(memory, address, field::AS_BUFFER).and_then(|table| memory.word(table.checked_add(40)?));
                keys.and_then(|keys| self.keyed(memory, keys, Some(self.array_in(values)), MAX_ATTRIBUTES))
            }
            _ => None,
        };
        let in_dictionary =
            || self.dictionary(memory, object).and_then(|dict| self.entries_up_to(memory, dict, MAX_ATTRIBUTES));
        let mut found = shared.or_else(in_dictionary).unwrap_or_default();
        found.extend(self.slots(memory, object, address));
        found
    }
}
