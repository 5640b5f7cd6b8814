//! Follows the images of this machine while they are written, in time order.
//!
//! Each round has a watermark: the time at which it begins, or the stamp of an earlier record that a ring says is pending.
//! Whatever a record before that depends on has been published by then, and is in a ring or an events file.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::convert::Infallible;

use prost::Message as _;

use super::calls::Visit;
use super::dispatch::{Author, Dispatch};
use super::event::{Event, What, split_record};
use super::fetch;
use super::index::{Image, Piece, Store};
use super::scan::{Found, Scanner};
use super::timeline::{self, Scale, nanoseconds};
use crate::chunk::{Content, Span};
use crate::clock::{Clock, Sample};
use crate::codec::Decoder;
use crate::folder::{Folder, ImageFiles, ImageName, Place};
use crate::live::{MappedSlot, RING_WORDS};
use crate::message::{Info, Seal};
use crate::residency::Residency;

/// One call of [`Tail::poll`] shows about this many records at most.
const RECORDS_AT_ONCE: usize = 1 << 17;
/// A record that has been pending for this long is taken never to come.
const PENDING_PATIENCE_NS: u64 = 5_000_000_000;

/// The records of one ring that have not been shown.
struct Queue {
    author: Author,
    pieces: VecDeque<Piece>,
    /// The ring position after the last of those, and after `words`.
    queued: u64,
    loaded: u64,
    words: Vec<u64>,
    read: usize,
}

impl Queue {
    fn add(&mut self, piece: Piece) {
        let end = piece.span.position + u64::from(piece.span.words);
        if end > self.queued {
            self.queued = end;
            self.pieces.push_back(piece);
        }
    }

    /// The stamp of its next record, which is then in `words`.
    fn next_stamp(&mut self, files: &ImageFiles, decoder: &mut Decoder) -> Option<u64> {
        while self.read + 1 >= self.words.len() {
            let piece = self.pieces.pop_front()?;
            let Span { position, words, .. } = piece.span;
            self.words = match piece.store {
                Store::Words(words) => words,
                Store::Chunk(_) => fetch::load(&files.events, &piece, decoder).unwrap_or_default(),
            };
            self.author.has_gap |= position > self.loaded || self.words.is_empty();
            (self.read, self.loaded) = (self.loaded.saturating_sub(position) as usize, position + u64::from(words));
        }
        Some(self.words[self.read + 1])
    }
}

/// An image that has not ended.
struct Followed {
    own: Author,
    files: ImageFiles,
    offset: u64,
    slots: Vec<MappedSlot>,
    queues: BTreeMap<u32, Queue>,
    readings: VecDeque<(u64, Residency)>,
    scale: Scale,
    /// The stamp of its seal.
    end: Option<u64>,
}

/// A place in a trace that is being written.
pub struct Tail {
    folder: Folder,
    /// Whether what it has read is taken from the trace.
    consumes: bool,
    images: Vec<Image>,
    met: BTreeSet<ImageName>,
    followed: BTreeMap<usize, Followed>,
    /// The first sample of each clock, by whether that is the counter.
    origins: BTreeMap<bool, Sample>,
    remarks: BTreeSet<String>,
    /// While a round is under way.
    watermark: Option<u64>,
    dispatch: Dispatch,
    decoder: Decoder,
    space: u32,
}

impl Tail {
    /// Starts at the beginning. One that `consumes` empties the rings, and then the files of images that have ended.
    pub fn new(folder: Folder, consumes: bool) -> Self {
        let (images, met, followed, origins, remarks, watermark, dispatch, decoder) = Default::default();
        Self {
            folder,
            consumes,
            images,
            met,
            followed,
            origins,
            remarks,
            watermark,
            dispatch,
            decoder,
            space: Place::here().space,
        }
    }

    /// The images so far, in the order in which they were found.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// The reasons so far why events may be missing.
    pub fn gaps(&self) -> Vec<String> {
        let unended = self
            .followed
            .keys()
            .map(|&index| format!("{} was still running when the totals were written", self.images[index]));
        self.dispatch.gaps(&self.images).into_iter().chain(unended).collect()
    }

    /// What else the user should know.
    pub fn remarks(&self) -> Vec<String> {
        self.remarks.iter().cloned().collect()
    }

