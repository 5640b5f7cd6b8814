//! Finds the valid chunks of an events file, and steps over whatever lies between them.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{self, Mode, OFlags};

use crate::chunk::{Flaw, HEADER_BYTES, Header, MAGIC};

/// What lies at an offset.
pub enum Found {
    /// A valid chunk, whose payload is in [`Scanner::payload`].
    Chunk(Header),
    /// A chunk of this later format version.
    Newer(u16),
    /// Bytes that are no chunk.
    Damage,
    /// The start of a chunk, or of what may become one.
    Unfinished,
    End,
}

pub struct Scanner {
    file: File,
    length: u64,
    pub payload: Vec<u8>,
}

impl Scanner {
    pub fn open(path: &CStr) -> io::Result<Self> {
        // Without NONBLOCK, a FIFO in place of the file would hang the reader.
        let file = File::from(fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?);
        Ok(Self { length: file.metadata()?.len(), file, payload: Vec::new() })
    }

    /// Reads what is at `offset`, and moves `offset` past it.
    pub fn next(&mut self, offset: &mut u64) -> io::Result<Found> {
        let left = self.length.saturating_sub(*offset);
        if left < HEADER_BYTES as u64 {
            return Ok(if left == 0 { Found::End } else { Found::Unfinished });
        }
        let mut bytes = [0; HEADER_BYTES];
        self.file.read_exact_at(&mut bytes, *offset)?;
        let mut runs_past_the_end = false;
        match Header::parse(&bytes) {
            Ok(header) if u64::from(header.payload_bytes) > left - HEADER_BYTES as u64 => runs_past_the_end = true,
            Ok(header) => {
                self.payload.resize(header.payload_bytes as usize, 0);
                self.file.read_exact_at(&mut self.payload, *offset + HEADER_BYTES as u64)?;
                if header.matches(&self.payload) {
                    *offset += (HEADER_BYTES + self.payload.len()) as u64;
                    return Ok(Found::Chunk(header));
                }
            }
            Err(Flaw::Newer(version)) => return Ok(Found::Newer(version)),
            Err(Flaw::Damaged) => {}
        }
        // A write that was cut short may be followed by whole ones.
        match self.find_magic(*offset + 1)? {
            None if runs_past_the_end => return Ok(Found::Unfinished),
            next => *offset = next.unwrap_or(self.length),
        }
        Ok(Found::Damage)
    }

    fn find_magic(&self, mut from: u64) -> io::Result<Option<u64>> {
        let mut window = [0; 4096];
        while from + MAGIC.len() as u64 <= self.length {
            let window = &mut window[..(self.length - from).min(4096) as usize];
            self.file.read_exact_at(window, from)?;
            if let Some(at) = memchr::memmem::find(window, &MAGIC) {
                return Ok(Some(from + at as u64));
            }
            from += (window.len() + 1 - MAGIC.len()) as u64;
        }
        Ok(None)
    }
}
