//! Starts the program as the launcher itself was started, and attends it until it ends.

use std::ffi::{CString, OsString, c_char};
use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, ptr};

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use trace::message::Ending;
use trace::program::Obstacle;

use crate::program::{CannotRun, Program};
use crate::signals::{Inherited, Relay};
use crate::watch::Watch;

pub struct Child {
    pid: Pid,
    inherited: Inherited,
}

fn pointers(strings: &[CString]) -> impl Iterator<Item = *const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()])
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
    /// Runs it with the launcher's environment, in its order, followed by `added`.
    pub fn spawn(program: &Program, command: &[OsString], added: &[CString]) -> Result<Self, CannotRun> {
        let cannot_run = |cause: io::Error| CannotRun { name: command[0].clone().into(), cause };
        let words = command.iter().map(|word| CString::new(word.as_bytes()));
        let words = words.collect::<Result<Vec<_>, _>>().map_err(|error| cannot_run(error.into()))?;
        let (path, added, inherited) = (program.path.clone(), added.to_vec(), Inherited::take_over());
        // `execvpe` hands what the kernel refuses to the shell, which is right for scripts alone.
        let exec = if program.obstacle == Some(Obstacle::Foreign) { libc::execve } else { libc::execvpe };
        // `Command` would sort the variables, and drop the second `LD_PRELOAD`.
        let become_program = move || {
            // SAFETY: `environ` is a null-terminated array, and there is no other thread to change it.
            let theirs = (0..).map(|index| unsafe { *libc::environ.add(index) }.cast_const());
            let variables: Vec<_> = theirs.take_while(|entry| !entry.is_null()).chain(pointers(&added)).collect();
            let arguments: Vec<_> = pointers(&words).collect();
            inherited.restore();
            // SAFETY: both arrays are null-terminated, and their strings outlive the call.
            unsafe { exec(path.as_ptr(), arguments.as_ptr(), variables.as_ptr()) };
            Err(io::Error::last_os_error())
        };
        // SAFETY: the launcher has one thread, so its copy may allocate.
        let started = unsafe { Command::new(&command[0]).pre_exec(become_program).spawn() }.map_err(cannot_run)?;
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
