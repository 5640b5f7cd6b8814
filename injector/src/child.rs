//! A program that [`Command::spawn`](crate::Command::spawn) has started.

use std::io;
use std::process::{self, ChildStderr, ChildStdin, ChildStdout};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use agent::Record;

use crate::capture::Capture;
use crate::run::{Outcome, Run};

/// A program that is running under the agent, or has ended. It is used as a [`std::process::Child`] is.
///
/// Dropping it neither kills the program nor stops the callback.
#[derive(Debug)]
pub struct Child {
    /// The program's standard input, if that is piped.
    pub stdin: Option<ChildStdin>,
    /// Its standard output, if that is piped.
    pub stdout: Option<ChildStdout>,
    /// Its standard error, if that is piped.
    pub stderr: Option<ChildStderr>,
    pid: u32,
    /// Reaping and killing both take this lock, so a signal never goes to a process ID that has been reused.
    process: Arc<Mutex<process::Child>>,
    /// The thread that delivers the events and reaps the program, until it is joined.
    follower: Option<JoinHandle<io::Result<Outcome>>>,
    outcome: Option<Outcome>,
}

fn lock(process: &Mutex<process::Child>) -> MutexGuard<'_, process::Child> {
    process.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Child {
    pub(crate) fn follow(
        run: Run,
        mut process: process::Child,
        callback: impl FnMut(Record) + Send + 'static,
    ) -> io::Result<Self> {
        let pid = process.id();
        let stdin = process.stdin.take();
        let stdout = process.stdout.take();
        let stderr = process.stderr.take();
        let process = Arc::new(Mutex::new(process));
        let shared = Arc::clone(&process);
        let follower = thread::Builder::new()
            .name("inject-events".into())
            .spawn(move || run.follow(pid, || lock(&shared).try_wait(), callback))
            .inspect_err(|_| {
                // The caller gets no `Child` with which to end the program.
                let mut process = lock(&process);
                let _ = process.kill().and_then(|()| process.wait());
            })?;
        Ok(Self { stdin, stdout, stderr, pid, process, follower: Some(follower), outcome: None })
    }

    /// The program's process ID.
    pub fn id(&self) -> u32 {
        self.pid
    }

    /// Sends SIGKILL to the program, unless it has ended. The callback still gets all events up to that moment.
    pub fn kill(&mut self) -> io::Result<()> {
        lock(&self.process).kill()
    }

    /// Closes [`stdin`](Self::stdin), and waits until the program has ended and the callback has had its last event.
    /// A later call gives the same outcome.
    ///
    /// A program that fills a piped stdout or stderr stops until that is read. Read it first, or use
    /// [`wait_with_output`](Self::wait_with_output).
    ///
    /// # Panics
    ///
    /// If the callback has panicked, the panic goes on here.
    pub fn wait(&mut self) -> io::Result<Outcome> {
        drop(self.stdin.take());
        if let Some(follower) = self.follower.take() {
            self.outcome = Some(follower.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        self.outcome.clone().ok_or_else(|| io::Error::other("an earlier wait for this program has failed"))
    }

    /// The outcome if [`wait`](Self::wait) would return at once, and otherwise `None`.
    pub fn try_wait(&mut self) -> io::Result<Option<Outcome>> {
        self.follower.as_ref().is_none_or(JoinHandle::is_finished).then(|| self.wait()).transpose()
    }

    /// Waits as [`wait`](Self::wait) does, and meanwhile collects a piped stdout and stderr in the outcome.
    pub fn wait_with_output(mut self) -> io::Result<Outcome> {
        let capture = Capture::start(self.stdout.take(), self.stderr.take())?;
        Ok(capture.finish(self.wait()?))
    }
}
