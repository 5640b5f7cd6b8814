//! Compresses records: each field goes to a column of like values, as a difference where that is
//! small. An address that has occurred shortly before is only its distance from there. A column is cut into planes, one for each byte of its values, and each goes through LZ4.
//!
//! Unlike numbers of varying length, planes cost no branch that depends on a value. The encoder never
//! allocates.

use std::hint::select_unpredictable;

use prost::bytes::{Buf, BufMut};

use crate::chunk::MAX_WORDS;
use crate::record::{Head, Shape};

const COLUMNS: usize = 6;
const COLUMN_HEADER_BYTES: usize = 11;
/// This much of a plane is tried, to see whether compressing it is worth the time.
const SAMPLE_BYTES: usize = 256;
/// Room for any payload: the words, at worst a little longer after LZ4, and the planes' lengths.
pub const MAX_ENCODED_BYTES: usize = MAX_WORDS * 12;

/// The working memory of an encoder or decoder. Any bytes will do as its first value.
#[repr(C)]
pub struct Columns {
    values: [[u64; MAX_WORDS]; COLUMNS],
    plane: [u8; MAX_WORDS],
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

/// The last 256 addresses in a chunk. Allocators hand out what has just been freed, and most blocks are short-lived.
struct Recent {
    addresses: [u64; 256],
    next: u8,
}

impl Recent {
    const NONE: Self = Self { addresses: [0; _], next: 0 };

    #[inline(always)]
    fn get(&self, distance: u8) -> u64 {
        self.addresses[usize::from(self.next.wrapping_sub(distance))]
    }

    #[inline(always)]
    fn push(&mut self, address: u64) {
        self.addresses[usize::from(self.next)] = address;
        self.next = self.next.wrapping_add(1);
    }

