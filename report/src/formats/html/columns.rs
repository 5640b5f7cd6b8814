//! Long lists of numbers, as zigzag varints.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::DeflateEncoder;
use serde_json::{Value, json};

#[derive(Default)]
pub struct Columns {
    /// Each one's name and length, and whether it is stored as differences.
    lengths: Vec<(String, usize, bool)>,
    bytes: Vec<u8>,
}

impl Columns {
    fn push(&mut self, name: &str, values: impl Iterator<Item = u64>, has_differences: bool) {
        let mut count = 0;
        for value in values.map(u64::cast_signed) {
            prost::encoding::encode_varint(((value << 1) ^ (value >> 63)).cast_unsigned(), &mut self.bytes);
            count += 1;
        }
        self.lengths.push((name.into(), count, has_differences));
    }

    /// A value that has wrapped below zero reads as negative.
    pub fn add(&mut self, name: &str, values: impl Iterator<Item = u64>) {
        self.push(name, values, false);
    }

    /// For values that are near the one before.
    pub fn add_rising(&mut self, name: &str, values: impl Iterator<Item = u64>) {
        let mut before = 0;
        self.push(name, values.map(|value| value.wrapping_sub(std::mem::replace(&mut before, value))), true);
    }

    pub fn lengths(&self) -> Value {
        json!(self.lengths)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

pub fn packed(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::new(3));
    encoder.write_all(bytes)?;
    encoder.finish()
}
