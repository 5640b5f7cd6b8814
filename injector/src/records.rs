//! Turns a trace's events into [`Record`]s.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::Path;
use std::sync::mpsc::{self, SendError};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;

use agent::Record;
use trace::folder::ImageName;
use trace::read::{Callee, Image, OpenError, Trace, What};
use trace::record::Events;

/// Records cross to the iterator's thread this many at a time.
const BATCH: usize = 1024;

/// Events name their calls by strings that last for ever, so each distinct name is kept once.
fn keep(name: &str) -> &'static str {
    static KEPT: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    kept.get(name).copied().unwrap_or_else(|| {
        let name = &*String::from(name).leak();
        kept.insert(name);
        name
    })
}

#[derive(Default)]
pub struct Translator {
    calls: HashMap<ImageName, Vec<&'static str>>,
    functions: HashMap<(ImageName, usize), &'static str>,
}

impl Translator {
    pub fn record(&mut self, image: &Image, tid: u32, time_ns: u64, what: &What<'_>) -> Option<Record> {
        // Modules are always in a trace, for the sake of its stacks.
        if matches!(what, What::Load(_) | What::Unload(_)) && !Events(image.info.events).contains(Events::MODULE) {
            return None;
        }
        let calls =
            self.calls.entry(image.name).or_insert_with(|| image.info.calls.iter().map(|name| keep(name)).collect());
        let function = |callee: &Callee| {
            *self.functions.entry((image.name, callee.index)).or_insert_with(|| keep(&callee.function.name))
        };
        Record::from_trace(image.info.pid, tid, time_ns, what, calls, function)
    }
}

/// The events of a saved trace, in time order.
#[derive(Debug)]
pub struct Records {
    batches: std::iter::Flatten<mpsc::IntoIter<Vec<Record>>>,
    reader: JoinHandle<Vec<String>>,
}

impl Records {
    /// Skips the events that are left, and returns the reasons why some may be missing. There are none if
    /// the trace is complete.
    pub fn warnings(self) -> Vec<String> {
        self.batches.for_each(drop);
        self.reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Iterator for Records {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        self.batches.next()
    }
}

/// Opens the trace in a folder.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let trace = folder.path();
/// inject_run::Command::new("ls").trace(trace).run(|_| {})?;
///
/// let mut records = inject_run::read(trace)?;
/// assert!(records.any(|record| matches!(record.event, inject_run::Event::Alloc { .. })));
/// assert!(records.warnings().is_empty());
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn read(folder: impl AsRef<Path>) -> io::Result<Records> {
    let trace = Trace::open(folder.as_ref()).map_err(|error| match error {
        OpenError::System(errno) => errno.into(),
        other => io::Error::new(io::ErrorKind::InvalidData, other),
    })?;
    if !trace.totals().is_empty() {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it was recorded with --aggregate, and has no events"));
    }
    let (sender, batches) = mpsc::sync_channel(2);
    let reader = std::thread::Builder::new().spawn(move || {
        let (mut translator, mut batch) = (Translator::default(), Vec::new());
        let warnings: Result<_, SendError<_>> = trace.replay(|event| {
            batch.extend(translator.record(&trace.images()[event.image], event.tid, event.time_ns, &event.what));
            if batch.len() < BATCH { Ok(()) } else { sender.send(std::mem::take(&mut batch)) }
        });
        let _ = sender.send(batch);
        warnings.unwrap_or_default()
    })?;
    Ok(Records { batches: batches.into_iter().flatten(), reader })
}
