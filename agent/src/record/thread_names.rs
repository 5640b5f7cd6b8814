//! Tells the trace what threads are called.

use trace::file::read_small;
use trace::message::{Message, ThreadName};

use super::message;
use crate::sys::lock::Held;
use crate::sys::{environment, sandbox, thread};

/// The kernel keeps this many bytes of a name.
const MAX_NAME_BYTES: usize = 15;

/// Records that a thread of this process has been given a name.
pub fn record(held: Held<'_>, tid: u32, name: &[u8]) {
    let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into_owned();
    message(held, Message::ThreadName(ThreadName { tid, name }));
}

/// The name that the kernel gave the first thread, which says no more than the command does.
fn programs_name() -> &'static [u8] {
    let name = environment::program_name();
    &name[..name.len().min(MAX_NAME_BYTES)]
}

/// Records the name that the calling thread has as it begins to record: one that it has inherited, or got before the agent came.
pub(super) fn record_current(held: Held<'_>) {
    let mut buffer = [0; MAX_NAME_BYTES + 1];
    let read = sandbox::unless_confined(|| read_small(c"/proc/thread-self/comm", &mut buffer).map(<[u8]>::len));
    if let Some(name) = buffer[..read.unwrap_or(0)].strip_suffix(b"\n").filter(|&name| name != programs_name()) {
        record(held, thread::tid(), name);
    }
}
