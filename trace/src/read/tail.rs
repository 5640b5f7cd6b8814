//! Follows the images of this machine while they are written, and feeds them to the merge in rounds.
//!
//! Each round has a watermark: the time at which it begins, or the stamp of an earlier record that a ring says is pending.
//! Whatever a record before the watermark depends on has been published by then, and is in a ring or an events file.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use prost::Message as _;
use rustix::fs::OFlags;

use super::event::{Event, split_record};
use super::fetch::Fetcher;
use super::index::{Image, Piece, Store};
use super::merge::{End, Input, Limit, Merge};
use super::scan::{Found, Scanner};
use super::timeline::{self, Scale, nanoseconds};
use crate::chunk::Content;
use crate::clock::{Clock, Sample};
use crate::codec::Decoder;
use crate::file::File;
use crate::folder::{Folder, ImageFiles, ImageName, Place};
use crate::live::{MappedSlot, RING_WORDS};
use crate::message::{Info, Seal};
use crate::residency::Residency;

/// One call of [`Tail::poll`] reads about this many words at most, so that the launcher stays responsive.
const WORDS_AT_ONCE: usize = 1 << 19;
/// A record that has been pending for this long is assumed never to come.
const PENDING_TIMEOUT_NS: u64 = 5_000_000_000;

/// The files of an image that has not ended.
struct Followed {
    files: ImageFiles,
    /// How far its events file has been scanned.
    offset: u64,
    slots: Vec<MappedSlot>,
}

impl Followed {
    fn map_new_slots(&mut self) {
        while (self.slots.len() as u32) < self.slots.first().map_or(1, |first| first.status().rings())
            && let Ok(slot) = MappedSlot::open(&self.files.rings, self.slots.len() as u32)
        {
            self.slots.push(slot);
        }
    }

    /// The time of the earliest record that a ring has announced and not yet published.
    fn earliest_pending(&self, scale: Scale, now: u64) -> Option<u64> {
        let times = self.slots.iter().filter_map(|slot| slot.ring().pending()).map(|stamp| scale.fine(stamp));
        times.filter(|&time| nanoseconds(time) + PENDING_TIMEOUT_NS > nanoseconds(now)).min()
    }

    /// Copies the whole records that are in the rings now.
    fn copy_rings(&self) -> Vec<Piece> {
        let copy = |(number, slot): (u32, &MappedSlot)| {
            let ring = slot.ring();
            let tail = ring.tail();
            let mut words = vec![0; ring.head().saturating_sub(tail).min(RING_WORDS as u64) as usize];
            let (position, mut rest) = ring.peek(&mut words);
            let copied = rest.len();
            while split_record(&mut rest).is_some() {}
            let whole = copied - rest.len();
            words.truncate(whole);
            Piece::copied(number, position, words)
        };
        (0..).zip(&self.slots).filter_map(copy).collect()
    }

    /// Adds the new chunks of the events file to `input`. Returns the seal's warnings if the seal is among them.
    fn scan(&mut self, image: &mut Image, input: &mut Input) -> Option<Vec<String>> {
        let mut scanner = Scanner::open(&self.files.events).ok()?;
        let mut warnings = None;
        loop {
            let start = self.offset;
            let header = match scanner.next(&mut self.offset) {
                Ok(Found::Chunk(header)) => header,
                // Damage that costs records shows as a gap in their ring.
                Ok(Found::Damage) => continue,
                _ => return warnings,
            };
            let payload = &scanner.payload[..];
            match header.content {
                Content::Records => {
                    input.ring(header.span.ring).add(Piece { span: header.span, store: Store::Chunk(start) });
                }
                Content::Residency if !image.sealed => {
                    input.readings.extend(Residency::decode(payload).map(|reading| (header.written.stamp, reading)));
                }
                Content::Seal if !image.sealed => {
                    let seal = Seal::decode(payload).ok();
                    for (number, &end) in (0..).zip(seal.iter().flat_map(|seal| &seal.ends)) {
                        input.ring(number).end = Some(end);
                    }
                    input.end = End::At(header.written.stamp);
                    image.sealed = true;
                    warnings = Some(image.close(seal.as_ref()));
                }
                Content::Info | Content::Residency | Content::Seal => {}
            }
        }
    }
}

/// A reader of a trace that is being written.
pub struct Tail {
    folder: Folder,
    /// Whether it removes from the trace what it has read.
    consumes: bool,
    /// Only the images of this [`Place::space`] are followed, or all if it is `None`.
    space: Option<u32>,
    images: Vec<Image>,
    known: BTreeSet<ImageName>,
    /// By index in `images`.
    followed: BTreeMap<usize, Followed>,
    /// The earliest sample of each clock.
    origins: BTreeMap<Clock, Sample>,
    remarks: BTreeSet<String>,
    /// The watermark of a round that a poll has left unfinished.
    watermark: Option<u64>,
    merge: Merge,
    fetcher: Fetcher,
}

impl Tail {
    /// Starts at the beginning. One that `consumes` empties the rings, and then the files of images that have ended.
    pub fn new(folder: Folder, consumes: bool) -> Self {
        Self {
            folder,
            consumes,
            space: Some(Place::here().space),
            images: Vec::new(),
            known: BTreeSet::new(),
            followed: BTreeMap::new(),
            origins: BTreeMap::new(),
            remarks: BTreeSet::new(),
            watermark: None,
            merge: Merge::default(),
            fetcher: Fetcher::Inline(Decoder::default()),
        }
    }

