//! Takes stock of one image: what it is, how it ended, and where each ring's records are.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::{fmt, io};

use prost::Message as _;

use super::OpenError;
use super::scan::{Found, Scanner};
use super::timeline::Scale;
use crate::chunk::{Content, Span};
use crate::clock::Sample;
use crate::folder::{Folder, ImageName};
use crate::live::{MappedSlot, RING_WORDS, SLOT_BYTES};
use crate::message::{Ending, Info, Seal};
use crate::record::CallId;
use crate::residency::Residency;

/// One process, from its start, fork or exec to its end or next exec.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Image {
    /// Its files' name.
    pub name: ImageName,
    /// What it said of itself.
    pub info: Info,
    /// When it began, since the trace did.
    pub start_ns: u64,
    /// How it ended.
    pub ending: Ending,
    /// Whether it is known to have ended.
    pub sealed: bool,
    /// How many of its events could not be recorded.
    pub lost_events: u64,
}

impl Image {
    pub(super) fn new(name: ImageName, info: Option<Info>) -> Self {
        let info = info.unwrap_or_else(|| Info { pid: name.pid, ..Info::default() });
        Self { name, info, start_ns: 0, ending: Ending::Unknown, sealed: false, lost_events: 0 }
    }

    /// Takes note of how it has ended, and returns the reasons why events may be missing.
    pub(super) fn close(&mut self, seal: Option<&Seal>) -> Vec<String> {
        let mut warnings =
            Vec::from_iter(self.info.untraced.as_ref().map(|reason| format!("{self} ran untraced: {reason}")));
        if let Some(&Seal { ending, lost_events, loss_errno, .. }) = seal {
            (self.ending, self.lost_events) = (Ending::from_bits(ending), lost_events);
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
}

impl fmt::Display for Image {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "process {}", self.info.pid)?;
        self.info.command.first().map_or(Ok(()), |program| write!(out, " ({})", String::from_utf8_lossy(program)))
    }
}

/// Consecutive records of one ring.
pub struct Piece {
    pub span: Span,
    pub store: Store,
}

pub enum Store {
    /// In the chunk at this offset of the events file.
    Chunk(u64),
    /// Copied from the ring, where they still were.
    Words(Vec<u64>),
}

/// Where an image's records are.
pub struct Source {
    pub events: CString,
    /// For each ring, its pieces by position, and the position at which it ends.
    pub rings: Vec<(Vec<Piece>, u64)>,
    /// With their stamps. Only the last and the largest keep their areas.
    pub readings: Vec<(u64, Residency)>,
    /// The last reading of the image's clocks.
    pub latest: Sample,
    pub scale: Scale,
}

impl Source {
    pub fn first_stamp(&self) -> u64 {
        self.rings.iter().filter_map(|(pieces, _)| Some(pieces.first()?.span.first_stamp)).min().unwrap_or(0)
    }
}

#[derive(Default)]
struct Stock {
    info: Option<Info>,
    seal: Option<Seal>,
    pieces: BTreeMap<u32, Vec<Piece>>,
    readings: Vec<(u64, Residency)>,
    latest: Sample,
    damaged: bool,
    newer: Option<u16>,
}

impl Stock {
    /// Copies what is still in the rings, and returns what a seal would say now.
    fn take_rings(&mut self, rings: &CString) -> Option<Seal> {
        let first = MappedSlot::open_to_read(rings, 0).ok().filter(|slot| slot.status().is_published())?;
        let (mut buffer, claimed) = (vec![0; RING_WORDS], first.status().rings());
        // A damaged count must not cost more than the file could hold.
        let count = u64::from(claimed).min(rustix::fs::stat(rings).ok()?.st_size as u64 / SLOT_BYTES as u64) as u32;
        self.damaged |= count < claimed;
        // Backwards, because the first ring defines the stacks that the others refer to.
        let mut ends: Vec<u64> = (0..count)
            .rev()
            .map(|ring| {
                let Ok(slot) = MappedSlot::open_to_read(rings, ring) else { return u64::MAX };
                let (position, words) = slot.ring().peek(&mut buffer);
                if let &[_, first_stamp, ..] = words {
                    let span = Span { ring, position, words: words.len() as u32, first_stamp };
                    self.pieces.entry(ring).or_default().push(Piece { span, store: Store::Words(words.to_vec()) });
                }
                position.saturating_add(words.len() as u64)
            })
            .collect();
        ends.reverse();
        Some(first.status().seal(ends))
    }

