//! Makes a trace's files of the fuzzer's bytes. Each file, or slot of a rings file, starts with one of four markers.
//!
//! Checksums are repaired, or no mutation would get past them.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use trace::folder::{Folder, ImageName, Place};
use trace::live::RING_WORDS;

/// Begins a new image. Its events file follows.
pub const EVENTS: &[u8] = b"<events>";
/// Adds a slot to the image's rings. The rest of the status follows, then the tail, what to add to the head, and the
/// words. Records are not compressed here, so a mutation changes one field.
pub const SLOT: &[u8] = b"injring1";
/// The first line of a file of totals.
pub const TOTALS: &[u8] = b"inject totals 1\n";
/// The file of function names follows.
pub const NAMES: &[u8] = b"<names>";

const HEADER_BYTES: usize = 60;
pub const STATUS_BYTES: usize = 40;
const HEAD_OFFSET: u64 = 128;
const TAIL_OFFSET: u64 = 256;
const PREFIX_BYTES: u64 = 64 << 10;
const SLOT_BYTES: u64 = PREFIX_BYTES + RING_WORDS as u64 * 8;
/// More files would only slow the fuzzer down.
const MAX_PARTS: usize = 24;

fn with_chunk_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    // Backwards, because a payload may contain what looks like a later chunk.
    for start in Vec::from_iter(memchr::memmem::rfind_iter(&bytes, b"\x89INJ")) {
        let Some((header, rest)) = bytes[start..].split_at_mut_checked(HEADER_BYTES) else { continue };
        let length = u32::from_le_bytes([header[8], header[9], header[10], header[11]]) as usize;
        header[12..16].copy_from_slice(&crc32fast::hash(&rest[..length.min(rest.len())]).to_le_bytes());
        let (fields, checksum) = header.split_at_mut(HEADER_BYTES - 4);
        checksum.copy_from_slice(&crc32fast::hash(fields).to_le_bytes());
    }
    bytes
}

fn with_totals_checksum(part: &[u8]) -> Vec<u8> {
    let body = part.get(TOTALS.len() + 4..).unwrap_or_default();
    [TOTALS, &crc32fast::hash(body).to_le_bytes(), body].concat()
}

fn append_slot(rings: &Path, part: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).create(true).truncate(false).open(rings)?;
    let start = file.metadata()?.len();
    if let Some((status, rest)) = part.split_first_chunk::<STATUS_BYTES>()
        && let ([tail, skew, words @ ..], _) = rest.as_chunks()
    {
        let position = u64::from_le_bytes(*tail);
        let head = position.wrapping_add(words.len() as u64).wrapping_add(u64::from_le_bytes(*skew));
        let first = position as usize % RING_WORDS;
        let (before_wrap, after_wrap) = words.split_at(words.len().min(RING_WORDS - first));
        file.write_all_at(status, start)?;
        file.write_all_at(&head.to_le_bytes(), start + HEAD_OFFSET)?;
        file.write_all_at(tail, start + TAIL_OFFSET)?;
        file.write_all_at(before_wrap.as_flattened(), start + PREFIX_BYTES + first as u64 * 8)?;
        file.write_all_at(after_wrap.as_flattened(), start + PREFIX_BYTES)?;
    }
    file.set_len(start + SLOT_BYTES)
}

/// Writes the trace into an empty folder. Every two images share a process ID, as they do across an exec.
pub fn write(path: &Path, bytes: &[u8]) -> io::Result<Folder> {
    let folder = Folder::new(path)?;
    folder.write_manifest(1)?;
    fs::create_dir(folder.live())?;
    let markers = [EVENTS, SLOT, TOTALS, NAMES];
    let mut starts = Vec::from_iter(markers.iter().flat_map(|marker| memchr::memmem::find_iter(bytes, marker)));
    starts.sort();
    starts.push(bytes.len());
    let space = Place::here().space;
    let mut names = (0..).map(|index| ImageName { space, pid: 1 + index / 2, serial: index % 2 });
    let mut image = None;
    let as_path = |path: &std::ffi::CStr| Path::new(std::ffi::OsStr::from_bytes(path.to_bytes())).to_owned();
    for (index, part) in starts.windows(2).map(|pair| &bytes[pair[0]..pair[1]]).take(MAX_PARTS).enumerate() {
        if let Some(chunks) = part.strip_prefix(EVENTS) {
            let files = image.insert(folder.image(names.next().unwrap()));
            fs::write(as_path(&files.events), with_chunk_checksums(chunks))?;
        } else if let Some(files) = image.as_ref().filter(|_| part.starts_with(SLOT)) {
            append_slot(&as_path(&files.rings), part)?;
        } else if part.starts_with(TOTALS) {
            fs::write(path.join(format!("{index}-00000000.totals")), with_totals_checksum(part))?;
        } else if let Some(table) = part.strip_prefix(NAMES) {
            fs::write(path.join("names"), table)?;
        }
    }
    Ok(folder)
}