    /// Also follows the images of other PID namespaces. No other machine may be writing into the folder.
    pub fn follow_all_namespaces(&mut self) {
        self.space = None;
    }

    /// The images so far, in the order in which they were found.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// The reasons so far why events may be missing.
    pub fn gaps(&self) -> Vec<String> {
        let running = |&index: &usize| format!("{} was still running when the totals were written", self.images[index]);
        self.merge.dispatch.gaps(&self.images).into_iter().chain(self.followed.keys().map(running)).collect()
    }

    /// Warnings that do not mean missing events.
    pub fn remarks(&self) -> Vec<String> {
        self.remarks.iter().cloned().collect()
    }

    fn discover_images(&mut self) {
        for name in self.folder.images().unwrap_or_default() {
            if self.space.is_some_and(|space| space != name.space) || self.known.contains(&name) {
                continue;
            }
            let files = self.folder.image(name);
            let mut offset = 0;
            if let Ok(mut scanner) = Scanner::open(&files.events)
                && let Ok(Found::Chunk(_)) = scanner.next(&mut offset)
            {
                let image = Image::new(name, Info::decode(&scanner.payload[..]).ok());
                let origin = self.origins.entry(image.info.clock()).or_insert(image.info.start);
                *origin = image.info.start.min(*origin);
                let index = self.images.len();
                self.known.insert(name);
                self.images.push(image);
                self.merge.add(&self.images, index, &files.events);
                self.followed.insert(index, Followed { files, offset, slots: Vec::new() });
            }
        }
    }

    /// Adds what an image has written to the merge. Returns the time up to which that is whole.
    fn collect(&mut self, index: usize, now: impl Fn(Clock) -> Sample) -> Option<u64> {
        let followed = self.followed.get_mut(&index)?;
        let input = self.merge.input(index)?;
        let image = &mut self.images[index];
        let first = self.origins[&image.info.clock()];
        let last = now(image.info.clock());
        // The measured rate is rough at first, so remarks on it wait for the seal.
        let mut remarks = BTreeSet::new();
        input.scale = timeline::scale_for(&image.info, first, last, 0, &mut remarks);
        image.start_ns = nanoseconds(input.scale.fine(image.info.start.stamp));
        let round_start = input.scale.fine(last.stamp);

        followed.map_new_slots();
        let pending = followed.earliest_pending(input.scale, round_start);
        // Copy the rings before scanning the file: what has left them is in the file by then.
        let copies = followed.copy_rings();
        let seal_warnings = followed.scan(image, input);
        // A sealed image has all its records in the file, and its rings may have gone to another image.
        for piece in copies.into_iter().filter(|_| !image.sealed) {
            let number = piece.span.ring;
            let added_up_to = input.ring(number).add(piece);
            if self.consumes {
                followed.slots[number as usize].ring().release(added_up_to);
            }
        }
        if let Some(warnings) = seal_warnings {
            self.merge.dispatch.warnings.extend(warnings);
            self.remarks.append(&mut remarks);
        }
        Some(pending.filter(|_| !image.sealed).map_or(round_start, |pending| pending.min(round_start)))
    }

    /// Collects what is new, and returns the round's watermark.
    fn begin_round(&mut self) -> u64 {
        let system = Clock::System.sample();
        let counter = Clock::Counter.sample();
        let now = |clock| if clock == Clock::Counter { counter } else { system };
        self.discover_images();
        // An image that began after those samples gives no rate. It is the first on its clock, so nothing is held up.
        if self.origins.iter().any(|(&clock, origin)| origin.stamp >= now(clock).stamp) {
            return 0;
        }
        let indices = Vec::from_iter(self.followed.keys().copied());
        indices.into_iter().filter_map(|index| self.collect(index, now)).min().unwrap_or(0)
    }

    fn forget_ended_images(&mut self) {
        for (_, ended) in self.followed.extract_if(.., |&index, _| self.merge.input(index).is_none()) {
            if self.consumes {
                let _ = File::open(&ended.files.events, OFlags::WRONLY | OFlags::TRUNC);
            }
        }
    }

    /// Shows `visit` some of the events that have come since the last call, or `all`. Returns how many it showed.
    pub fn poll(&mut self, all: bool, mut visit: impl FnMut(&[Image], &Event<'_>)) -> usize {
        // An unfinished round stops short of now, so `all` takes one more.
        let mut rounds_left = if all { 2 } else { 0 };
        let mut shown = 0;
        loop {
            let watermark = self.watermark.take().unwrap_or_else(|| self.begin_round());
            let images = &self.images;
            let limit = Limit { watermark, words: WORDS_AT_ONCE };
            let Ok(is_finished) = self.merge.run(images, &mut self.fetcher, limit, |event: &Event<'_>| {
                visit(images, event);
                shown += 1;
                Ok::<_, Infallible>(())
            });
            self.forget_ended_images();
            self.watermark = (!is_finished).then_some(watermark);
            rounds_left -= i32::from(is_finished);
            if rounds_left <= 0 {
                return shown;
            }
        }
    }
}
