//! What happens on a fatal signal, and on those that ask for stacks, a freeze or a switch. It all runs in a signal handler.
//!
//! `signals` catches them, on a `signal_stack` if need be. `stacks` shows a `backtrace`, or has `gdb` show them all, and
//! `print` gets the text to stderr. `freeze` stops the process.

mod backtrace;
mod freeze;
mod gdb;
mod print;
mod signal_stack;
mod signals;
mod stacks;

use trace::record::Owner;

use crate::loader::{Source, SyscallHandler};
use crate::sys::lock::Held;

pub struct Diagnostics;

impl Source for Diagnostics {
    fn name(&self) -> &'static str {
        "diagnostics"
    }

    fn system_call_handler(&self, number: i64, owner: Owner) -> Option<SyscallHandler> {
        match number {
            _ if owner != Owner::Libc => None,
            libc::SYS_rt_sigaction if signals::catches_any() => Some(signals::on_sigaction),
            libc::SYS_set_robust_list if signal_stack::is_wanted() => Some(signal_stack::on_thread_start),
            _ => None,
        }
    }
}

/// Catches the signals that the settings ask for, at start.
pub fn install(held: Held<'_>) {
    signal_stack::install(held);
    signals::install();
}
