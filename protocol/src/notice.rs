//! Passes a backtrace from a process to the launcher, which can read debug information where a signal handler cannot.
//!
//! The process writes a notice as a file in the trace's folder. Whichever of the two removes the file prints it.

use prost::Message as _;
use rustix::fs::{self, OFlags};

use trace::file::{File, list};
use trace::folder::Folder;
use trace::message::Module;

/// A frame of a stack.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Frame {
    /// The module that holds the address, if one does.
    #[prost(message, optional, tag = "1")]
    pub module: Option<Module>,
    /// Its address in memory.
    #[prost(uint64, tag = "2")]
    pub address: u64,
    /// How many identical frames follow, as in a recursion.
    #[prost(uint64, tag = "3")]
    pub repeats: u64,
}

/// A backtrace, with the lines to print before and after it.
#[derive(Clone, PartialEq, prost::Message)]
#[allow(missing_docs)]
pub struct Notice {
    /// The host, process and rank, for the start of each line.
    #[prost(string, tag = "1")]
    pub label: String,
    #[prost(string, repeated, tag = "2")]
    pub before: Vec<String>,
    #[prost(message, repeated, tag = "3")]
    pub frames: Vec<Frame>,
    #[prost(string, repeated, tag = "4")]
    pub after: Vec<String>,
    /// The process whose memory use is to be printed at the end, if any.
    #[prost(uint32, optional, tag = "5")]
    pub sum_up: Option<u32>,
}

impl Notice {
    /// Writes the notice for a launcher in the same [`Place::space`](trace::folder::Place::space), and returns its path.
    pub fn post(&self, folder: &Folder, space: u32, tid: u32) -> rustix::io::Result<std::path::PathBuf> {
        let path = folder.live().join(format!("{tid}-{space:08x}.notice"));
        let bytes = self.encode_to_vec();
        let draft = path.with_extension("draft");
        trace::file::check_size_limit(|| Ok(bytes.len() as u64))?;
        let written = rustix::io::write(File::open(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?, &bytes);
        written.and_then(|_| fs::rename(&draft, &path)).map(|()| path)
    }

    /// Prints the notices that are waiting. Each one's process goes on when `print` has returned.
    pub fn answer(folder: &Folder, space: u32, mut print: impl FnMut(&Self)) {
        let suffix = format!("-{space:08x}.notice");
        for name in list(folder.live()).unwrap_or_default().iter().filter_map(|name| name.to_str().ok()) {
            let path = folder.live().join(name);
            if name.ends_with(&suffix) && fs::rename(&path, path.with_extension("taken")).is_ok() {
                let bytes = std::fs::read(path.with_extension("taken")).unwrap_or_default();
                Self::decode(&bytes[..]).iter().for_each(&mut print);
                let _ = fs::unlink(path.with_extension("taken"));
            }
        }
    }

    /// The notice as text, followed by the lines in `last`. `name` gives the functions in a frame, innermost first.
    pub fn text(&self, mut name: impl FnMut(&Frame) -> Vec<String>, last: &[String]) -> String {
        let mut lines = self.before.clone();
        let mut number = 0..;
        for frame in &self.frames {
            lines.extend(name(frame).iter().zip(&mut number).map(|(name, number)| format!("  #{number} {name}")));
            lines.extend((frame.repeats > 0).then(|| format!("  ({} more of the same)", frame.repeats)));
        }
        let printable = |line: &String| line.replace(|letter: char| letter.is_control(), "?");
        lines
            .iter()
            .chain(&self.after)
            .chain(last)
            .map(|line| format!("inject: [{}] {}\n", printable(&self.label), printable(line)))
            .collect()
    }
}
