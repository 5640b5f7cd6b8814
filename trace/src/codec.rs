//! Compresses records: each field goes to a column of like values, as a difference where that is
//! small, and each column through LZ4. The encoder never allocates.

use prost::bytes::Buf;

use crate::chunk::MAX_WORDS;
use crate::record::{Head, Shape};

const COLUMNS: usize = 6;
/// No word adds more than one ten-byte varint to a column.
const COLUMN_BYTES: usize = MAX_WORDS * 10;
/// Room for any payload: the words, at worst a little longer after LZ4, and the columns' lengths.
pub const MAX_ENCODED_BYTES: usize = MAX_WORDS * 12;

/// The encoder's working memory. Any bytes will do as its first value.
#[repr(C)]
pub struct Columns([[u8; COLUMN_BYTES]; COLUMNS]);

struct Column<'a> {
    bytes: &'a mut [u8; COLUMN_BYTES],
    len: usize,
}

impl Column<'_> {
    #[inline(always)]
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.bytes[self.len] = value as u8 | 0x80;
            self.len += 1;
            value >>= 7;
        }
        self.bytes[self.len] = value as u8;
        self.len += 1;
    }

    fn word(&mut self, value: u64) {
        self.bytes[self.len..][..8].copy_from_slice(&value.to_le_bytes());
        self.len += 8;
    }
}

#[inline(always)]
fn take_varint(column: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *column.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn zigzag(difference: i64) -> u64 {
    (difference << 1 ^ difference >> 63) as u64
}

fn unzigzag(value: u64) -> u64 {
    value >> 1 ^ (value & 1).wrapping_neg()
}

/// Blocks are nearly always 16-byte aligned, so the low four bits of a difference go to the top.
fn fold_address(difference: u64) -> u64 {
    zigzag(difference as i64 >> 4) | difference << 60
}

fn unfold_address(value: u64) -> u64 {
    unzigzag(value & u64::MAX >> 4) << 4 | value >> 60
}

/// Encodes the whole records at the start of `words`, of which there are at most [`MAX_WORDS`], into
/// `out`, which has [`MAX_ENCODED_BYTES`]. Returns how many words it took and how many bytes it wrote.
pub fn encode(words: &[u64], columns: &mut Columns, out: &mut [u8]) -> (usize, usize) {
    let [mut heads, mut references, mut stamps, mut addresses, mut sizes, mut lists] =
        columns.0.each_mut().map(|bytes| Column { bytes, len: 0 });
    let (mut rest, mut last_stamp, mut last_address) = (words, 0, 0);
    while let Some(&first) = rest.first()
        && let Some(([_, stamp, operands @ ..], after)) = rest.split_at_checked(Head(first).words())
    {
        heads.varint(first & 0xffff_ffff);
        references.varint(first >> 32);
        stamps.varint(zigzag(stamp.wrapping_sub(last_stamp) as i64));
        last_stamp = *stamp;
        if Head(first).shape() == Shape::List {
            operands.iter().for_each(|&word| lists.word(word));
        } else if let [address, size @ ..] = operands {
            addresses.varint(fold_address(address.wrapping_sub(last_address)));
            last_address = *address;
            if let [size] = size {
                sizes.varint(*size);
            }
        }
        rest = after;
    }
    let mut written = 0;
    for column in [heads, references, stamps, addresses, sizes, lists] {
        let (length, body) = out[written..].split_at_mut(4);
        let packed = lz4_flex::block::compress_into(&column.bytes[..column.len], body).expect("`out` has room");
        length.copy_from_slice(&(packed as u32).to_le_bytes());
        written += 4 + packed;
    }
    (words.len() - rest.len(), written)
}

/// Decodes payloads, and keeps its buffers between them.
#[derive(Default)]
pub struct Decoder {
    columns: [Vec<u8>; COLUMNS],
}

impl Decoder {
    /// Replaces `words` with a payload's records, which must come to `count` words.
    pub fn decode(&mut self, mut payload: &[u8], count: usize, words: &mut Vec<u64>) -> Option<()> {
        let mut columns: [&[u8]; COLUMNS] = Default::default();
        for (buffer, column) in self.columns.iter_mut().zip(&mut columns) {
            buffer.resize(COLUMN_BYTES, 0);
            let length = payload.try_get_u32_le().ok()? as usize;
            let length = lz4_flex::block::decompress_into(payload.split_off(..length)?, buffer).ok()?;
            *column = &buffer[..length];
        }
        let [mut heads, mut references, mut stamps, mut addresses, mut sizes, mut lists] = columns;
        let (mut stamp, mut address) = (0u64, 0u64);
        words.clear();
        words.reserve(count);
        while words.len() < count {
            let head = Head(take_varint(&mut heads)? | take_varint(&mut references)? << 32);
            stamp = stamp.wrapping_add(unzigzag(take_varint(&mut stamps)?));
            words.extend([head.0, stamp]);
            match head.shape() {
                Shape::Bare => {}
                Shape::List => {
                    let list = lists.split_off(..usize::from(head.detail()) * 8)?;
                    words.extend(list.as_chunks().0.iter().copied().map(u64::from_le_bytes));
                }
                shape => {
                    address = address.wrapping_add(unfold_address(take_varint(&mut addresses)?));
                    words.push(address);
                    if shape == Shape::Range {
                        words.push(take_varint(&mut sizes)?);
                    }
                }
            }
        }
        (words.len() == count).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::drain::Scratch;

    fn round_trip(words: &[u64]) -> Vec<u64> {
        let (mut out, mut decoded) = (vec![0; MAX_ENCODED_BYTES], Vec::new());
        let (taken, written) = encode(words, &mut Scratch::boxed().columns, &mut out);
        Decoder::default().decode(&out[..written], taken, &mut decoded).unwrap();
        decoded
    }

    fn record() -> impl Strategy<Value = Vec<u64>> {
        let word = prop_oneof![any::<u64>(), 0..300u64, (0..1u64 << 20).prop_map(|n| (1 << 46) + n * 16)];
        (any::<u64>(), prop::collection::vec(word, 70)).prop_map(|(head, operands)| {
            let head = if head & 3 == 3 { head & !0xffc0_0000 } else { head };
            [&[head], &operands[..Head(head).words() - 1]].concat()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn records_come_back_and_a_cut_one_is_left(records in prop::collection::vec(record(), 1..100), cut in 0..2usize) {
            let words = records.concat();
            let whole = records[..records.len() - cut].concat();
            prop_assert_eq!(round_trip(&words[..words.len() - cut]), whole);
        }
    }

    #[test]
    fn a_full_chunk_of_incompressible_records_fits() {
        let mut state = 1u64;
        let mut noise = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            state ^ state >> 29
        };
        for shape in 0..3 {
            let length = 2 + shape;
            let words: Vec<u64> = (0..MAX_WORDS / length * length)
                .map(|index| if index % length == 0 { noise() & !3 | shape as u64 } else { noise() })
                .collect();
            assert_eq!(round_trip(&words), words);
        }
    }
}
