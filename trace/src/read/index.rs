//! Indexes one image: what it is, how it ended, and where each ring's records are.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::Arc;
use std::{fmt, io};

use prost::Message as _;

use super::OpenError;
use super::reading::{Reading, drop_unused_areas};
use super::scan::{Found, Scanner};
use super::timeline::Scale;
use crate::chunk::{Content, Span};
use crate::clock::Sample;
use crate::folder::{Folder, ImageName};
use crate::live::{MappedSlot, RING_WORDS, SLOT_BYTES};
use crate::message::{Ending, Info, Seal};
use crate::record::CallId;

/// Stands for the end of a ring whose slot cannot be mapped.
const UNKNOWN_END: u64 = u64::MAX;

/// One process, from its start, fork or exec to its end or next exec.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Image {
    /// The name that its files share.
    pub name: ImageName,
    /// The description that it began with.
    pub info: Info,
    /// When it began, since the trace did.
    pub start_ns: u64,
    /// How it ended.
    pub ending: Ending,
    /// Whether it is known to have ended.
    pub sealed: bool,
    /// How many of its events could not be recorded.
    pub lost_events: u64,
    /// Whether its process is known to be recording it still.
    #[cfg_attr(feature = "serde", serde(default))]
    pub running: bool,
}

impl Image {
    pub(super) fn new(name: ImageName, info: Option<Info>) -> Self {
        let info = info.unwrap_or_else(|| Info { pid: name.pid, ..Info::default() });
        Self { name, info, start_ns: 0, ending: Ending::Unknown, sealed: false, lost_events: 0, running: false }
    }

    /// The warning for an image that has rings and no seal, and is not known to be running.
    pub fn unsealed_warning(&self) -> String {
        format!("{self} is still running, or ended with nobody able to close its record")
    }

    /// Takes the ending and the losses from its seal, and returns the reasons why events may be missing.
    pub(super) fn close(&mut self, seal: Option<&Seal>) -> Vec<String> {
        let mut warnings =
            Vec::from_iter(self.info.untraced.as_ref().map(|reason| format!("{self} ran untraced: {reason}")));
        if let Some(&Seal { ending, lost_events, loss_errno, .. }) = seal {
            self.ending = Ending::from_bits(ending);
            self.lost_events = lost_events;
            let cause = io::Error::from_raw_os_error(loss_errno);
            warnings.extend(
                (lost_events > 0)
                    .then(|| format!("{self} lost {lost_events} events that could not be written: {cause}")),
            );
        }
        warnings
    }

    /// The name of the function or system call behind an event.
    pub fn call_name(&self, call: CallId) -> &str {
        self.info.calls.get(usize::from(call.0)).map_or("?", String::as_str)
    }

    /// The number of bytes that the kernel rounds the size of a mapping call up to a multiple of.
    pub fn grain_of(&self, call: CallId) -> u64 {
        if self.call_name(call) == "brk" { 1 } else { self.info.page_size.max(1) }
    }
}

impl fmt::Display for Image {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "process {}", self.info.pid)?;
        self.info.command.first().map_or(Ok(()), |program| write!(out, " ({})", String::from_utf8_lossy(program)))
    }
}

/// Consecutive records of one ring.
#[derive(Clone)]
pub struct Piece {
    pub span: Span,
    pub store: Store,
}

impl Piece {
    /// A piece of words that were copied from a ring at `position`, unless they are too few for a record.
    pub fn copied(ring: u32, position: u64, words: Vec<u64>) -> Option<Self> {
        let span = Span { ring, position, words: words.len() as u32, first_stamp: *words.get(1)? };
        Some(Self { span, store: Store::Words(Arc::new(words)) })
    }
}

/// Where a piece's words are.
#[derive(Clone)]
pub enum Store {
    /// In the chunk at this offset of the events file.
    Chunk(u64),
    /// Copied from the ring, where they still were.
    Words(Arc<Vec<u64>>),
}

/// Where a ring's records are.
pub struct IndexedRing {
    /// By position.
    pub pieces: Vec<Piece>,
    /// The position at which the ring ends, if that is known.
    pub end: Option<u64>,
}

/// Where an image's records are.
pub struct Source {
    pub events: CString,
    /// The file of its rings, if that was there and the image had no seal.
    open_rings: Option<CString>,
    pub rings: Vec<IndexedRing>,
    /// With their stamps.
    pub readings: Vec<(u64, Reading)>,
    /// The last reading of the image's clocks.
    pub latest: Sample,
    pub scale: Scale,
}

impl Source {
    /// Whether its rings have been removed since it was indexed.
    pub fn has_lost_its_rings(&self) -> bool {
        self.open_rings.as_ref().is_some_and(|rings| rustix::fs::stat(rings).is_err())
    }

    /// How many words of records it has.
    pub fn words(&self) -> u64 {
        self.rings.iter().flat_map(|ring| &ring.pieces).map(|piece| u64::from(piece.span.words)).sum()
    }

    pub fn first_stamp(&self) -> u64 {
        self.rings.iter().filter_map(|ring| Some(ring.pieces.first()?.span.first_stamp)).min().unwrap_or(0)
    }
}

/// What has been found in an image's files.
#[derive(Default)]
struct Contents {
    info: Option<Info>,
    seal: Option<Seal>,
    pieces: BTreeMap<u32, Vec<Piece>>,
    readings: Vec<(u64, Reading)>,
    latest: Sample,
    damaged: bool,
    newer: Option<u16>,
}

