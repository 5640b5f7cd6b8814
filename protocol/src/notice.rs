//! What a process wants printed about itself. It leaves a notice in the trace's folder for a launcher, which can read
//! debug information where a signal handler cannot. Whoever removes the file prints it.

use prost::Message as _;
use rustix::fs::{self, OFlags};

use trace::file::{File, list};
use trace::folder::Folder;
use trace::message::Module;

/// A frame of a stack.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Frame {
    /// What it is in, if anything.
    #[prost(message, optional, tag = "1")]
    pub module: Option<Module>,
    /// Its address in memory.
    #[prost(uint64, tag = "2")]
    pub address: u64,
    /// How many more frames like it follow.
    #[prost(uint64, tag = "3")]
    pub repeats: u64,
}

/// Lines, with a stack among them.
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
    /// The process whose memory is to be summed up last, if any.
    #[prost(uint32, optional, tag = "5")]
    pub sum_up: Option<u32>,
}

impl Notice {
    /// Leaves it for a launcher in the same [`Place::space`](trace::folder::Place::space), and returns its file.
    pub fn post(&self, folder: &Folder, space: u32, tid: u32) -> rustix::io::Result<std::path::PathBuf> {
        let (path, bytes) = (folder.live().join(format!("{tid}-{space:08x}.notice")), self.encode_to_vec());
        let draft = path.with_extension("draft");
        trace::file::check_size_limit(|| Ok(bytes.len() as u64))?;
        let written = rustix::io::write(File::open(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?, &bytes);
        written.and_then(|_| fs::rename(&draft, &path)).map(|()| path)
    }

    /// Prints those that are waiting. Their processes go on when `print` has returned.
    pub fn answer(folder: &Folder, space: u32, mut print: impl FnMut(&Self)) {
        let ending = format!("-{space:08x}.notice");
        for name in list(folder.live()).unwrap_or_default().iter().filter_map(|name| name.to_str().ok()) {
            let path = folder.live().join(name);
            if name.ends_with(&ending) && fs::rename(&path, path.with_extension("taken")).is_ok() {
                let bytes = std::fs::read(path.with_extension("taken")).unwrap_or_default();
                Self::decode(&bytes[..]).iter().for_each(&mut print);
                let _ = fs::unlink(path.with_extension("taken"));
            }
        }
    }

    /// All of it as text. `name` gives the functions in a frame, innermost first.
    pub fn text(&self, mut name: impl FnMut(&Frame) -> Vec<String>, last: &[String]) -> String {
        let (mut lines, mut number) = (self.before.clone(), 0..);
        for frame in &self.frames {
            lines.extend(name(frame).iter().zip(&mut number).map(|(name, number)| format!("  #{number} {name}")));
            lines.extend((frame.repeats > 0).then(|| format!("  ({} more of the same)", frame.repeats)));
        }
        let inert = |line: &String| line.replace(|letter: char| letter.is_control(), "?");
        lines
            .iter()
            .chain(&self.after)
            .chain(last)
            .map(|line| format!("inject: [{}] {}\n", inert(&self.label), inert(line)))
            .collect()
    }
}
