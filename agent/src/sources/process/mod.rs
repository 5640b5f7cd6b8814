//! Follows the process as it `fork`s, `exec`s another program, `wait`s for a child, gives up its `rights`, and `exit`s.

mod exec;
mod exit;
mod fork;
mod rights;
mod wait;

use hook::symbols::Exports;
use hook::{Handler, Hook, JumpTargets, Threads};
use trace::record::Owner;

pub use self::exec::{is_launched, set_handoff};
use crate::loader::{Source, SyscallHandler, patcher};
use crate::record;
use crate::record::modules::LoadedModule;
use crate::sys::lock::Held;

/// The functions of libc to patch, each with its handler and that handler's context. Every way of exiting passes
/// `_exit`, after the last destructor.
const FUNCTIONS: [(&str, Handler, usize); 6] = [
    ("_exit", exit::on_exit_function, 0),
    ("setuid", rights::before_change, 0),
    ("seteuid", rights::before_change, 0),
    ("setreuid", rights::before_change, 1),
    ("setresuid", rights::before_change, 1),
    ("chroot", rights::before_change, rights::NO_USER),
];

pub struct Process;

impl Source for Process {
    fn name(&self) -> &'static str {
        "process"
    }

    fn system_call_handler(&self, number: i64, owner: Owner) -> Option<SyscallHandler> {
        match number {
            _ if owner != Owner::Libc => None,
            _ if fork::starts_child(number) => Some(fork::on_fork),
            _ if !record::is_on() => None,
            libc::SYS_execve | libc::SYS_execveat => Some(exec::on_exec),
            libc::SYS_wait4 | libc::SYS_waitid => Some(wait::on_wait),
            libc::SYS_exit_group => Some(exit::on_exit_group),
            _ => None,
        }
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
        if loaded.owner != Owner::Libc || !record::is_on() {
            return;
        }
        let exports = Exports::of(&loaded.module);
        let found =
            FUNCTIONS.map(|(name, handler, context)| Some((exports.function(name)?, Hook::new(handler, context))));
        let jump_targets = JumpTargets::scan(&loaded.module, found.iter().flatten().map(|&(function, _)| function));
        for (function, hook) in found.into_iter().flatten() {
            // Without one of them nothing is lost silently: the image stays unsealed, or its losses are counted.
            // SAFETY: the function is the module's, was scanned, and takes only integers and pointers.
            let _ = unsafe { patcher(held).attach(&loaded.module, function, &jump_targets, hook, threads) };
        }
    }
}
