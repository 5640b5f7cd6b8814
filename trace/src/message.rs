//! The parts of a trace that are rare and vary in length, as Protocol Buffers so that fields can be added.

use std::os::unix::ffi::OsStrExt;

use prost::Message as _;

use crate::clock::{self, Clock, Sample};
use crate::folder::Place;
use crate::record::{Events, MAX_RECORD_WORDS};
use crate::scan::Hint;
use crate::values::Signature;

/// A command line is kept up to this many bytes.
const MAX_COMMAND_BYTES: usize = 64 << 10;

/// Describes an image: one process from its start, fork or exec to its end or next exec.
#[derive(Clone, PartialEq, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Info {
    /// The process.
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    /// Its parent when the image began.
    #[prost(uint32, tag = "2")]
    pub parent_pid: u32,
    /// The machine's name.
    #[prost(bytes = "vec", tag = "3")]
    pub host: Vec<u8>,
    /// Equal for images whose clocks agree.
    #[prost(fixed32, tag = "4")]
    pub boot: u32,
    /// The rank in an MPI or Slurm job.
    #[prost(uint32, optional, tag = "5")]
    pub rank: Option<u32>,
    /// The program and its arguments.
    #[prost(bytes = "vec", repeated, tag = "6")]
    pub command: Vec<Vec<u8>>,
    /// Whether it began as a copy of its parent, holding blocks that it did not allocate.
    #[prost(bool, tag = "7")]
    pub forked: bool,
    /// Bytes in a page.
    #[prost(uint64, tag = "8")]
    pub page_size: u64,
    /// Whether stamps are from the CPU's counter; otherwise they are monotonic nanoseconds.
    #[prost(bool, tag = "9")]
    pub counter: bool,
    /// The clocks when the image began.
    #[prost(message, required, tag = "10")]
    pub start: Sample,
    /// Nanoseconds since 1970 at that moment.
    #[prost(uint64, tag = "11")]
    pub wall_ns: u64,
    /// The names that records' call numbers stand for.
    #[prost(string, repeated, tag = "12")]
    pub calls: Vec<String>,
    /// The [`Events`] that were recorded.
    #[prost(uint32, tag = "13")]
    pub events: u32,
    /// Why the image has no events, if the agent could not enter it.
    #[prost(string, optional, tag = "14")]
    pub untraced: Option<String>,
    /// Whether it began with an exec that a recorded process announced.
    #[prost(bool, tag = "15")]
    pub followed: bool,
    /// The globs that chose the functions to record.
    #[prost(string, repeated, tag = "16")]
    pub function_globs: Vec<String>,
    /// The mean number of bytes between the heap allocations that are recorded; 0 if all are.
    #[prost(uint64, tag = "17")]
    pub sample_bytes: u64,
    /// The counter's rate as the user has stated it, or 0.
    #[prost(uint64, tag = "18")]
    pub stated_hertz: u64,
    /// The share by which the stated rate may differ from the measured rate.
    #[prost(double, tag = "19")]
    pub rate_tolerance: f64,
    /// Whether it began in a process that was running already, holding blocks that it did not allocate.
    #[prost(bool, tag = "20")]
    pub attached: bool,
    /// Whether its memory was to be scanned for leaks.
    #[prost(bool, tag = "21")]
    pub wants_scan: bool,
    /// The file name that the exec was given. It differs from the command's first word for a script, or a login shell.
    #[prost(bytes = "vec", tag = "22")]
    pub program: Vec<u8>,
    /// How many ranks the job has, if its launcher says.
    #[prost(uint32, optional, tag = "50")]
    pub job_size: Option<u32>,
    /// Is higher for a rank whose launcher runs inside another, as `torchrun` does inside `srun`.
    #[prost(uint32, tag = "51")]
    pub rank_nesting: u32,
}