    /// Adds an address, and returns how far back it is there already, or 0. `places` says where the last with each hash went.
    #[inline(always)]
    fn find_and_push(&mut self, address: u64, places: &mut [u8; 1024]) -> u8 {
        let place = &mut places[(address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize];
        let distance = self.next.wrapping_sub(std::mem::replace(place, self.next));
        let found = select_unpredictable(self.get(distance) == address, distance, 0);
        self.push(address);
        found
    }
}

/// Whether a plane looks like random bytes, as those of hashes and of many arguments do. LZ4 is at its slowest on them.
fn is_noise(plane: &[u8], scratch: &mut [u8]) -> bool {
    let Some(start) = plane.get(..SAMPLE_BYTES).filter(|_| plane.len() > 4 * SAMPLE_BYTES) else { return false };
    let seen = start[..32].iter().fold(0u64, |seen, &byte| seen | 1 << (byte % 64));
    seen.count_ones() > 12
        && lz4_flex::block::compress_into(start, scratch).is_ok_and(|packed| packed > SAMPLE_BYTES * 7 / 8)
}

/// Writes an LZ4 block that is one run of literals, of which there are at least 15, and returns its length.
fn store(plane: &[u8], mut out: &mut [u8]) -> usize {
    let room = out.len();
    let more = plane.len() - 15;
    out.put_u8(15 << 4);
    out.put_bytes(255, more / 255);
    out.put_u8((more % 255) as u8);
    out.put_slice(plane);
    room - out.len()
}

/// Writes a column: its length and first value, a bit for each plane of the other values that is not
/// all zeros, and those planes. The first value is kept apart because it is no difference, and would fill every plane.
fn pack(column: &[u64], plane: &mut [u8], out: &mut [u8]) -> usize {
    let (first, rest) = column.split_first().unwrap_or((&0, &[]));
    let used = rest.iter().fold(0, |used, value| used | value).to_le_bytes();
    let plane = &mut plane[..rest.len()];
    let mut header = &mut out[..COLUMN_HEADER_BYTES];
    header.put_u16_le(column.len() as u16);
    header.put_u64_le(*first);
    header.put_u8((0..8).map(|byte| u8::from(used[byte] != 0) << byte).sum());
    let mut written = COLUMN_HEADER_BYTES;
    for byte in (0..8).filter(|&byte| used[byte] != 0) {
        crate::arch::byte_plane(rest, byte, plane);
        let (length, body) = out[written..].split_at_mut(2);
        let packed = if is_noise(plane, body) {
            store(plane, body)
        } else {
            lz4_flex::block::compress_into(plane, body).expect("`out` has room")
        };
        length.copy_from_slice(&(packed as u16).to_le_bytes());
        written += 2 + packed;
    }
    written
}

/// Undoes [`pack`], and returns the column's length.
fn unpack(payload: &mut &[u8], plane: &mut [u8], column: &mut [u64]) -> Option<usize> {
    let mut header = payload.split_off(..COLUMN_HEADER_BYTES)?;
    let length = usize::from(header.get_u16_le());
    let first = header.get_u64_le();
    let used = header.get_u8();
    column[0] = first;
    let rest = column.get_mut(1..length.max(1))?;
    rest.fill(0);
    for byte in (0..8).filter(|byte| used >> byte & 1 == 1) {
        let packed = payload.try_get_u16_le().ok()?;
        let unpacked = lz4_flex::block::decompress_into(payload.split_off(..packed.into())?, plane).ok()?;
        (unpacked == rest.len()).then_some(())?;
        rest.iter_mut().zip(&*plane).for_each(|(value, &part)| *value |= u64::from(part) << (8 * byte));
    }
    Some(length)
}

/// Which stamps may lose their low bits. Those are noise, and would be most of a trace.
#[derive(Clone, Copy)]
pub struct Rounding {
    /// No stamp is rounded down to this one or below.
    pub exact_until: u64,
    /// A power of two. A stamp is made earlier by less than this.
    pub grain: u64,
}

impl Rounding {
    /// The stamp to store for a record. The one before it had the stamp `exact`, and was stored with `stored`.
    #[inline(always)]
    fn apply(self, head: Head, stamp: u64, exact: u64, stored: u64) -> u64 {
        // After a pause, the thread may have been waiting for another process, whose events must stay before this one.
        let is_in_burst = stamp.wrapping_sub(exact) < self.grain;
        let may_round = head.is_of_block() & is_in_burst & (stored > self.exact_until);
        if may_round { stored.wrapping_add(stamp.wrapping_sub(stored) & self.grain.wrapping_neg()) } else { stamp }
    }
}

/// Encodes the whole records at the start of `words`, of which there are at most [`MAX_WORDS`], into
/// `out`, which has [`MAX_ENCODED_BYTES`]. Returns how many words it took and how many bytes it wrote.
pub fn encode(words: &[u64], rounding: Rounding, columns: &mut Columns, out: &mut [u8]) -> (usize, usize) {
    let [heads, stamps, addresses, sizes, lists, distances] = &mut columns.values;
    let mut recent = Recent::NONE;
    let mut places = [0; _];
    let mut new_addresses = 0;
    let mut records = 0;
    let mut with_address = 0;
    let mut with_size = 0;
    let mut listed = 0;
    let mut rest = words;
    let mut last_stamp = 0;
    let mut last_exact = 0;
    let mut last_address = 0;
    while let Some(&first) = rest.first()
        && let Some((record @ [_, stamp, operands @ ..], after)) = rest.split_at_checked(Head(first).words())
    {
        heads[records] = first;
        let stored = rounding.apply(Head(first), *stamp, last_exact, last_stamp);
        stamps[records] = zigzag(stored.wrapping_sub(last_stamp) as i64);
        records += 1;
        last_exact = *stamp;
        last_stamp = stored;
        rest = after;
        if Head(first).shape() == Shape::List {
            lists[listed..][..operands.len()].copy_from_slice(operands);
            listed += operands.len();
        } else if let &[address, ..] = operands {
            let distance = recent.find_and_push(address, &mut places);
            distances[with_address] = distance.into();
            // Store without a branch. If this record has no new address or no size, the next one's overwrites it.
            addresses[new_addresses] = fold_address(address.wrapping_sub(last_address));
            sizes[with_size] = record[record.len() - 1];
            with_address += 1;
            new_addresses += usize::from(distance == 0);
            with_size += operands.len() - 1;
            last_address = select_unpredictable(distance == 0, address, last_address);
        }
    }
    let filled = [
        &heads[..records],
        &stamps[..records],
        &addresses[..new_addresses],
        &sizes[..with_size],
        &lists[..listed],
        &distances[..with_address],
    ];
    let written = filled.iter().fold(0, |at, column| at + pack(column, &mut columns.plane, &mut out[at..]));
    (words.len() - rest.len(), written)
}

/// Decodes payloads, and keeps its buffers between them.
pub struct Decoder(Box<Columns>);

impl Default for Decoder {
    fn default() -> Self {
        // SAFETY: `Columns` is only arrays of integers, for which zeros are valid.
        Self(unsafe { Box::new_zeroed().assume_init() })
    }
}

impl Decoder {
    /// A payload's records, which must come to `count` words.
    pub fn decode(&mut self, mut payload: &[u8], count: usize) -> Option<Vec<u64>> {
        let Columns { values, plane } = &mut *self.0;
        let mut lengths = [0; COLUMNS];
        for (index, column) in values.iter_mut().enumerate() {
            lengths[index] = if index == COLUMNS - 1 && payload.is_empty() {
                // Format 1 has no distances, and every address is new.
                column[..lengths[2]].fill(0);
                lengths[2]
            } else {
                unpack(&mut payload, plane, column)?
            };
        }
        let [heads, stamps, addresses, sizes, lists, distances] = &*values;
        let mut recent = Recent::NONE;
        let mut new_addresses = 0;
        let mut at = 0;
        let mut with_address = 0;
        let mut with_size = 0;
        let mut listed = 0;
        let mut stamp = 0u64;
        let mut last_address = 0u64;
        // A record with an address is always written as four words. If it has three, the next record overwrites the fourth.
        let mut words = vec![0; count + 2];
        for (&head, &step) in heads[..lengths[0]].iter().zip(stamps) {
            stamp = stamp.wrapping_add(unzigzag(step));
            let shape = Head(head).shape();
            let length = Head(head).words();
            if matches!(shape, Shape::Address | Shape::Range) {
                let distance = *distances.get(with_address)? as u8;
                let new = last_address.wrapping_add(unfold_address(*addresses.get(new_addresses)?));
                let address = select_unpredictable(distance == 0, new, recent.get(distance));
                last_address = select_unpredictable(distance == 0, new, last_address);
                new_addresses += usize::from(distance == 0);
                recent.push(address);
                *words.get_mut(at..)?.first_chunk_mut()? = [head, stamp, address, *sizes.get(with_size)?];
                with_address += 1;
                with_size += length - 3;
            } else {
                let (start, list) = words.get_mut(at..at + length)?.split_first_chunk_mut()?;
                *start = [head, stamp];
                list.copy_from_slice(lists.get(listed..listed + list.len())?);
                listed += list.len();
            }
            at += length;
        }
        words.truncate(count);
        (at == count && lengths[1..] == [lengths[0], new_addresses, with_size, listed, with_address]).then_some(words)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::drain::Scratch;
    use crate::record::{CallId, Kind};

    fn round_trip(words: &[u64]) -> Vec<u64> {
        rounded(words, Rounding { exact_until: u64::MAX, grain: 1 << 14 })
    }

    fn rounded(words: &[u64], rounding: Rounding) -> Vec<u64> {
        let mut out = vec![0; MAX_ENCODED_BYTES];
        let (taken, written) = encode(words, rounding, &mut Scratch::boxed().columns, &mut out);
        Decoder::default().decode(&out[..written], taken).unwrap()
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
    fn only_blocks_in_a_burst_after_the_last_definition_have_their_stamps_rounded() {
        use Kind::{Enter, Free};
        let cases = [
            (Free, 990, 990),
            (Free, 1001, 1001),
            (Free, 1010, 1001),
            (Free, 1020, 1017),
            (Enter, 1021, 1021),
            (Free, 1030, 1021),
            (Free, 1047, 1047),
        ];
        let record = |kind, stamp| [Head::new(kind, CallId(0), 0, 0).0, stamp, 64];
        let words = cases.map(|(kind, exact, _)| record(kind, exact)).concat();
        let expected = cases.map(|(kind, _, stored)| record(kind, stored)).concat();
        assert_eq!(rounded(&words, Rounding { exact_until: 1000, grain: 16 }), expected);
    }

    #[test]
    fn addresses_that_come_again_take_next_to_no_room() {
        let scattered = |index: u64| (index % 200 + 1).wrapping_mul(0xd6e8_feb8_6659_fd93).swap_bytes() >> 20 << 4;
        // No run of differences repeats, since the blocks come in another order each time.
        let address =
            |index: u64| scattered(if index.is_multiple_of(2) { index / 2 } else { index / 2 * (index / 400) % 7 });
        let words =
            Vec::from_iter((0..800).flat_map(|index| [Head::new(Kind::Free, CallId(0), 0, 0).0, 1, address(index)]));
        let exact = Rounding { exact_until: u64::MAX, grain: 1 };
        let (_, written) = encode(&words, exact, &mut Scratch::boxed().columns, &mut vec![0; MAX_ENCODED_BYTES]);
        assert_eq!(round_trip(&words), words);
        assert!(written < 400 * 6 + 800, "{written}");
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
