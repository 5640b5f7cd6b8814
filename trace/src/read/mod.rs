//! Reads a trace back as events in time order. Every byte is checked; whatever is damaged or
//! missing becomes a warning, and the rest is still read.
//!
//! `scan` finds the chunks of a file, `index` sorts them into rings, `timeline` turns stamps into
//! times, `fetch` decodes them, `merge` interleaves the rings, and `calls` pairs exits with entries.
//! [`Tail`] follows a trace while it is written.

mod calls;
mod event;
mod fetch;
mod index;
mod merge;
mod scan;
mod tail;
mod timeline;

use std::convert::Infallible;
use std::path::Path;

use rustix::io::Errno;

pub use self::event::{Callee, Event, Leaving, Operands, What};
pub use self::index::Image;
pub use self::tail::Tail;
use crate::FORMAT_VERSION;
use crate::folder::{Folder, Manifest};

/// Why a path cannot be read as a trace.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum OpenError {
    /// It is a file, or a folder of something else.
    #[error("it is not a trace: a trace is a folder that inject-run or libagent.so made")]
    NotATrace,
    /// A later release wrote it.
    #[error("it has trace format {0}, and this release reads up to format {FORMAT_VERSION}: upgrade inject")]
    Newer(u16),
    /// The system refused.
    #[error(transparent)]
    System(Errno),
}

/// A trace, indexed and ready to be replayed.
pub struct Trace {
    images: Vec<Image>,
    sources: Vec<index::Source>,
    warnings: Vec<String>,
}

impl Trace {
    /// Indexes the trace in a folder.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let folder = Folder::new(path).map_err(OpenError::System)?;
        let manifest = folder.manifest();
        let names = folder.images().map_err(|error| match error {
            Errno::NOTDIR => OpenError::NotATrace,
            other => OpenError::System(other),
        })?;
        let mut warnings = Vec::new();
        match manifest {
            Ok(Manifest::Sound { version, .. }) if version > FORMAT_VERSION => return Err(OpenError::Newer(version)),
            Ok(Manifest::Sound { .. }) => {}
            Ok(Manifest::Foreign) | Err(_) if names.is_empty() => return Err(OpenError::NotATrace),
            _ => warnings.push("the trace's manifest is damaged or missing".into()),
        }
        if names.is_empty() {
            warnings.push("no process was recorded".into());
        }
        let indexed = names.into_iter().map(|name| index::read(&folder, name, &mut warnings));
        let (mut images, mut sources): (Vec<_>, Vec<_>) = indexed.collect::<Result<Vec<_>, _>>()?.into_iter().unzip();
        timeline::calibrate(&mut images, &mut sources);
        Ok(Self { images, sources, warnings })
    }

    /// Its images. Those of one process ID are adjacent, in the order in which they ran.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// Shows every event to `visit`, in time order, until that fails. Returns the reasons why events
    /// may be missing; there are none if the trace is complete.
    pub fn replay<E>(&self, visit: impl FnMut(&Event<'_>) -> Result<(), E>) -> Result<Vec<String>, E> {
        self.replay_rings(usize::MAX, visit)
    }

    /// The reasons why events may be missing, as far as they show without decoding every event. `visit` is
    /// shown those about modules and hooks.
    pub fn check(&self, mut visit: impl FnMut(&Event<'_>)) -> Vec<String> {
        // An image's messages are all in its first ring.
        let Ok(warnings) = self.replay_rings(1, |event| {
            visit(event);
            Ok::<_, Infallible>(())
        });
        warnings
    }

    fn replay_rings<E>(&self, rings: usize, visit: impl FnMut(&Event<'_>) -> Result<(), E>) -> Result<Vec<String>, E> {
        let mut warnings = self.warnings.clone();
        std::thread::scope(|scope| {
            merge::replay(&self.images, &self.sources, &fetch::Fetcher::start(scope), rings, &mut warnings, visit)
        })?;
        let mut seen = std::collections::HashSet::new();
        warnings.retain(|warning| seen.insert(warning.clone()));
        Ok(warnings)
    }
}
