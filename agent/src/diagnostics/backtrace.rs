//! Gets a thread's stack and last events printed: by the launcher, which knows lines, or else by symbol.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;

use hook::symbols::{self, Exports, Symbol};
use protocol::notice::{self, Notice};
use trace::message::{Crash, Message};
use trace::read::{self, Parsed, What};

use super::wait_until;
use crate::arch::Frame;
use crate::state::{self, State};
use crate::thread::{self, Thread};
use crate::{functions, log, stack};

const MAX_FRAMES: usize = 64;
const LAST_EVENTS: usize = 8;
/// How long the launcher gets to take a notice, and then to print it.
const PATIENCE_MS: [u32; 2] = [5_000, 60_000];

/// Addresses, innermost first, each with how often it repeats.
pub struct Backtrace {
    addresses: [u64; MAX_FRAMES],
    repeats: [u32; MAX_FRAMES],
    count: usize,
}

impl Backtrace {
    pub fn of(context: &libc::ucontext_t) -> Self {
        let mut own = Self { addresses: [0; _], repeats: [0; _], count: 0 };
        let all = stack::frames_from(Frame::interrupted(context)).map(|frame| frame.address);
        for address in all.filter(|&address| !stack::is_agents(address)) {
            match own.count.checked_sub(1) {
                Some(last) if own.addresses[last] == address as u64 => own.repeats[last] += 1,
                _ if own.count == MAX_FRAMES => break,
                _ => (own.addresses[own.count], own.count) = (address as u64, own.count + 1),
            }
        }
        own
    }

    /// Tells the trace that the process dies here.
    pub fn record(&self, signal: i32) {
        let stack = stack::name(&self.addresses[..self.count]).0;
        state::with(|state| {
            state.recorder.message(Message::Crash(Crash { signal: signal as u32, stack }));
            state.recorder.read_residency(true);
        });
    }

    pub fn frames(&self, state: &State) -> Vec<notice::Frame> {
        let frame = |(&address, repeats): (&u64, u32)| notice::Frame {
            module: state.modules.at(address as usize).map(|known| known.described.clone()),
            address,
            repeats: repeats.into(),
        };
        self.addresses[..self.count].iter().zip(self.repeats).map(frame).collect()
    }
}

/// The calling thread's.
pub fn last_events(state: &State) -> Vec<String> {
    let name =
        |call: trace::record::CallId| state.recorder.info.calls.get(usize::from(call.0)).map_or("?", String::as_str);
    let line = |record: &Parsed<'_>| {
        Some(match *record {
            Parsed::Event(
                What::Alloc { call, address, size, .. }
                | What::Map { call, address, size, .. }
                | What::Unmap { call, address, size, .. }
                | What::Protect { call, address, size, .. },
            ) => format!("  {} {address:#x} size {size}", name(call)),
            Parsed::Event(What::Free { call, address }) => format!("  {} {address:#x}", name(call)),
            Parsed::Event(What::AllocFailed { call, size, .. }) => format!("  {} failed, size {size}", name(call)),
            Parsed::Event(What::Gpu { call, memory, .. }) => {
                format!("  {} {:#x} size {}", name(call), memory.get().address, memory.get().size)
            }
            Parsed::Call(mark) => format!(
                "  {} {}",
                if mark.exit.is_some() { "exit" } else { "enter" },
                state.functions.name_of(state.recorder.serial(), mark.number)
            ),
            _ => return None,
        })
    };
    // What comes before a thread's name in a ring is an earlier thread's.
    let words = Thread::current().lanes.recent(8 * LAST_EVENTS);
    let mut lines = Vec::from_iter(read::last_records(&words).iter().rev().map_while(line).take(LAST_EVENTS));
    lines.extend((!lines.is_empty()).then(|| "its last events:".into()));
    lines.reverse();
    lines
}

fn by_symbol(state: &State, address: usize) -> String {
    let Some(known) = state.modules.at(address) else { return format!("{address:#x}") };
    let mut name = None;
    let mut consider = |Symbol { name: raw, function, .. }: Symbol<'_>| {
        if name.is_none() && address.wrapping_sub(function.address) < function.size {
            name = Some(functions::shown(raw, false));
        }
    };
    Exports::of(&known.module).functions().for_each(&mut consider);
    symbols::each_in_file(&known.module, consider);
    format!("{} in {}+{:#x}", name.as_deref().unwrap_or("??"), known.file_name(), address - known.module.bias())
}

/// Gets a notice printed, and returns when it has been.
pub fn print(make: impl FnOnce(&State) -> Notice) {
    let write = |state: &State, notice: &Notice| {
        let rest =
            notice.sum_up.map(|_| format!("for what holds it, run: inject-report {:?}", state.recorder.folder.path()));
        log::write(notice.text(|frame| vec![by_symbol(state, frame.address as usize)], rest.as_slice()).as_bytes());
    };
    let post = |state: &mut State| {
        let info = &state.recorder.info;
        let rank = info.rank.map(|rank| format!(" rank {rank}")).unwrap_or_default();
        let notice = Notice {
            label: format!("{} pid {}{rank}", String::from_utf8_lossy(&info.host), thread::pid()),
            ..make(state)
        };
        let needs_launcher = !notice.frames.is_empty() || notice.sum_up.is_some();
        let can_post = needs_launcher && state.handoff.as_ref().is_some_and(|handoff| handoff.is_launched);
        let Some(Ok(path)) =
            can_post.then(|| notice.post(&state.recorder.folder, state.recorder.place.space, thread::tid()))
        else {
            write(state, &notice);
            return None;
        };
        let paths = [path.clone(), path.with_extension("taken")];
        Some((notice, paths.map(|path| CString::new(path.into_os_string().into_vec()).unwrap_or_default())))
    };
    let Some(posted) = state::with(post).flatten() else { return };
    let is_gone = |index: usize| wait_until(PATIENCE_MS[index], || rustix::fs::stat(&*posted.1[index]).is_err());
    let is_left = !is_gone(0) && rustix::fs::unlink(&*posted.1[0]).is_ok();
    is_gone(1);
    state::with(|state| is_left.then(|| write(state, &posted.0)));
    state::exclusive(|| drop(posted));
}
