//! Turns a trace's events into [`Record`]s.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::Path;
use std::sync::mpsc::{self, SendError};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;

use agent::{Event, Record};
use report::{Frames, Search, Symbols};
use trace::folder::ImageName;
use trace::read::{Callee, Image, OpenError, Trace, What};
use trace::record::Events;

use crate::stacks::ImageStacks;

/// Records cross to the iterator's thread this many at a time.
const BATCH: usize = 1024;

/// Events name their calls by `&'static str`, so each distinct name is leaked once.
fn intern(name: &str) -> &'static str {
    static KEPT: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    kept.get(name).copied().unwrap_or_else(|| {
        let name = &*String::from(name).leak();
        kept.insert(name);
        name
    })
}

/// What is remembered of an image until it ends.
struct ImageState {
    /// The names that its records' call numbers stand for.
    calls: Vec<&'static str>,
    /// By [`Callee::index`].
    functions: HashMap<usize, &'static str>,
    /// The size of each heap block that it holds, by address.
    block_sizes: HashMap<usize, usize>,
    stacks: ImageStacks,
}

/// What the caller wants to get.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    pub events: agent::Events,
    pub with_stacks: bool,
}

impl Default for Delivery {
    /// Every event, without stacks.
    fn default() -> Self {
        Self { events: agent::Events::ALL, with_stacks: false }
    }
}

/// Turns events into records. It must see every event, in order.
pub struct Translator {
    wanted: agent::Events,
    /// Present if records are to have stacks.
    symbols: Option<Symbols>,
    images: HashMap<ImageName, ImageState>,
}

impl Translator {
    pub fn new(Delivery { events, with_stacks }: Delivery) -> Self {
        Self { wanted: events, symbols: with_stacks.then(Symbols::default), images: HashMap::new() }
    }

    /// Has it also use the names that the trace in a folder keeps.
    fn with_names_in(self, folder: &Path) -> Self {
        let search = Search { traces: vec![folder.into()], ..Search::default() };
        Self { symbols: self.symbols.map(|_| Symbols::new(&search, Frames::Mixed)), ..self }
    }

    pub fn record(&mut self, image: &Image, event: &trace::read::Event<'_>) -> Option<Record> {
        let what = &event.what;
        if matches!(what, What::End) {
            self.images.remove(&image.name);
            return None;
        }
        let state = self.images.entry(image.name).or_insert_with(|| ImageState {
            calls: image.info.calls.iter().map(|name| intern(name)).collect(),
            functions: HashMap::new(),
            block_sizes: HashMap::new(),
            stacks: ImageStacks::default(),
        });
        let stack = self.symbols.as_mut().map(|symbols| state.stacks.observe(what, symbols));
        // A trace has modules even if they were not asked for, since its stacks need them.
        if matches!(what, What::Load(_) | What::Unload(_)) && !image.info.has_recorded(Events::MODULE) {
            return None;
        }
        let function =
            |callee: &Callee| *state.functions.entry(callee.index).or_insert_with(|| intern(&callee.function.name));
        let mut record = Record::from_trace(image.info.pid, event.tid, event.time_ns, what, &state.calls, function)?;
        match &mut record.event {
            Event::Alloc { address, size, .. } if self.wanted.intersects(agent::Events::FREE) => {
                state.block_sizes.insert(*address, *size);
            }
            Event::Free { address, size, .. } => *size = state.block_sizes.remove(address),
            _ => {}
        }
        record.stack = stack.unwrap_or_default();
        record.event.kind().intersects(self.wanted).then_some(record)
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

/// Opens the trace in a folder. Its records have no call stacks; [`read_with_stacks`] gives those.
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
    open(folder.as_ref(), false)
}

/// Opens a trace as [`read`] does, and fills in [`Record::stack`]. The names come from the files of the program and its
/// libraries, or else from those that the trace keeps.
pub fn read_with_stacks(folder: impl AsRef<Path>) -> io::Result<Records> {
    open(folder.as_ref(), true)
}

fn open(folder: &Path, with_stacks: bool) -> io::Result<Records> {
    let trace = Trace::open(folder).map_err(|error| match error {
        OpenError::System(errno) => errno.into(),
        other => io::Error::new(io::ErrorKind::InvalidData, other),
    })?;
    if !trace.totals().is_empty() {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it was recorded with --aggregate, and has no events"));
    }
    let folder = std::path::absolute(folder)?;
    let (sender, batches) = mpsc::sync_channel(2);
    let reader = std::thread::Builder::new().spawn(move || {
        let mut translator = Translator::new(Delivery { with_stacks, ..Delivery::default() }).with_names_in(&folder);
        let mut batch = Vec::new();
        let warnings: Result<_, SendError<_>> = trace.replay(|event| {
            batch.extend(translator.record(&trace.images()[event.image], event));
            if batch.len() < BATCH { Ok(()) } else { sender.send(std::mem::take(&mut batch)) }
        });
        let _ = sender.send(batch);
        warnings.unwrap_or_default()
    })?;
    Ok(Records { batches: batches.into_iter().flatten(), reader })
}
