//! Code that is in no module. The trace treats a process's perf map as the module of all such code, and keeps the lines of
//! it that its stacks need.

use std::collections::BTreeSet;

use protocol::symbols::perf_map::{self, UsedLines};
use trace::message::{Message, Module};

use super::{ProcessRecorder, message, saved_modules};
use crate::sys::lock::{Guarded, Held};
use crate::sys::sandbox;

struct State {
    /// Those that a walk has come to.
    addresses: BTreeSet<u64>,
    /// The maps that may name them: those of the processes that this one was forked from, and last its own.
    maps: Vec<Module>,
}

static STATE: Guarded<State> = Guarded::new(State { addresses: BTreeSet::new(), maps: Vec::new() });

fn announce(held: Held<'_>, state: &mut State) {
    let Some((pid, start_ns)) = ProcessRecorder::get(held).map(|recorder| (recorder.info.pid, recorder.info.wall_ns))
    else {
        return;
    };
    let map = perf_map::module(pid, start_ns, start_ns);
    message(held, Message::PerfMap(map.clone()));
    state.maps.push(map);
}

/// Runs when a walk has come to such an address, before a stack with it is defined.
pub fn on_stack(held: Held<'_>, address: usize) {
    let mut state = STATE.borrow_mut(held);
    if state.maps.is_empty() {
        announce(held, &mut state);
    }
    state.addresses.insert(address as u64);
}

pub(super) fn after_fork(held: Held<'_>) {
    let mut state = STATE.borrow_mut(held);
    if !state.maps.is_empty() {
        announce(held, &mut state);
    }
}

/// Saves the lines in the trace. A runtime may write its map as late as at exit.
pub fn save_names(held: Held<'_>) {
    let state = STATE.borrow(held);
    let Some(own) = state.maps.last() else { return };
    let _ = sandbox::unless_confined(|| {
        let mut used = UsedLines::new(&state.addresses);
        for map in &state.maps {
            if rustix::fs::stat(map.path()).is_ok_and(|file| perf_map::is_current(&file, map.modified_ns)) {
                trace::file::each_line(map.path(), |line| used.add(line))?;
            }
        }
        saved_modules::destination(held, own)
            .map_or(Ok(()), |path| saved_modules::write(&path, &[used.into_map().into()]))
    });
}