impl Info {
    /// Describes the calling process as of now.
    pub fn of_this_process<'a>(place: Place, clock: Clock, command: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut room = MAX_COMMAND_BYTES;
        let within_limit = |word: &[u8]| {
            let kept = (room > 0).then(|| word[..word.len().min(room)].to_vec());
            room = room.saturating_sub(word.len() + 1);
            kept
        };
        let mut info = Self {
            host: rustix::system::uname().nodename().to_bytes().to_vec(),
            boot: place.boot,
            command: command.into_iter().map_while(within_limit).collect(),
            counter: clock == Clock::Counter,
            ..Self::default()
        };
        info.restart();
        info
    }

    /// Makes this describe an image that the calling process begins now.
    pub fn restart(&mut self) {
        self.pid = rustix::process::getpid().as_raw_pid() as u32;
        self.parent_pid = rustix::process::Pid::as_raw(rustix::process::getppid()) as u32;
        self.start = self.clock().sample();
        self.wall_ns = clock::wall_ns();
    }

    /// The file names that its program goes by.
    pub fn program_names(&self) -> impl Iterator<Item = &[u8]> {
        let paths = self.command.first().into_iter().chain([&self.program]);
        paths.filter_map(|path| path.rsplit(|&byte| byte == b'/').next()).filter(|name| !name.is_empty())
    }

    /// Whether the image recorded this family of events.
    pub fn has_recorded(&self, family: Events) -> bool {
        Events(self.events).contains(family)
    }

    /// The clock that stamps the image's events.
    pub fn clock(&self) -> Clock {
        if self.counter { Clock::Counter } else { Clock::System }
    }
}

/// How an image ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Ending {
    /// Not known. A process that is gone without a word was killed.
    #[default]
    Unknown,
    /// It exited with this status.
    Exit(u8),
    /// This signal killed it.
    Signal(u8),
    /// The process went on as another program.
    Exec,
    /// The process went on, and was no longer recorded.
    LetGo,
}

impl Ending {
    /// What a status from `wait` says, unless the process has only stopped or continued.
    pub fn from_wait_status(status: i32) -> Option<Self> {
        match status as u8 & 0x7f {
            0 => Some(Self::Exit((status >> 8) as u8)),
            0x7f => None,
            signal => Some(Self::Signal(signal)),
        }
    }

    /// Whether the process was killed, as far as is known.
    pub fn is_sudden(self) -> bool {
        matches!(self, Self::Signal(_) | Self::Unknown)
    }

    pub(crate) fn to_bits(self) -> u32 {
        match self {
            Self::Unknown => 0,
            Self::Exit(status) => 0x100 | u32::from(status),
            Self::Signal(signal) => 0x200 | u32::from(signal),
            Self::Exec => 0x300,
            Self::LetGo => 0x400,
        }
    }

    pub(crate) fn from_bits(bits: u32) -> Self {
        match bits >> 8 {
            1 => Self::Exit(bits as u8),
            2 => Self::Signal(bits as u8),
            3 => Self::Exec,
            4 => Self::LetGo,
            _ => Self::Unknown,
        }
    }
}

/// The last chunk of an image. It says where each ring ends, so that a reader can tell whether it has every record.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Seal {
    /// For each ring, the position after its last record.
    #[prost(uint64, repeated, tag = "1")]
    pub ends: Vec<u64>,
    #[prost(uint32, tag = "2")]
    pub ending: u32,
    #[prost(uint64, tag = "3")]
    pub lost_events: u64,
    /// The error number behind the latest loss.
    #[prost(int32, tag = "4")]
    pub loss_errno: i32,
}

/// A program or library in memory.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Module {
    /// Its file: an absolute path, unless it has none.
    #[prost(bytes = "vec", tag = "1")]
    pub path: Vec<u8>,
    /// Its GNU build ID, or nothing.
    #[prost(bytes = "vec", tag = "2")]
    pub build_id: Vec<u8>,
    /// What was added to the addresses in the file.
    #[prost(uint64, tag = "3")]
    pub bias: u64,
    /// Its first address.
    #[prost(uint64, tag = "4")]
    pub start: u64,
    /// The address after its last.
    #[prost(uint64, tag = "5")]
    pub end: u64,
    /// When the file was last changed, for one without a build ID.
    #[prost(uint64, tag = "6")]
    pub modified_ns: u64,
}

impl Module {
    /// Its file.
    pub fn path(&self) -> &std::path::Path {
        std::ffi::OsStr::from_bytes(&self.path).as_ref()
    }
}

/// An attempt to run another program.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Exec {
    /// The image's own process, or a child that still shares its memory.
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    /// The program.
    #[prost(bytes = "vec", tag = "2")]
    pub path: Vec<u8>,
    /// Why the agent will not be in the new program, if that is known beforehand.
    #[prost(string, optional, tag = "3")]
    pub obstacle: Option<String>,
}

/// A function, or a region that the program has marked.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Function {
    /// The demangled name.
    #[prost(string, tag = "1")]
    pub name: String,
    /// The file name of the module that it is in, or that imports it. A region has none.
    #[prost(string, tag = "2")]
    pub module: String,
    /// Its address in that module's file, or its slot's if it is imported. 0 if that is not known.
    #[prost(uint64, tag = "70")]
    pub address: u64,
}

