//! Tells a signal to the launcher alone from one to its whole process group, which the program has had already.
//!
//! The kernel does not say which it was. So the launcher keeps an idle process in the group, the witness, and asks
//! whether that has had the signal too.

use std::ffi::c_int;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::signals::SignalSet;

/// The witness's whole command line. If it were like the launcher's, `pkill` would signal both.
pub const NAME: &str = "signal-witness";
/// How long the witness waits for its copy. A service manager signals the processes of a job one after another.
const PATIENCE: Duration = Duration::from_millis(10);

pub struct Witness {
    process: Child,
}

impl Witness {
    /// The witness inherits the launcher's mask, in which every signal is blocked.
    pub fn spawn() -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        Ok(Self { process: command.spawn()? })
    }

    /// Whether the witness has had this signal since it was last asked.
    pub fn got(&mut self, signal: c_int) -> io::Result<bool> {
        // After a SIGSTOP to the group, the launcher may have been continued alone. A stopped witness cannot answer.
        let stopped = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if waitid(WaitId::Pid(Pid::from_child(&self.process)), stopped)?.is_some() {
            return Ok(false);
        }
        let questions = self.process.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        let answers = self.process.stdout.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        let mut byte = [signal as u8];
        questions.write_all(&byte)?;
        answers.read_exact(&mut byte)?;
        Ok(byte != [0])
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The witness's main loop. It ends when the launcher closes the pipe.
pub fn serve() {
    SignalSet::all().mask(libc::SIG_BLOCK);
    for signal in io::stdin().lock().bytes().map_while(Result::ok) {
        let got = SignalSet::of([signal.into()]).take(PATIENCE).is_some();
        let _ = rustix::io::write(io::stdout(), &[got.into()]);
    }
}
