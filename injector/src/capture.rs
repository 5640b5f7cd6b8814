//! Collects a program's piped output, on threads of its own so that a slow callback does not hold the program up.
//!
//! `std`'s `wait_with_output` reads to the end of the pipe, which never comes if a daemon has inherited it. This stops
//! collecting when the program has ended. It then goes on reading and discards the rest, so the daemon gets no SIGPIPE.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{ChildStderr, ChildStdout};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use crate::run::Outcome;

struct Pipe {
    file: File,
    /// What has been read, or `None` once that has been taken. Every read holds this lock, to keep the bytes in order.
    collected: Mutex<Option<Vec<u8>>>,
}

impl Pipe {
    fn start_reading(end: impl Into<OwnedFd>) -> io::Result<Arc<Self>> {
        let pipe = Arc::new(Self { file: File::from(end.into()), collected: Mutex::new(Some(Vec::new())) });
        rustix::io::ioctl_fionbio(&pipe.file, true)?;
        let shared = Arc::clone(&pipe);
        thread::Builder::new().name("inject-output".into()).spawn(move || shared.read_until_closed())?;
        Ok(pipe)
    }

    fn lock(&self) -> MutexGuard<'_, Option<Vec<u8>>> {
        self.collected.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_until_closed(&self) {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let mut readable = libc::pollfd { fd: self.file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: the pointer is to one `pollfd`, as the count says.
            unsafe { libc::poll(&mut readable, 1, -1) };
            let mut collected = self.lock();
            match (&self.file).read(&mut buffer) {
                Ok(count @ 1..) => collected.iter_mut().for_each(|bytes| bytes.extend_from_slice(&buffer[..count])),
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                Ok(0) | Err(_) => return,
            }
        }
    }

    /// All that has been written until now.
    fn take(&self) -> Vec<u8> {
        let mut collected = self.lock();
        let mut bytes = collected.take().unwrap_or_default();
        let waiting = rustix::io::ioctl_fionread(&self.file).unwrap_or(0);
        let _ = (&self.file).take(waiting).read_to_end(&mut bytes);
        bytes
    }
}

pub struct Capture {
    stdout: Option<Arc<Pipe>>,
    stderr: Option<Arc<Pipe>>,
}

impl Capture {
    pub fn start(stdout: Option<ChildStdout>, stderr: Option<ChildStderr>) -> io::Result<Self> {
        Ok(Self {
            stdout: stdout.map(Pipe::start_reading).transpose()?,
            stderr: stderr.map(Pipe::start_reading).transpose()?,
        })
    }

    /// Puts the output into the outcome of a program that has ended.
    pub fn finish(self, outcome: Outcome) -> Outcome {
        let take = |pipe: Option<Arc<Pipe>>| pipe.map(|pipe| pipe.take()).unwrap_or_default();
        Outcome { stdout: take(self.stdout), stderr: take(self.stderr), ..outcome }
    }
}