/// Gives a function its number, before its first call in an image. Numbers count from 1.
#[derive(Clone, PartialEq, prost::Message)]
#[allow(missing_docs)]
pub struct Definition {
    #[prost(uint32, tag = "1")]
    pub number: u32,
    #[prost(message, required, tag = "2")]
    pub function: Function,
    /// Present if its calls are recorded with their values.
    #[prost(message, optional, tag = "60")]
    pub signature: Option<Signature>,
}

/// How many functions the globs hooked in one module.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Hooked {
    /// Its file name.
    #[prost(string, tag = "1")]
    pub module: String,
    /// How many functions are recorded.
    #[prost(uint32, tag = "2")]
    pub functions: u32,
    /// The indices in [`Info::function_globs`] of the globs that matched something.
    #[prost(uint32, repeated, tag = "3")]
    pub globs: Vec<u32>,
}

/// A function that a glob chose, and that is not recorded.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
#[allow(missing_docs)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Unhooked {
    #[prost(message, required, tag = "1")]
    pub function: Function,
    #[prost(string, tag = "2")]
    pub reason: String,
}

/// A fatal signal.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Crash {
    /// Its number.
    #[prost(uint32, tag = "1")]
    pub signal: u32,
    /// The ID of the stack that the thread had.
    #[prost(uint32, tag = "2")]
    pub stack: u32,
}

/// Gives a Python code object its number, before the first Python stack of an image that has it.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Code {
    /// Numbers count from 1.
    #[prost(uint32, tag = "1")]
    pub number: u32,
    /// `co_qualname`, or `co_name` before Python 3.11.
    #[prost(string, tag = "2")]
    pub name: String,
    /// `co_filename`.
    #[prost(bytes = "vec", tag = "3")]
    pub file: Vec<u8>,
}

/// What a thread is called from now on.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ThreadName {
    /// The thread, which need not be the one that names it.
    #[prost(uint32, tag = "1")]
    pub tid: u32,
    /// At most 15 bytes.
    #[prost(string, tag = "2")]
    pub name: String,
}

/// The body of a [`Kind::Message`](crate::record::Kind::Message) record.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Message {
    /// A module has been loaded.
    #[prost(message, tag = "1")]
    Load(Module),
    /// A module is about to be unloaded.
    #[prost(message, tag = "2")]
    Unload(Module),
    /// An exec is about to be tried.
    #[prost(message, tag = "3")]
    Exec(Exec),
    /// The exec that this process last tried has failed.
    #[prost(uint32, tag = "4")]
    ExecFailed(u32),
    /// The agent may miss events, for this reason.
    #[prost(string, tag = "5")]
    Blind(String),
    /// Gives a function its number.
    #[prost(message, tag = "6")]
    Definition(Definition),
    /// A module's functions have been hooked.
    #[prost(message, tag = "7")]
    Hooked(Hooked),
    /// A function could not be hooked.
    #[prost(message, tag = "8")]
    Unhooked(Unhooked),
    /// The process is about to die.
    #[prost(message, tag = "9")]
    Crash(Crash),
    /// Gives a Python code object its number.
    #[prost(message, tag = "40")]
    Code(Code),
    /// A warning that does not mean missing events.
    #[prost(string, tag = "41")]
    Remark(String),
    /// The nanoseconds that tracing adds to one call.
    #[prost(uint32, tag = "60")]
    CallCost(u32),
    /// The image's addresses that are in no module are named by this perf map.
    #[prost(message, tag = "70")]
    PerfMap(Module),
    /// A thread has a name.
    #[prost(message, tag = "71")]
    ThreadName(ThreadName),
    /// Something that a scan for leaks needs to know.
    #[prost(message, tag = "80")]
    Hint(Hint),
}

#[derive(Clone, PartialEq, prost::Message)]
struct Envelope {
    #[prost(oneof = "Message", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 40, 41, 60, 70, 71, 80")]
    message: Option<Message>,
}

impl Message {
    /// Encodes it as the operands of a record: length-prefixed, and padded with zeros. `None` if no record can hold it.
    pub fn into_words(self) -> Option<Vec<u64>> {
        let mut bytes = Envelope { message: Some(self) }.encode_length_delimited_to_vec();
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let words: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        (words.len() + 2 <= MAX_RECORD_WORDS).then_some(words)
    }

    pub(crate) fn from_words(words: &[u64]) -> Option<Self> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        Envelope::decode_length_delimited(&bytes[..]).ok()?.message
    }
}
