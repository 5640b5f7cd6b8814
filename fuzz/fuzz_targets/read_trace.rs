//! Reads any bytes as an image's files, and writes every report of them.
//!
//! The input is an events file, followed by a rings file if it has that one's signature: its status,
//! head and tail, and then its words. Checksums are repaired, or nothing would get past them.

#![no_main]

use std::fs::{self, File};
use std::io::{BufWriter, sink};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use report::formats::{FORMATS, Options};
use report::{Budget, Filter, View};
use tempfile::TempDir;

const HEADER_BYTES: usize = 60;
const PREFIX_BYTES: u64 = 64 << 10;

fn repair_checksums(bytes: &mut [u8]) {
    for start in (0..bytes.len().saturating_sub(HEADER_BYTES - 1)).rev() {
        let (header, rest) = bytes[start..].split_at_mut(HEADER_BYTES);
        if header.starts_with(b"\x89INJ") {
            let length = u32::from_le_bytes([header[8], header[9], header[10], header[11]]) as usize;
            header[12..16].copy_from_slice(&crc32fast::hash(&rest[..length.min(rest.len())]).to_le_bytes());
            let (fields, checksum) = header.split_at_mut(HEADER_BYTES - 4);
            checksum.copy_from_slice(&crc32fast::hash(fields).to_le_bytes());
        }
    }
}

fn write_rings(file: &File, mut bytes: &[u8]) -> std::io::Result<()> {
    for (offset, most) in [(0, 40), (128, 8), (256, 8), (PREFIX_BYTES, usize::MAX)] {
        let (part, rest) = bytes.split_at(most.min(bytes.len()));
        file.write_all_at(part, offset)?;
        bytes = rest;
    }
    file.set_len(PREFIX_BYTES + (512 << 10))
}

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = FOLDER.path();
    let (events, rings) = input.split_at(input.windows(8).position(|word| word == b"injring1").unwrap_or(input.len()));
    let mut events = events.to_vec();
    repair_checksums(&mut events);
    fs::write(folder.join("1-00000000-0.events"), events).unwrap();
    fs::create_dir_all(folder.join("live")).unwrap();
    write_rings(&File::create(folder.join("live/1-00000000-0.rings")).unwrap(), rings).unwrap();
    if let Ok(view) = View::open(folder, Filter::default()) {
        let options = Options { budget: Budget { peak: Some(0), leaked: Some(0) }, ..Options::default() };
        for format in FORMATS {
            format.write(&view, None, &options, &mut BufWriter::new(Box::new(sink()))).written.unwrap();
        }
    }
});
