//! Has the launcher scan the process as it exits, and answers the program's calls to LeakSanitizer, in `sanitizer`.

mod sanitizer;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hook::symbols::Exports;
use hook::{Call, Hook, Threads};
use protocol::scan::{Caller, Stage};
use trace::record::Owner;

use crate::loader::{self, Source};
use crate::record::modules::LoadedModule;
use crate::record::{self, scan};
use crate::sys::arch::{self, CalleeSaved, WithRegisters};
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::{foreign, fork};

/// Each thread that is in `exit` or `_exit`, as it was when the program called that.
static EXITING: Guarded<Vec<Caller>> = Guarded::new(Vec::new());
/// The first and last addresses of libc.
static LIBC: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

pub struct Leaks;

impl Source for Leaks {
    fn name(&self) -> &'static str {
        "leaks"
    }

    fn is_wanted(&self) -> bool {
        scan::is_wanted()
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
        if !self.is_wanted() {
            return;
        }
        if loaded.owner == Owner::Libc {
            patch_exits(held, loaded, threads);
        }
        sanitizer::patch(held, loaded, threads);
    }

    fn after_fork(&self, held: Held<'_>) {
        EXITING.borrow_mut(held).clear();
    }

    fn before_exit(&self) {
        if self.is_wanted() && !fork::shares_memory() {
            let is_own = |caller: &Caller| caller.thread_pointer == arch::thread_pointer();
            let caller = lock::with(|held| EXITING.borrow(held).iter().copied().rfind(is_own));
            scan::ask(Stage::Verdict, caller.flatten().unwrap_or_default());
        }
    }
}

/// A function that cannot be patched costs only precision: the verdict is still asked for, from further down the stack.
fn patch_exits(held: Held<'_>, libc: &LoadedModule, threads: Threads) {
    let exports = Exports::of(&libc.module);
    let wanted: [(&str, WithRegisters); 2] = [("exit", on_exit), ("_exit", on_final_exit)];
    let hooks = wanted
        .into_iter()
        .filter_map(|(name, then)| Some((exports.function(name)?, Hook::new(arch::with_callee_saved, then as usize))));
    LIBC[0].store(libc.range().start, Relaxed);
    LIBC[1].store(libc.range().end, Relaxed);
    // SAFETY: the functions are the module's, and take an integer.
    unsafe { loader::attach_where_possible(held, &libc.module, &Vec::from_iter(hooks), threads) };
}

/// Notes where the program is. The frames that are made from here on have slots that are never written, and pointers
/// that earlier calls have left in those would hide leaks.
fn note_caller(call: &Call, saved: &CalleeSaved, is_within_exit: bool) -> Option<Caller> {
    (foreign::is_native() && record::is_on() && !fork::shares_memory()).then_some(())?;
    let mut caller = Caller {
        stack_pointer: call.caller().stack_pointer,
        thread_pointer: arch::thread_pointer(),
        ..Caller::default()
    };
    caller.registers[..saved.len()].copy_from_slice(saved);
    // SAFETY: the slot is in the frame of the call, which is under way.
    caller.registers[saved.len()] = unsafe { *(call.caller().frame_pointer_slot as *const usize) };
    lock::with(|held| {
        let mut exiting = EXITING.borrow_mut(held);
        if !(is_within_exit && exiting.iter().any(|known| known.thread_pointer == caller.thread_pointer)) {
            exiting.push(caller);
        }
    });
    Some(caller)
}

unsafe fn on_exit(call: &Call, saved: &CalleeSaved) -> usize {
    if let Some(caller) = note_caller(call, saved, false) {
        scan::ask(Stage::Holders, caller);
    }
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}

unsafe fn on_final_exit(call: &Call, saved: &CalleeSaved) -> usize {
    // If an exit handler calls it, and not libc, that handler's frames are alive.
    note_caller(call, saved, (LIBC[0].load(Relaxed)..LIBC[1].load(Relaxed)).contains(&call.origin()));
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}
