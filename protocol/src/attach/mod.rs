//! What an attacher and the agent say to each other in a process that was already running.
//!
//! The attacher makes one of the process's threads call [`SERVE`] with a [`Request`], and lets it run. The agent then
//! leaves each [`Reply`] in its [`Exchange`], which the attacher reads and answers as a debugger would. Both are of the
//! same build, so none of this has a version.
//!
//! Recording lasts for as long as the attacher holds the [`Lease`]. A process that cannot open the trace's files is
//! sent [`descriptors`].

pub mod descriptors;
mod lease;

use std::ffi::CStr;
use std::sync::atomic::AtomicU64;

pub use prost::Message;

pub use self::lease::Lease;

/// The agent's function that takes the address and length of an encoded [`Request`], and the address of the signal frame
/// that it returns through.
pub const SERVE: &str = "inject_serve";
/// The agent's [`Exchange`].
pub const EXCHANGE: &str = "inject_exchange";
/// The agent's indirect function. `dlsym` runs its resolver with the loader's lock held.
pub const UNDER_LOADER_LOCK: &CStr = c"inject_under_loader_lock";
/// An attacher opens the agent by a path that has this in it, which tells the constructor to do nothing.
pub const PATH_MARK: &str = "/././";
/// A request's turns differ from its [`Request::id`] only in these bits.
pub const TURN_BITS: u64 = 0xff;

/// What the attacher wants.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Request {
    /// A random number whose [`TURN_BITS`] are zero.
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    /// The settings and the trace's folder, as a [`handoff`](crate::handoff) has them.
    #[prost(bytes = "vec", tag = "2")]
    pub handoff: Vec<u8>,
    /// Whether to stop recording into that folder, and not to start.
    #[prost(bool, tag = "3")]
    pub lets_go: bool,
    /// The path of `libagent.so`, if the process can open that and the folder. Otherwise empty.
    #[prost(bytes = "vec", tag = "4")]
    pub agent_path: Vec<u8>,
    /// The process's command line.
    #[prost(bytes = "vec", repeated, tag = "5")]
    pub command: Vec<Vec<u8>>,
    /// The system call that the borrowed thread was waiting in.
    #[prost(message, optional, tag = "6")]
    pub blocked_call: Option<BlockedCall>,
}

/// A system call that the borrowed thread will make again. If a signal comes while the thread is borrowed, the call must
/// fail with `EINTR` instead, as it would have: the program may be waiting for just that.
#[derive(Clone, PartialEq, prost::Message)]
pub struct BlockedCall {
    /// The signals that the thread blocks.
    #[prost(fixed64, tag = "1")]
    pub signal_mask: u64,
    /// Whether the kernel would make the call again after a handler that has `SA_RESTART`.
    #[prost(bool, tag = "2")]
    pub can_restart: bool,
    /// The words of the signal frame that make the call fail, by their offsets.
    #[prost(btree_map = "uint32, fixed64", tag = "3")]
    pub failure: std::collections::BTreeMap<u32, u64>,
}

/// Changes a few bytes of code, provided that they are as expected.
#[derive(Clone, PartialEq, prost::Message)]
#[allow(missing_docs)]
pub struct Write {
    #[prost(fixed64, tag = "1")]
    pub address: u64,
    #[prost(bytes = "vec", tag = "2")]
    pub before: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    pub after: Vec<u8>,
}

/// What the attacher is to do with every thread stopped: first the moves, and then the writes in their order.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Patches {
    /// For each instruction that a thread must not go on at, the address of its copy.
    #[prost(btree_map = "fixed64, fixed64", tag = "1")]
    pub moves: std::collections::BTreeMap<u64, u64>,
    /// The changes.
    #[prost(message, repeated, tag = "2")]
    pub writes: Vec<Write>,
}

/// What the agent has to say.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Reply {
    /// It waits for [`descriptors`], at the other end of the socket that has this number.
    #[prost(int32, tag = "1")]
    WantsFiles(i32),
    /// It waits for an [answer](Exchange::answer).
    #[prost(message, tag = "2")]
    WantsPatches(Patches),
    /// It has done what was asked. The value says whether its hooks have had to stay in.
    #[prost(bool, tag = "3")]
    Done(bool),
    /// It has given up, for this reason.
    #[prost(string, tag = "4")]
    Failed(String),
}

#[derive(Clone, PartialEq, prost::Message)]
struct Envelope {
    #[prost(oneof = "Reply", tags = "1, 2, 3, 4")]
    reply: Option<Reply>,
}

impl Reply {
    /// Encodes it.
    pub fn into_bytes(self) -> Vec<u8> {
        Envelope { reply: Some(self) }.encode_to_vec()
    }

    /// Undoes [`Reply::into_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Envelope::decode(bytes).ok()?.reply
    }
}

/// Where the agent leaves a reply. The other fields hold only while `turn` stays the same.
#[repr(C)]
pub struct Exchange {
    /// The request's ID plus the reply's number, or 0 while there is no reply.
    pub turn: AtomicU64,
    /// Where the encoded reply is.
    pub address: AtomicU64,
    /// Its length in bytes.
    pub length: AtomicU64,
    /// Written by the attacher: the turn when it has made the patches, or the complement if it cannot.
    pub answer: AtomicU64,
    /// Not 0 once the library's constructor has run. Until then the loader may still be relocating it.
    pub is_loaded: AtomicU64,
}

impl Exchange {
    /// One with no reply.
    pub const fn empty() -> Self {
        let [turn, address, length, answer, is_loaded] = [const { AtomicU64::new(0) }; _];
        Self { turn, address, length, answer, is_loaded }
    }
}
