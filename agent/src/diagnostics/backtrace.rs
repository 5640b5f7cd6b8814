//! A thread's stack and last events, as a signal handler finds them.

use protocol::notice;
use trace::message::{Crash, Message};
use trace::read::{self, Parsed, What};

use crate::record::modules::modules;
use crate::record::{self, ProcessRecorder, ThreadRecorder, python, stack};
use crate::sources::functions;
use crate::sys::arch::Frame;
use crate::sys::lock::{self, Held};

const MAX_FRAMES: usize = 64;
const LAST_EVENTS: usize = 8;
/// Enough for those, even if each has a new stack.
const RECENT_WORDS: usize = 512 * LAST_EVENTS;

/// The addresses of a stack, innermost first, each with how often it repeats.
pub struct Backtrace {
    addresses: [u64; MAX_FRAMES],
    repeats: [u32; MAX_FRAMES],
    count: usize,
    first: Frame,
}

impl Backtrace {
    pub fn of(context: &libc::ucontext_t) -> Self {
        let mut own = Self { addresses: [0; _], repeats: [0; _], count: 0, first: Frame::interrupted(context) };
        let all = stack::frames_from(own.first).map(|frame| frame.address);
        for address in all.filter(|&address| !stack::is_agents(address)) {
            match own.count.checked_sub(1) {
                Some(last) if own.addresses[last] == address as u64 => own.repeats[last] += 1,
                _ if own.count == MAX_FRAMES => break,
                _ => {
                    own.addresses[own.count] = address as u64;
                    own.count += 1;
                }
            }
        }
        own
    }

    /// Tells the trace that the process dies here.
    pub fn record(&self, signal: i32) {
        let is_cut = self.addresses[..self.count].last().is_some_and(|&last| !stack::is_outermost(last as usize));
        let native = stack::intern(&self.addresses[..self.count], is_cut);
        let mix = |recorder: &mut ThreadRecorder| recorder.add_python_frames(native, self.first, MAX_FRAMES);
        let mixed = python::is_present().then(|| record::with_recorder(record::Local::current(), mix)).flatten();
        let stack = mixed.unwrap_or(native).0;
        lock::with(|held| {
            record::message(held, Message::Crash(Crash { signal: signal as u32, stack }));
            ProcessRecorder::get(held).map(|mut recorder| recorder.record_residency(true))
        });
    }

    pub fn frames(&self, held: Held<'_>) -> Vec<notice::Frame> {
        let frame = |(&address, repeats): (&u64, u32)| notice::Frame {
            module: modules(held).at(address as usize).map(|loaded| loaded.description.clone()),
            address,
            repeats: repeats.into(),
        };
        self.addresses[..self.count].iter().zip(self.repeats).map(frame).collect()
    }
}

/// The calling thread's last events, as lines of text.
pub fn last_events(held: Held<'_>) -> Vec<String> {
    let Some(recorder) = ProcessRecorder::get(held) else { return Vec::new() };
    let name = |call: trace::record::CallId| recorder.info.calls.get(usize::from(call.0)).map_or("?", String::as_str);
    let line = |record: &Parsed<'_>| {
        Some(match *record {
            Parsed::Event(
                What::Alloc { call, address, size, .. }
                | What::PythonAlloc { call, address, size, .. }
                | What::Map { call, address, size, .. }
                | What::Unmap { call, address, size, .. }
                | What::Protect { call, address, size, .. },
            ) => format!("  {} {address:#x} size {size}", name(call)),
            Parsed::Event(What::Free { call, address } | What::PythonFree { call, address }) => {
                format!("  {} {address:#x}", name(call))
            }
            Parsed::Event(What::AllocFailed { call, size, .. }) => format!("  {} failed, size {size}", name(call)),
            Parsed::Event(What::Gpu { call, memory, .. }) => {
                format!("  {} {:#x} size {}", name(call), memory.get().address, memory.get().size)
            }
            Parsed::Event(What::Tensor { call, storage: [address, size, ..], .. }) => {
                format!("  {} {address:#x} size {size}", name(call))
            }
            // Number 0 is the function whose calls measure the cost of tracing.
            Parsed::Call(mark) if mark.number != 0 => format!(
                "  {} {}",
                if mark.exit.is_some() { "exit" } else { "enter" },
                functions::name_of(held, mark.number)
            ),
            _ => return None,
        })
    };
    // What comes before a thread's ID in a ring is an earlier thread's.
    let words = record::Local::current().recent_words(RECENT_WORDS);
    let mut records = read::last_records(&words);
    records.retain(|record| {
        !matches!(record, Parsed::Event(What::OffCpu(_) | What::MixedStack { .. }) | Parsed::Stack(..))
    });
    let mut lines = Vec::from_iter(records.iter().rev().map_while(line).take(LAST_EVENTS));
    lines.extend((!lines.is_empty()).then(|| "its last events:".into()));
    lines.reverse();
    lines
}
