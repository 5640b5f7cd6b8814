//! A summary as a file of the trace: a signature, a checksum, and compressed CBOR.
//!
//! Fields are stored by name, and a missing one reads as zero. So none may be renamed, and a new one needs a default.
//!
//! A launcher keeps the latest file locked, by which readers tell that it is still there to write another.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;

use super::{Part, Summary};

const SIGNATURE: &[u8] = b"inject totals 2\n";
/// That of the first release. Its CBOR is not compressed, and has no history.
const FIRST_SIGNATURE: &[u8] = b"inject totals 1\n";

fn open(path: &Path) -> Option<File> {
    File::open(Some(path).filter(|path| path.is_file())?).ok()
}

/// Whether a file of totals is from a release whose totals cannot be narrowed.
pub fn lacks_history(path: &Path) -> bool {
    let mut start = [0; FIRST_SIGNATURE.len()];
    open(path).is_some_and(|mut file| file.read_exact(&mut start).is_ok()) && start == FIRST_SIGNATURE
}

/// Whether the launcher that wrote a file may still run. It unlocks a file only after it has put another in its place.
fn has_writer(file: &File, path: &Path) -> bool {
    file.try_lock_shared().is_err()
        || file.metadata().map(|own| own.ino()).ok() != path.metadata().map(|latest| latest.ino()).ok()
}

impl Summary {
    /// Writes the file by renaming a new one over it, so that a reader never sees a part. The caller must keep the
    /// result open until it has stored the next, or the run is over.
    pub fn store(&self, path: &Path) -> io::Result<File> {
        let mut encoder = BufWriter::new(DeflateEncoder::new(Vec::new(), Compression::fast()));
        ciborium::into_writer(self, &mut encoder).map_err(io::Error::other)?;
        let body = encoder.into_inner()?.finish()?;
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(&[SIGNATURE, &crc32fast::hash(&body).to_le_bytes(), &body].concat())?;
        let _ = file.as_file().try_lock();
        Ok(file.persist(path)?)
    }

    fn load(path: &Path) -> Option<Self> {
        let mut file = open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (signature, rest) = bytes.split_at_checked(SIGNATURE.len())?;
        let (checksum, body) = rest.split_first_chunk()?;
        let mut summary: Self = match signature {
            _ if crc32fast::hash(body).to_le_bytes() != *checksum => return None,
            SIGNATURE => ciborium::from_reader(BufReader::new(DeflateDecoder::new(body))).ok()?,
            FIRST_SIGNATURE => ciborium::from_reader(body).ok()?,
            _ => return None,
        };
        if !summary.histories.iter().all(|history| history.is_sound(summary.processes.len(), summary.stacks_counted()))
        {
            return None;
        }
        if summary.running && !has_writer(&file, path) {
            summary.running = false;
            summary.is_catching_up = false;
            summary.processes.iter_mut().for_each(|process| process.image.running = false);
            summary.gaps.push("the totals end before the run does: its launcher was killed, or this is a copy".into());
        }
        Some(summary)
    }

    /// Adds a `part` of the summaries that launchers have stored.
    pub fn add_files(&mut self, paths: &[PathBuf], part: &Part<'_>) {
        let load = |path: &PathBuf| {
            Self::load(path).unwrap_or_else(|| Self::of_gap(format!("the totals in {} are damaged", path.display())))
        };
        let all = Vec::from_iter(paths.iter().map(load));
        let begun = all.iter().chain([&*self]).filter(|summary| !summary.processes.is_empty());
        let first_ns = begun.map(|summary| summary.wall_ns).min().unwrap_or(0);
        let narrow = |summary: Self| {
            let own = part.seen_from(summary.wall_ns.saturating_sub(first_ns));
            summary.narrowed(&own)
        };
        self.add_all(all.into_iter().map(narrow).collect());
    }
}
