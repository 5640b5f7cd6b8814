//! Tells a signal to the launcher alone from one to its whole process group, which the program has had
//! already. The kernel does not say which it was, so an idle process in the group is asked.

use std::ffi::c_int;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::signals::Signals;

/// Its whole command line. Were that like the launcher's, `pkill` would reach both.
pub const NAME: &str = "signal-witness";
/// A service manager signals the processes of a job one after another.
const PATIENCE: Duration = Duration::from_millis(10);

pub struct Witness(Child);

impl Witness {
    /// It inherits the launcher's mask, in which every signal is blocked.
    pub fn spawn() -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        command.spawn().map(Self)
    }

    /// Whether it has had this signal since it was last asked.
    pub fn got(&mut self, signal: c_int) -> io::Result<bool> {
        // After a SIGSTOP to the group, the launcher may have been continued alone.
        let stopped = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if waitid(WaitId::Pid(Pid::from_child(&self.0)), stopped)?.is_some() {
            return Ok(false);
        }
        let (questions, answers) =
            self.0.stdin.as_mut().zip(self.0.stdout.as_mut()).ok_or(io::ErrorKind::BrokenPipe)?;
        let mut byte = [signal as u8];
        questions.write_all(&byte)?;
        answers.read_exact(&mut byte)?;
        Ok(byte != [0])
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The witness's side. It ends when the launcher does.
pub fn serve() {
    Signals::all().mask(libc::SIG_BLOCK);
    for signal in io::stdin().lock().bytes().map_while(Result::ok) {
        let got = Signals::of([signal.into()]).take(PATIENCE).is_some();
        let _ = rustix::io::write(io::stdout(), &[got.into()]);
    }
}
