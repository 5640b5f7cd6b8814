//! Starts the program as the launcher itself was started, and attends it until it ends.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use inject_run::launch::exec::Exec;
use inject_run::launch::watch::Watch;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use trace::message::Ending;

use crate::resources::Resources;
use crate::signals::{Inherited, Relay};

pub struct Child {
    pid: Pid,
    inherited: Inherited,
}

/// The launcher's variables as they are: in their order, and with any that is there twice.
pub fn variables() -> Vec<CString> {
    // SAFETY: `environ` is a null-terminated array of strings, and there is no other thread to change it.
    (0..).map_while(|index| unsafe { Some(CStr::from_ptr((*libc::environ.add(index)).as_ref()?).into()) }).collect()
}

/// Lets go of all but stderr, so that the other end of a pipe sees the program close it.
fn release_descriptors() -> io::Result<()> {
    // SAFETY: the launcher has nothing open of its own at this point.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    loop {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        if null.as_raw_fd() > libc::STDERR_FILENO {
            return Ok(rustix::stdio::dup2_stdin(&null).and(rustix::stdio::dup2_stdout(&null))?);
        }
        // It fills a place that was closed, where a file of ours would otherwise receive messages.
        let _ = null.into_raw_fd();
    }
}

impl Child {
    pub fn spawn(exec: Exec, resources: Resources) -> io::Result<Self> {
        let inherited = Inherited::take_over();
        let become_program = move || {
            inherited.restore();
            resources.apply()?;
            Err(exec.run())
        };
        // SAFETY: the closure only makes system calls. It never gets as far as the name.
        let started = unsafe { Command::new("unused").pre_exec(become_program).spawn() }?;
        let _ = release_descriptors();
        Ok(Self { pid: Pid::from_child(&started), inherited })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    /// Drains rings and passes signals on until it ends, and says how it did.
    pub fn attend(self, watch: &mut Watch<'_>) -> io::Result<Ending> {
        let mut relay = Relay::new(self.pid);
        // It is not reaped, so its ID stays its own.
        let changes = WaitIdOptions::EXITED | WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let ending = loop {
            if !relay.wait(watch.step()) {
                continue;
            }
            let Some(status) = waitid(WaitId::Pid(self.pid), changes)? else { continue };
            match (status.exit_status(), status.terminating_signal()) {
                (Some(code), _) => break Ending::Exit(code as u8),
                (_, Some(signal)) => break Ending::Signal(signal as u8),
                _ => relay.program_has_stopped(),
            }
        };
        watch.ended(self.pid(), ending);
        waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED)?;
        drop(relay);
        self.inherited.accept_interrupts();
        Ok(ending)
    }
}
