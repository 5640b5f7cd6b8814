//! Events that are delivered after the fact.

use std::path::Path;
use std::sync::Arc;

use trace::read::{Callee, Leaving, What};
use trace::record::Kind;

use super::{Event, GpuMemory};

/// One frame of a call stack.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Frame {
    /// An address within the instruction that made the call. It is 0 for a Python frame, which only the launcher's records have.
    pub address: usize,
    /// The function, demangled, if it is known. Only the launcher's records have names.
    pub function: Option<Arc<str>>,
    /// The source file, if debug information gives it.
    pub file: Option<Arc<Path>>,
    /// The line in that file.
    pub line: Option<u32>,
}

/// An event that is delivered after the fact, with where and when it happened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// Nanoseconds since the subscription or the trace began.
    pub time_ns: u64,
    /// What happened.
    pub event: Event,
    /// The call stack, innermost first, from the caller of the allocator. It is empty unless stacks were asked for.
    pub stack: Vec<Frame>,
}

impl Record {
    /// For the launcher's library: an event of a trace whose image has these names for its calls.
    #[doc(hidden)]
    pub fn from_trace(
        pid: u32,
        tid: u32,
        time_ns: u64,
        what: &What<'_>,
        calls: &[&'static str],
        function: impl FnOnce(&Callee) -> &'static str,
    ) -> Option<Self> {
        let name = |call: trace::record::CallId| calls.get(usize::from(call.0)).copied().unwrap_or("?");
        let event = match *what {
            What::Alloc { call, address, size, .. } => {
                Event::Alloc { call: name(call), address: address as _, size: size as _ }
            }
            What::AllocFailed { call, size, .. } => {
                Event::AllocFailed { call: name(call), size: size as _, kept: None }
            }
            What::Free { call, address } => Event::Free { call: name(call), address: address as _, size: None },
            What::Map { call, address, size, .. } => {
                Event::Map { call: name(call), address: address as _, size: size as _ }
            }
            What::Unmap { call, address, size, stays_mapped } => {
                Event::Unmap { call: name(call), address: address as _, size: size as _, stays_mapped }
            }
            What::Protect { address, size, prot, .. } => {
                Event::Protect { address: address as _, size: size as _, prot: prot.into() }
            }
            What::Gpu { kind, call, memory, .. } => match (kind, GpuMemory::from_trace(name(call), memory.get())) {
                (Kind::GpuAlloc, memory) => Event::GpuAlloc(memory),
                (Kind::GpuFree, memory) => Event::GpuFree(memory),
                (_, wanted) => Event::GpuAllocFailed(wanted, memory.get().serial as i32),
            },
            What::Load(module) => Event::Load { path: module.path().into() },
            What::Unload(module) => Event::Unload { path: module.path().into() },
            What::Enter { callee, resumed: false, .. } => Event::Enter { function: function(callee), arguments: None },
            What::Leave { callee, how, .. } if how != Leaving::Suspended => {
                Event::Exit { function: function(callee), result: None }
            }
            _ => return None,
        };
        Some(Self { pid, tid, time_ns, event, stack: Vec::new() })
    }
}
