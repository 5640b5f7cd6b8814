//! Reads lines of source files, for those that have not changed since they were run.

use std::os::unix::fs::MetadataExt;

use foldhash::HashMap;

/// A larger file is not source code.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// A cache of files, each as its lines. One that cannot be used has none.
#[derive(Default)]
pub struct SourceFiles(HashMap<String, Vec<String>>);

fn read(path: &str, recorded_ns: u64) -> Option<Vec<String>> {
    let status = std::fs::metadata(Some(path).filter(|path| path.starts_with('/'))?).ok()?;
    // Unlike the time of modification, this one cannot be set back, and it also moves when a file is renamed over the old one.
    let changed_ns = i128::from(status.ctime()) * 1_000_000_000 + i128::from(status.ctime_nsec());
    (status.is_file() && status.len() <= MAX_FILE_BYTES && changed_ns <= recorded_ns.into()).then_some(())?;
    let text = String::from_utf8_lossy(&std::fs::read(path).ok()?).replace("\r\n", "\n");
    Some(text.trim_start_matches('\u{feff}').split(['\n', '\r']).map(|line| line.trim().to_owned()).collect())
}

impl SourceFiles {
    /// A line without its indentation, unless its file has changed after `recorded_ns`, in nanoseconds since 1970.
    pub fn line(&mut self, path: &str, number: u32, recorded_ns: u64) -> Option<&str> {
        let lines = self.0.entry(path.into()).or_insert_with(|| read(path, recorded_ns).unwrap_or_default());
        lines.get((number as usize).checked_sub(1)?).map(String::as_str).filter(|line| !line.is_empty())
    }
}
