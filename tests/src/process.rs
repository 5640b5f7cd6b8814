//! Runs a command in a process group of its own, so that nothing of it outlives its test.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use wait_timeout::ChildExt;

/// Only a hang takes this long.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Waits for something that another process brings about.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIME_LIMIT / 10, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// What a command did.
#[derive(Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Outcome {
    /// The exit status, or 128 plus the number of the signal that killed it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Asserts that the command exited with 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status == 0, "status {}\n{}\n{}", self.status, self.stdout, self.stderr);
        self
    }

    /// Asserts that the command exited with 0 and left stderr empty, and returns its stdout.
    #[track_caller]
    pub fn quiet(self) -> String {
        assert_eq!(self.stderr, "");
        self.success().stdout
    }

    /// Asserts that the command exited with `status`, and that its stderr is one line that contains `cause`.
    #[track_caller]
    pub fn says(self, status: i32, cause: &str) {
        assert!(self.status == status && self.stderr.lines().count() == 1 && self.stderr.contains(cause), "{self:?}");
    }
}

/// A command that has been started. Dropping this kills its process group.
pub struct Running {
    child: Child,
    stdout: File,
    stderr: File,
}

fn contents(mut file: &File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Running {
    /// Waits until stdout contains `text`, and returns all of stdout so far.
    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        wait_until(|| contents(&self.stdout).contains(text));
        contents(&self.stdout)
    }

    /// Waits until stderr contains `text`, and returns all of stderr so far.
    #[track_caller]
    pub fn wait_for_error(&self, text: &str) -> String {
        wait_until(|| contents(&self.stderr).contains(text));
        contents(&self.stderr)
    }

    /// The process that was started.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Signals only the process that was started.
    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Signals the whole process group.
    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(self.pid(), signal).unwrap();
    }

    /// Waits for the process that was started. The rest of its group runs on until this is dropped.
    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        let status = self.child.wait_timeout(TIME_LIMIT).unwrap().expect("it hangs");
        let status = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap();
        let stderr = contents(&self.stderr);
        let stderr =
            stderr.split_inclusive('\n').filter(|line| !line.starts_with("qemu: uncaught target signal")).collect();
        Outcome { status, stdout: contents(&self.stdout), stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = kill_process_group(self.pid(), Signal::KILL);
        let _ = self.child.wait();
    }
}

/// How tests run a [`Command`].
pub trait Run {
    /// Starts the command with no input.
    fn start(&mut self) -> Running;

    /// Runs the command to its end.
    #[track_caller]
    fn run(&mut self) -> Outcome {
        self.start().finish()
    }
}

impl Run for Command {
    #[track_caller]
    fn start(&mut self) -> Running {
        // Append mode, because the command shares the file position, which a test rewinds to read.
        let [stdout, stderr] = [(); 2].map(|()| tempfile::Builder::new().append(true).tempfile().unwrap().into_file());
        self.stdin(Stdio::null()).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        match self.process_group(0).spawn() {
            Ok(child) => Running { child, stdout, stderr },
            Err(error) => {
                let program = self.get_program();
                panic!("cannot run {program:?}: {error}; only #[ignore]d tests can use what scripts/test installs")
            }
        }
    }
}
