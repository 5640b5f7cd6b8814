//! `--thread`: chooses threads by ID or by name.

use foldhash::HashSet;
use protocol::settings::Glob;
use trace::read::{Event, Trace, What};

/// The kernel keeps this many bytes of a thread's name.
const MAX_NAME_BYTES: usize = 15;

/// Some of a trace's threads.
#[derive(Clone)]
pub struct ThreadFilter(Choice);

#[derive(Clone)]
enum Choice {
    Id(u32),
    /// `found` has the image and ID of each thread that has had such a name.
    Name {
        text: String,
        glob: Glob,
        found: HashSet<(usize, u32)>,
    },
}

impl ThreadFilter {
    /// Reads an ID, or a glob for names.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let by_name = || Some(Choice::Name { text: text.into(), glob: Glob::parse(text)?, found: HashSet::default() });
        text.parse().ok().map(Choice::Id).or_else(by_name).map(Self)
    }

    /// Finds the threads with the name. That takes a pass of its own, since a thread may be named after its first events.
    pub(crate) fn look_in(&mut self, trace: &Trace) {
        let Choice::Name { text, glob, found } = &mut self.0 else { return };
        let matches = |name: &str| glob.matches(name) || name.len() == MAX_NAME_BYTES && text.starts_with(name);
        found.clear();
        trace.check(|event| {
            if let What::ThreadName(named) = event.what
                && matches(&named.name)
            {
                found.insert((event.image, named.tid));
            }
        });
    }

    pub(crate) fn is_by_id(&self) -> bool {
        matches!(self.0, Choice::Id(_))
    }

    pub(crate) fn has(&self, event: &Event<'_>) -> bool {
        match &self.0 {
            Choice::Id(tid) => *tid == event.tid,
            Choice::Name { found, .. } => found.contains(&(event.image, event.tid)),
        }
    }
}

impl std::fmt::Display for ThreadFilter {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            Choice::Id(tid) => tid.fmt(out),
            Choice::Name { text, .. } => text.fmt(out),
        }
    }
}
