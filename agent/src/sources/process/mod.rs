//! Follows the process as it `fork`s, `exec`s another program, `wait`s for a child, gives up its `rights`, and `exit`s.
//! `memory_lock`, `prctl` and `seccomp` keep the agent from tripping limits and modes that the program sets. `thread_name` notices names.

mod exec;
mod exit;
mod fork;
mod memory_lock;
mod prctl;
mod rights;
mod seccomp;
mod thread_name;
mod wait;

use hook::symbols::Exports;
use hook::{Handler, Hook, Threads};
use trace::record::Owner;

pub use self::exec::{is_launched, set_handoff};
use crate::loader::{self, Source, SyscallHandler, system_calls};
use crate::record;
use crate::record::modules::LoadedModule;
use crate::sys::lock::Held;
use crate::sys::{arch, own_pages};

/// The functions of libc to patch, each with its handler and that handler's context. Every way of exiting passes
/// `_exit`, after the last destructor.
const FUNCTIONS: [(&str, Handler, usize); 7] = [
    ("_exit", exit::on_exit_function, 0),
    ("setuid", rights::before_change, 0),
    ("seteuid", rights::before_change, 0),
    ("setreuid", rights::before_change, 1),
    ("setresuid", rights::before_change, 1),
    ("chroot", rights::before_change, rights::NO_USER),
    ("pthread_setname_np", thread_name::on_pthread_setname, 0),
];

/// The functions of libc to patch where `wait4` has no site. Every other way to wait passes one of them. `waitid` may still
/// have a site then, but only for libc's own use.
const WAITS: [(&str, i64); 2] = [("wait4", libc::SYS_wait4), ("waitid", libc::SYS_waitid)];

pub struct Process;

impl Source for Process {
    fn name(&self) -> &'static str {
        "process"
    }

    fn system_call_handler(&self, number: i64, owner: Owner) -> Option<SyscallHandler> {
        match number {
            _ if owner != Owner::Libc => None,
            _ if fork::starts_child(number) => Some(fork::on_fork),
            _ if arch::SET_THREAD_POINTER.contains(&number) => Some(fork::on_set_thread_pointer),
            libc::SYS_mlockall => Some(memory_lock::on_mlockall),
            _ if !record::is_on() => None,
            libc::SYS_pivot_root | libc::SYS_setns => Some(rights::on_change_of_root),
            libc::SYS_prctl => Some(prctl::on_prctl),
            libc::SYS_seccomp => Some(seccomp::on_seccomp),
            libc::SYS_execve | libc::SYS_execveat => Some(exec::on_exec),
            libc::SYS_wait4 | libc::SYS_waitid => Some(wait::on_wait),
            libc::SYS_exit_group => Some(exit::on_exit_group),
            _ => None,
        }
    }

    /// Memory locks are not inherited.
    fn after_fork(&self, _: Held<'_>) {
        own_pages::LOCKS_FUTURE.store(false, std::sync::atomic::Ordering::Relaxed);
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
        if loaded.owner != Owner::Libc || !record::is_on() {
            return;
        }
        exec::find_agent(held);
        let exports = Exports::of(&loaded.module);
        let waits = WAITS.into_iter().filter(|_| !system_calls::libc_has_site(held, libc::SYS_wait4));
        let wanted = FUNCTIONS
            .into_iter()
            .chain(waits.map(|(name, number)| (name, wait::on_function as Handler, number as usize)));
        let found = Vec::from_iter(
            wanted.filter_map(|(name, handler, context)| Some((exports.function(name)?, Hook::new(handler, context)))),
        );
        // Without one of them nothing is lost silently: the image stays unsealed, or its losses are counted.
        // SAFETY: the functions are the module's, and take only integers and pointers.
        unsafe { loader::attach_where_possible(held, &loaded.module, &found, threads) };
    }
}