    fn meet_new_images(&mut self) {
        for name in self.folder.images().unwrap_or_default() {
            let (files, mut offset) = (self.folder.image(name), 0);
            if name.space == self.space
                && !self.met.contains(&name)
                && let Ok(mut scanner) = Scanner::open(&files.events)
                && let Ok(Found::Chunk(_)) = scanner.next(&mut offset)
            {
                let (image, index) = (Image::new(name, Info::decode(&scanner.payload[..]).ok()), self.images.len());
                let origin = self.origins.entry(image.info.counter).or_insert(image.info.start);
                *origin = image.info.start.min(*origin);
                self.met.insert(name);
                self.images.push(image);
                let (own, (slots, queues, readings, scale, end)) =
                    (self.dispatch.author(&self.images, index), Default::default());
                self.followed.insert(index, Followed { own, files, offset, slots, queues, readings, scale, end });
            }
        }
    }

    /// Queues what an image has written. Returns the time of its earliest record that is pending.
    fn take_stock(&mut self, index: usize, now: [Sample; 2]) -> Option<u64> {
        let (followed, image) = (self.followed.get_mut(&index)?, &mut self.images[index]);
        let counter = image.info.counter;
        let (samples, rings) = ((self.origins[&counter], now[usize::from(counter)]), &followed.files.rings);
        followed.scale = timeline::scale_for(&image.info, samples, 0, &mut BTreeSet::new());
        image.start_ns = nanoseconds(followed.scale.fine(image.info.start.stamp));
        while (followed.slots.len() as u32) < followed.slots.first().map_or(1, |first| first.status().rings())
            && let Ok(slot) = MappedSlot::open(rings, followed.slots.len() as u32)
        {
            followed.slots.push(slot);
        }
        let pending =
            followed.slots.iter().filter_map(|slot| slot.ring().pending()).map(|stamp| followed.scale.fine(stamp));
        let now_ns = nanoseconds(followed.scale.fine(samples.1.stamp));
        let pending = pending.filter(|&time| nanoseconds(time) + PENDING_PATIENCE_NS > now_ns).min();

        // The rings come first: what has left them is in the events file by then.
        let copy = |(ring, slot): (u32, &MappedSlot)| {
            let tail = slot.ring().tail();
            let mut words = vec![0; slot.ring().head().saturating_sub(tail).min(RING_WORDS as u64) as usize];
            let (position, mut rest) = slot.ring().peek(&mut words);
            let count = rest.len();
            while split_record(&mut rest).is_some() {}
            let whole = count - rest.len();
            words.truncate(whole);
            Piece {
                span: Span { ring, position, words: words.len() as u32, first_stamp: 0 },
                store: Store::Words(words),
            }
        };
        let copies = Vec::from_iter((0..).zip(&followed.slots).map(copy));
        let (mut pieces, mut scanner) = (Vec::new(), Scanner::open(&followed.files.events).ok()?);
        loop {
            let (store, header) = (Store::Chunk(followed.offset), scanner.next(&mut followed.offset));
            let (header, payload) = match header {
                Ok(Found::Chunk(header)) => (header, &scanner.payload[..]),
                Ok(Found::Damage) => continue,
                _ => break,
            };
            match header.content {
                Content::Records => pieces.push(Piece { span: header.span, store }),
                _ if image.sealed => {}
                Content::Residency => {
                    followed.readings.extend(Residency::decode(payload).map(|one| (header.written.stamp, one)))
                }
                Content::Seal => {
                    (image.sealed, followed.end) = (true, Some(header.written.stamp));
                    self.dispatch.warnings.extend(image.close(Seal::decode(payload).ok().as_ref()));
                    timeline::scale_for(&image.info, samples, 0, &mut self.remarks);
                }
                Content::Info => {}
            }
        }
        for piece in pieces.into_iter().chain(copies) {
            let (ring, new) = (piece.span.ring, || Queue {
                author: followed.own,
                pieces: VecDeque::new(),
                queued: 0,
                loaded: 0,
                words: Vec::new(),
                read: 0,
            });
            let queue = followed.queues.entry(ring).or_insert_with(new);
            queue.add(piece);
            if let Some(slot) = followed.slots.get(ring as usize).filter(|_| self.consumes) {
                slot.ring().release(queue.queued);
            }
        }
        pending.filter(|_| !image.sealed)
    }

