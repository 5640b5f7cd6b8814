//! Keeps a process's children and threads recorded after a change of user or root, which can put the trace's folder out
//! of its reach. [`protocol::spares`] explains how.

use protocol::spares::Client;
use rustix::fs::OFlags;
use trace::file::File;
use trace::folder::Folder;
use trace::live::MappedSlot;
use trace::message::Info;

use super::image::{Image, count_lost};

/// Whether the process can count on opening the trace's files.
#[derive(Default)]
pub enum Access {
    /// It has the user and root with which it began.
    #[default]
    Unchanged,
    /// It has changed one of them, and a launcher provides what it cannot create.
    ThroughLauncher(Client),
    /// It has changed one of them, and has no help.
    Uncertain,
}

impl Access {
    /// Prepares for a change of user or root. `has_own_launcher` says whether a launcher serves this trace alone.
    pub fn before_change(&mut self, folder: &Folder, image: &Image, has_own_launcher: bool) {
        if !matches!(self, Self::ThroughLauncher(_)) {
            let spares = has_own_launcher.then(|| Client::create(folder).ok()).flatten();
            *self = spares.map_or(Self::Uncertain, Self::ThroughLauncher);
        }
        if has_own_launcher {
            // A thread with a full ring then waits for the launcher, even if that has not found this image yet.
            image.status.set_watched(true);
        }
    }

    /// Makes sure that the trace will tell of the child. This process's image may be sealed before the child has run.
    pub fn before_fork(&mut self, image: &Image) {
        match self {
            Self::Unchanged => {}
            Self::ThroughLauncher(spares) => spares.before_fork(),
            Self::Uncertain => _ = File::open(&image.files.events, OFlags::WRONLY).map_err(count_lost),
        }
    }

    /// Follows [`Access::before_fork`] in both processes, with what `fork` has returned.
    pub fn after_fork(&mut self, result: isize) {
        if let Self::ThroughLauncher(spares) = self {
            spares.after_fork(result);
        }
    }

    /// Forgets the parent's spare, in a forked child.
    pub fn begin_child(&mut self) {
        if let Self::ThroughLauncher(spares) = self {
            spares.begin_child();
        }
    }

    /// The first slot of a spare rings file, for a child that cannot create its own.
    pub fn take_spare(&mut self, space: u32, info: &Info) -> Option<MappedSlot> {
        let Self::ThroughLauncher(spares) = self else { return None };
        spares.take(space, info)
    }

    pub fn spares(&self) -> Option<&Client> {
        let Self::ThroughLauncher(spares) = self else { return None };
        Some(spares)
    }
}
