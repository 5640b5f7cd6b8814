//! Starts the program in the state that the launcher itself was started in, and waits for it.

use std::ffi::{CStr, CString};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use inject_run::launch::exec::Exec;
use inject_run::launch::watch::Watch;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use trace::message::Ending;

use crate::resources::Resources;
use crate::signals::{Forwarder, InheritedSignals};

pub struct Child {
    pid: Pid,
}

/// How the program has ended.
#[derive(Clone, Copy)]
pub struct Exit {
    pub ending: Ending,
    /// Whether it died of a SIGINT that the terminal sent.
    pub is_by_ctrl_c: bool,
}

/// The launcher's environment as it is: in its order, and with any variable that is there twice.
pub fn variables() -> Vec<CString> {
    // SAFETY: `environ` is a null-terminated array of strings, and there is no other thread to change it.
    (0..).map_while(|index| unsafe { Some(CStr::from_ptr((*libc::environ.add(index)).as_ref()?).into()) }).collect()
}

impl Child {
    pub fn spawn(exec: Exec, resources: Resources, signals: InheritedSignals) -> io::Result<Self> {
        let become_program = move || {
            signals.restore();
            resources.apply()?;
            Err(exec.run())
        };
        // SAFETY: the closure only makes system calls. It execs or fails, so `Command` never uses the name.
        let started = unsafe { Command::new("unused").pre_exec(become_program).spawn() }?;
        Ok(Self { pid: Pid::from_child(&started) })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    /// Drains rings and forwards signals until the program ends.
    pub fn wait(self, watch: &mut Watch<'_>) -> io::Result<Exit> {
        let mut forwarder = Forwarder::new(self.pid);
        // NOWAIT leaves the program a zombie, so that its ID cannot be reused before its image is sealed.
        let changes = WaitIdOptions::EXITED | WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let ending = loop {
            if !forwarder.handle_next(watch.step()) {
                continue;
            }
            let Some(status) = waitid(WaitId::Pid(self.pid), changes)? else { continue };
            match (status.exit_status(), status.terminating_signal()) {
                (Some(code), _) => break Ending::Exit(code as u8),
                (_, Some(signal)) => break Ending::Signal(signal as u8),
                _ => forwarder.stop_with_program(),
            }
        };
        watch.seal_child(self.pid(), ending);
        waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED)?;
        let is_by_ctrl_c = ending == Ending::Signal(libc::SIGINT as u8) && forwarder.last_sigint_was_ctrl_c();
        Ok(Exit { ending, is_by_ctrl_c })
    }
}