    /// Returns the watermark.
    fn begin_round(&mut self) -> u64 {
        let now = [Clock::System, Clock::Counter].map(Clock::sample);
        self.meet_new_images();
        // An image that has only just begun may be the first, and nothing is before it.
        if self.origins.iter().any(|(&counter, origin)| origin.stamp >= now[usize::from(counter)].stamp) {
            return 0;
        }
        let indices = Vec::from_iter(self.followed.keys().copied());
        let limit = |index: usize| {
            let pending = self.take_stock(index, now).unwrap_or(u64::MAX);
            pending.min(self.followed[&index].scale.fine(now[usize::from(self.images[index].info.counter)].stamp))
        };
        indices.into_iter().map(limit).min().unwrap_or(0)
    }

    /// Shows the records up to the watermark, and returns how many. It may stop early.
    fn show(&mut self, images: &[Image], watermark: u64, visit: &mut impl Visit<Infallible>) -> usize {
        // After an image's rings come its readings, and then its end.
        const READINGS: u32 = u32::MAX;
        let Self { followed, dispatch, decoder, .. } = self;
        let each = followed
            .iter()
            .flat_map(|(&index, image)| image.queues.keys().chain([&READINGS]).map(move |&ring| (index, ring)));
        let (mut turns, mut shown) = (BinaryHeap::from_iter(each.map(|place| Reverse((0u64, place)))), 0);
        while let Some(Reverse((_, place @ (index, ring)))) = turns.pop().filter(|_| shown < RECORDS_AT_ONCE) {
            let turn_ends =
                turns.peek().map_or(watermark, |&Reverse((time, rival))| time.saturating_sub((rival < place).into()));
            let Some(Followed { own, files, queues, readings, scale, end, .. }) = followed.get_mut(&index) else {
                continue;
            };
            let next = if let Some(queue) = queues.get_mut(&ring) {
                while shown < RECORDS_AT_ONCE
                    && queue.next_stamp(files, decoder).is_some_and(|stamp| scale.fine(stamp) <= turn_ends)
                {
                    let mut rest = &queue.words[queue.read..];
                    let Some((head, stamp, operands)) = split_record(&mut rest) else {
                        (queue.read, queue.author.has_gap) = (queue.words.len(), true);
                        continue;
                    };
                    let Ok(()) = dispatch.record(
                        images,
                        &mut queue.author,
                        (head, nanoseconds(scale.fine(stamp)), operands),
                        visit,
                    );
                    (queue.read, shown) = (queue.words.len() - rest.len(), shown + 1);
                }
                queue.next_stamp(files, decoder)
            } else {
                while let Some((stamp, reading)) = readings.pop_front_if(|(stamp, _)| scale.fine(*stamp) <= turn_ends) {
                    let Ok(()) = dispatch.tell(*own, nanoseconds(scale.fine(stamp)), What::Residency(&reading), visit);
                }
                readings.front().map(|&(stamp, _)| stamp).or(*end)
            };
            match next.map(|stamp| scale.fine(stamp)) {
                Some(time) if ring == READINGS && time <= turn_ends => {
                    queues.values().for_each(|queue| dispatch.end_ring(images, queue.author));
                    let Ok(()) = dispatch.tell(*own, nanoseconds(time), What::End, visit);
                    if self.consumes {
                        let _ = crate::file::File::open(
                            &files.events,
                            rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::TRUNC,
                        );
                    }
                    followed.remove(&index);
                }
                Some(time) if time <= watermark => turns.push(Reverse((time, place))),
                _ => {}
            }
        }
        shown
    }

    /// Shows `visit` some of the events that have come since the last call, or `all`. Returns how many records that was.
    pub fn poll(&mut self, all: bool, mut visit: impl FnMut(&[Image], &Event<'_>)) -> usize {
        // A round that is under way does not reach to now.
        let (mut rounds, mut sum) = (if all { 2 } else { 0 }, 0);
        loop {
            let watermark = self.watermark.take().unwrap_or_else(|| self.begin_round());
            let images = std::mem::take(&mut self.images);
            let shown = self.show(&images, watermark, &mut |event: &Event<'_>| {
                visit(&images, event);
                Ok(())
            });
            (self.images, self.watermark, sum) = (images, (shown >= RECORDS_AT_ONCE).then_some(watermark), sum + shown);
            rounds -= i32::from(self.watermark.is_none());
            if rounds <= 0 {
                return sum;
            }
        }
    }
}