    fn take_chunks(&mut self, events: &CString) -> io::Result<()> {
        let (mut scanner, mut offset) = (Scanner::open(events)?, 0);
        loop {
            let start = offset;
            match scanner.next(&mut offset)? {
                // The process ID may be running another program by then.
                Found::Chunk(header) if header.content == Content::Residency && self.seal.is_some() => {}
                Found::Chunk(header) => {
                    self.latest = self.latest.max(header.written);
                    let payload = &scanner.payload[..];
                    match header.content {
                        Content::Info => self.info = Info::decode(payload).ok(),
                        // The process and the launcher may both have sealed it; the second may know less.
                        Content::Seal => self.seal = self.seal.take().or_else(|| Seal::decode(payload).ok()),

                        Content::Residency => self
                            .readings
                            .extend(Residency::decode(payload).map(|reading| (header.written.stamp, reading))),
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

/// Reads an image's files once through. Also returns whatever may have cost events.
pub fn read(folder: &Folder, name: ImageName) -> Result<(Image, Source, Vec<String>), OpenError> {
    let (files, mut stock) = (folder.image(name), Stock::default());
    // The rings come first: what leaves them meanwhile is in the events file by then.
    let so_far = stock.take_rings(&files.rings);
    let scanned = stock.take_chunks(&files.events);
    if let Some(version) = stock.newer {
        return Err(OpenError::Newer(version));
    }
    let damaged = stock.damaged || stock.info.is_none();
    let mut image = Image { sealed: stock.seal.is_some(), ..Image::new(name, stock.info) };
    let mut warnings = Vec::new();
    let mut warn = |text: String| warnings.push(format!("{image} {text}"));
    match scanned {
        Err(error) => warn(format!("cannot be read from {name}.events: {error}")),
        Ok(()) if damaged => warn(format!("has damaged or missing bytes in {name}.events")),
        Ok(()) => {}
    }
    match (&stock.seal, &so_far) {
        (Some(_), _) => {}
        (None, Some(_)) => warn("is still running, or ended with nobody able to close its record".into()),
        (None, None) => warn("has lost the end of its record".into()),
    }
    let seal = stock.seal.or(so_far);
    warnings.extend(image.close(seal.as_ref()));
    let mut pieces = stock.pieces;
    let rings = match &seal {
        Some(seal) => {
            (0..).zip(&seal.ends).map(|(ring, &end)| (pieces.remove(&ring).unwrap_or_default(), end)).collect()
        }
        None => pieces.into_values().map(|pieces| (pieces, u64::MAX)).collect(),
    };
    let mut readings = stock.readings;
    readings.sort_by_key(|&(stamp, _)| stamp);
    let detailed = || (0..readings.len()).filter(|&index| !readings[index].1.areas.is_empty());
    let kept = [detailed().next_back(), detailed().max_by_key(|&index| readings[index].1.resident_bytes)];
    (0..readings.len())
        .filter(|&index| !kept.contains(&Some(index)))
        .for_each(|index| readings[index].1.areas = Vec::new());
    let mut source = Source { events: files.events, rings, readings, latest: stock.latest, scale: Scale::default() };
    source.rings.iter_mut().for_each(|(pieces, _)| pieces.sort_by_key(|piece| piece.span.position));
    Ok((image, source, warnings))
}