impl Contents {
    /// Copies what is still in the rings, and returns what a seal would say now.
    fn read_rings(&mut self, rings: &CString) -> Option<Seal> {
        let first = MappedSlot::open_to_read(rings, 0).ok().filter(|slot| slot.status().is_published())?;
        let mut buffer = vec![0; RING_WORDS];
        let claimed = first.status().rings();
        // A damaged count must not cost more than the file could hold.
        let count = u64::from(claimed).min(rustix::fs::stat(rings).ok()?.st_size as u64 / SLOT_BYTES as u64) as u32;
        self.damaged |= count < claimed;
        // Backwards, because the first ring defines what the others refer to.
        let mut ends: Vec<u64> = (0..count)
            .rev()
            .map(|ring| {
                let Ok(slot) = MappedSlot::open_to_read(rings, ring) else { return UNKNOWN_END };
                let (position, words) = slot.ring().peek(&mut buffer);
                self.pieces.entry(ring).or_default().extend(Piece::copied(ring, position, words.to_vec()));
                position.saturating_add(words.len() as u64)
            })
            .collect();
        ends.reverse();
        Some(first.status().seal(ends))
    }

    fn read_chunks(&mut self, events: &CString) -> io::Result<()> {
        let mut scanner = Scanner::open(events)?;
        let mut offset = 0;
        loop {
            let start = offset;
            match scanner.next(&mut offset)? {
                // A reading after the seal may be of another program that has the same process ID.
                Found::Chunk(header) if header.content == Content::Residency && self.seal.is_some() => {}
                Found::Chunk(header) => {
                    self.latest = self.latest.max(header.written);
                    let payload = &scanner.payload[..];
                    match header.content {
                        Content::Info => self.info = Info::decode(payload).ok(),
                        // The process and the launcher may both have sealed it; the second may know less.
                        Content::Seal => self.seal = self.seal.take().or_else(|| Seal::decode(payload).ok()),
                        Content::Residency | Content::Scan => self.readings.extend(
                            Reading::decode(header.content, payload).map(|reading| (header.written.stamp, reading)),
                        ),
                        Content::Records => {
                            let piece = Piece { span: header.span, store: Store::Chunk(start) };
                            self.pieces.entry(header.span.ring).or_default().push(piece);
                        }
                    }
                }
                Found::Damage => self.damaged = true,
                Found::Unfinished => {
                    self.damaged = true;
                    return Ok(());
                }
                Found::Newer(version) => {
                    self.newer = Some(version);
                    return Ok(());
                }
                Found::End => return Ok(()),
            }
        }
    }
}

pub struct Indexed {
    pub image: Image,
    pub source: Source,
    /// Why events may be missing.
    pub warnings: Vec<String>,
}

/// An image's description, if that is whole, and the offset after it. `None` until the first chunk has been written.
pub fn describe(events: &CString) -> Option<(Option<Info>, u64)> {
    let mut scanner = Scanner::open(events).ok()?;
    let mut offset = 0;
    let Ok(Found::Chunk(_)) = scanner.next(&mut offset) else { return None };
    Some((Info::decode(&scanner.payload[..]).ok(), offset))
}

/// Reads an image's files once through.
pub fn read(folder: &Folder, name: ImageName) -> Result<Indexed, OpenError> {
    let files = folder.image(name);
    let mut contents = Contents::default();
    // Read the rings before the file: what leaves them meanwhile is in the file by then.
    let so_far = contents.read_rings(&files.rings);
    let scanned = contents.read_chunks(&files.events);
    if let Some(version) = contents.newer {
        return Err(OpenError::Newer(version));
    }
    let damaged = contents.damaged || contents.info.is_none();
    let mut image = Image { sealed: contents.seal.is_some(), ..Image::new(name, contents.info) };
    let mut warnings = Vec::new();
    let mut warn = |text: String| warnings.push(format!("{image} {text}"));
    match scanned {
        Err(error) => warn(format!("cannot be read from {name}.events: {error}")),
        Ok(()) if damaged => warn(format!("has damaged or missing bytes in {name}.events")),
        Ok(()) => {}
    }
    match (&contents.seal, &so_far) {
        (Some(_), _) => {}
        (None, Some(_)) => warnings.push(image.unsealed_warning()),
        (None, None) => warn("has lost the end of its record".into()),
    }
    let open_rings = (so_far.is_some() && !image.sealed).then_some(files.rings);
    let seal = contents.seal.or(so_far);
    warnings.extend(image.close(seal.as_ref()));
    let mut pieces = contents.pieces;
    pieces.values_mut().for_each(|pieces| pieces.sort_by_key(|piece| piece.span.position));
    let rings = match &seal {
        Some(seal) => (0..)
            .zip(&seal.ends)
            .map(|(ring, &end)| IndexedRing {
                pieces: pieces.remove(&ring).unwrap_or_default(),
                end: Some(end).filter(|&end| end != UNKNOWN_END),
            })
            .collect(),
        None => pieces.into_values().map(|pieces| IndexedRing { pieces, end: None }).collect(),
    };
    let mut readings = contents.readings;
    readings.sort_by_key(|&(stamp, _)| stamp);
    drop_unused_areas(&mut readings);
    let source =
        Source { events: files.events, open_rings, rings, readings, latest: contents.latest, scale: Scale::default() };
    Ok(Indexed { image, source, warnings })
}
