//! Tells when the files in a folder may have come or gone, without asking the file system.
//!
//! On a shared file system each listing is a request to the metadata server, and a job has a launcher for each rank. The
//! kernel reports the changes that are made from this machine, which are all that a launcher needs to know of.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// Closing an inotify descriptor takes milliseconds, so a run that is shorter than this does without.
const SHORTEST_WATCHED_RUN: Duration = Duration::from_millis(250);
/// How often to look if the kernel cannot watch the folder, as when the user has no inotify instances left.
const UNWATCHED_INTERVAL: Duration = Duration::from_millis(500);

enum State {
    Young { start: Instant },
    Watched(OwnedFd),
    Unwatched { last_look: Instant },
}

pub struct Changes {
    folder: PathBuf,
    state: State,
}

impl Changes {
    pub fn of(folder: PathBuf) -> Self {
        Self { folder, state: State::Young { start: Instant::now() } }
    }

    fn watch(&self) -> rustix::io::Result<OwnedFd> {
        let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let changes = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::DELETE_SELF;
        inotify::add_watch(&watcher, &self.folder, changes)?;
        Ok(watcher)
    }

    /// Whether the folder may have changed since the last call.
    pub fn take(&mut self) -> bool {
        match &mut self.state {
            State::Young { start } if start.elapsed() < SHORTEST_WATCHED_RUN => true,
            State::Young { .. } => {
                self.state = self.watch().map_or(State::Unwatched { last_look: Instant::now() }, State::Watched);
                true
            }
            State::Watched(watcher) => {
                let mut events = [0; 4096];
                std::iter::from_fn(|| rustix::io::read(&*watcher, &mut events).ok()).count() > 0
            }
            State::Unwatched { last_look } => {
                let is_due = last_look.elapsed() >= UNWATCHED_INTERVAL;
                if is_due {
                    *last_look = Instant::now();
                }
                is_due
            }
        }
    }
}
