//! Writes Python's pickle format, with only the opcodes that PyTorch's viewer reads.
//!
//! The crates for it cannot refer to an earlier value, and would repeat a whole stack for every event.

use std::hash::Hash;

use foldhash::HashMap;

/// The values that have been written, by a key of the caller's.
pub struct Pickle<K> {
    bytes: Vec<u8>,
    memo: HashMap<K, u32>,
}

impl<K: Hash + Eq> Pickle<K> {
    /// The pickle of the one value that `write` writes.
    pub fn of(write: impl FnOnce(&mut Self)) -> Vec<u8> {
        const PROTOCOL_2: [u8; 2] = [0x80, 2];
        let mut pickle = Self { bytes: PROTOCOL_2.into(), memo: HashMap::default() };
        write(&mut pickle);
        pickle.bytes.push(b'.');
        pickle.bytes
    }

    pub fn number(&mut self, value: u64) -> &mut Self {
        // `LONG1`, in two's complement. A ninth byte keeps a large value positive.
        let length = (64 - value.leading_zeros() as usize) / 8 + 1;
        self.bytes.extend([0x8a, length as u8]);
        self.bytes.extend(&u128::from(value).to_le_bytes()[..length]);
        self
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.bytes.push(b'X');
        self.bytes.extend((text.len() as u32).to_le_bytes());
        self.bytes.extend(text.as_bytes());
        self
    }

    /// `write` writes each key and then its value.
    pub fn dictionary(&mut self, write: impl FnOnce(&mut Self)) -> &mut Self {
        self.bytes.extend(b"}(");
        write(self);
        self.bytes.push(b'u');
        self
    }

    /// Items are appended one by one, since the viewer cannot take very many at once.
    pub fn list<T>(&mut self, items: impl IntoIterator<Item = T>, mut write: impl FnMut(&mut Self, T)) -> &mut Self {
        self.bytes.push(b']');
        for item in items {
            write(self, item);
            self.bytes.push(b'a');
        }
        self
    }

    pub fn pair(&mut self, first: u64, second: u64) -> &mut Self {
        self.number(first).number(second).bytes.push(0x86);
        self
    }

    /// Writes a value the first time that its key comes, and a reference to it afterwards.
    pub fn shared(&mut self, key: K, write: impl FnOnce(&mut Self)) -> &mut Self {
        let (opcode, index) = match self.memo.get(&key) {
            Some(&index) => (b'j', index),
            None => {
                write(self);
                let index = self.memo.len() as u32;
                self.memo.insert(key, index);
                (b'r', index)
            }
        };
        self.bytes.push(opcode);
        self.bytes.extend(index.to_le_bytes());
        self
    }
}
