//! The frame around everything in an events file: a fixed header and a payload, each with a checksum.

use prost::bytes::{Buf, BufMut};

use crate::FORMAT_VERSION;
use crate::clock::Sample;

pub const MAGIC: [u8; 4] = *b"\x89INJ";
pub const HEADER_BYTES: usize = 60;
pub const MAX_PAYLOAD_BYTES: usize = 1 << 20;
/// The most words of records in one chunk.
pub const MAX_WORDS: usize = 16 << 10;

/// What a chunk's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Info = 1,
    Records = 2,
    Seal = 3,
    Residency = 4,
    Scan = 5,
}

/// Which records a chunk holds. All zeros for other content.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub ring: u32,
    /// The ring position of the first word: the chunk's sequence number.
    pub position: u64,
    pub words: u32,
    pub first_stamp: u64,
}

impl Span {
    /// The ring position after the last word.
    pub fn end(self) -> u64 {
        self.position.saturating_add(self.words.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub content: Content,
    pub span: Span,
    /// The clocks when the chunk was written.
    pub written: Sample,
    pub payload_bytes: u32,
    payload_crc: u32,
}

/// Why some bytes are not a chunk.
#[derive(Debug, PartialEq)]
pub enum Flaw {
    Damaged,
    /// A valid header of this later format version.
    Newer(u16),
}

/// Fills in the first [`HEADER_BYTES`] of `chunk`, whose other bytes are the payload.
pub fn frame(chunk: &mut [u8], content: Content, span: Span, written: Sample) {
    let (header, payload) = chunk.split_at_mut(HEADER_BYTES);
    let (fields, crc) = header.split_at_mut(HEADER_BYTES - 4);
    let mut out = &mut *fields;
    out.put_slice(&MAGIC);
    out.put_u16_le(FORMAT_VERSION);
    out.put_u16_le(content as u16);
    out.put_u32_le(payload.len() as u32);
    out.put_u32_le(crc32fast::hash(payload));
    out.put_u32_le(span.ring);
    out.put_u32_le(span.words);
    out.put_u64_le(span.position);
    out.put_u64_le(span.first_stamp);
    out.put_u64_le(written.stamp);
    out.put_u64_le(written.monotonic_ns);
    crc.copy_from_slice(&crc32fast::hash(fields).to_le_bytes());
}

/// A whole chunk around a message.
pub fn of_message(content: Content, message: &impl prost::Message, written: Sample) -> Vec<u8> {
    let mut chunk = [&[0; HEADER_BYTES][..], &message.encode_to_vec()].concat();
    frame(&mut chunk, content, Span::default(), written);
    chunk
}

impl Header {
    pub fn parse(bytes: &[u8; HEADER_BYTES]) -> Result<Self, Flaw> {
        let (fields, mut crc) = bytes.split_at(HEADER_BYTES - 4);
        let mut fields =
            fields.strip_prefix(&MAGIC).filter(|_| crc32fast::hash(fields) == crc.get_u32_le()).ok_or(Flaw::Damaged)?;
        let version = fields.get_u16_le();
        if version > FORMAT_VERSION {
            return Err(Flaw::Newer(version));
        }
        let content = fields.get_u16_le();
        let content = [Content::Info, Content::Records, Content::Seal, Content::Residency, Content::Scan]
            .into_iter()
            .find(|&known| known as u16 == content)
            .ok_or(Flaw::Damaged)?;
        let payload_bytes = fields.get_u32_le();
        let payload_crc = fields.get_u32_le();
        let ring = fields.get_u32_le();
        let words = fields.get_u32_le();
        let span = Span { ring, words, position: fields.get_u64_le(), first_stamp: fields.get_u64_le() };
        let written = Sample { stamp: fields.get_u64_le(), monotonic_ns: fields.get_u64_le() };
        if payload_bytes as usize > MAX_PAYLOAD_BYTES || words as usize > MAX_WORDS || span.position >> 63 != 0 {
            return Err(Flaw::Damaged);
        }
        Ok(Self { content, span, written, payload_bytes, payload_crc })
    }

    /// Whether this is the payload that the header was written for.
    pub fn matches(&self, payload: &[u8]) -> bool {
        payload.len() == self.payload_bytes as usize && crc32fast::hash(payload) == self.payload_crc
    }
}
