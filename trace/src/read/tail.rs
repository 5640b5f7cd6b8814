//! Follows the images of this machine while they are written, and feeds them to the merge in rounds.
//!
//! Each round has a watermark: the time at which it begins, or the stamp of an earlier record that a ring says is pending.
//! Whatever a record before the watermark depends on has been published by then, and is in a ring or an events file.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use prost::Message as _;

use super::event::{Event, split_record};
use super::fetch::Fetcher;
use super::index::{self, Image, Piece, Store};
use super::merge::{End, Input, Limit, Merge};
use super::reading::Reading;
use super::reclaim::{self, Ended};
use super::scan::{Found, Scanner};
use super::timeline::{self, Scale, nanoseconds};
use crate::chunk::{Content, MAX_WORDS};
use crate::clock::{Clock, Sample};
use crate::folder::{Folder, ImageFiles, ImageName, Place};
use crate::live::{MappedSlot, RING_WORDS};
use crate::message::{Info, Seal};

/// One call of [`Tail::poll`] reads about this many words at most, so that the launcher stays responsive.
const WORDS_AT_ONCE: usize = 1 << 19;
/// One call of [`Tail::poll`] scans about this many bytes of events files at most.
const SCANNED_AT_ONCE: u64 = 16 << 20;
/// A long run may have a warning for each of a great many processes.
const MAX_GAPS: usize = 100;
/// A record that has been pending for this long is assumed never to come.
const PENDING_TIMEOUT_NS: u64 = 5_000_000_000;

/// The files of an image that has not ended.
struct Followed {
    files: ImageFiles,
    /// How far its events file has been scanned.
    offset: u64,
    /// Where the part of that file begins which has records, and still has its disk space.
    kept_from: u64,
    slots: Vec<MappedSlot>,
}

impl Followed {
    fn map_new_slots(&mut self, to_change: bool) {
        let open = if to_change { MappedSlot::open } else { MappedSlot::open_to_read };
        while (self.slots.len() as u32) < self.slots.first().map_or(1, |first| first.status().rings())
            && let Ok(slot) = open(&self.files.rings, self.slots.len() as u32)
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

    /// Adds the new chunks of the events file to `input`, and takes their bytes from `allowance`, until that is zero.
    /// Returns the seal's warnings if the seal is among them.
    fn scan(&mut self, image: &mut Image, input: &mut Input, allowance: &mut u64) -> Option<Vec<String>> {
        let mut scanner = Scanner::open(&self.files.events).ok()?;
        let mut warnings = None;
        while *allowance > 0 {
            let start = self.offset;
            let header = match scanner.next(&mut self.offset) {
                Ok(Found::Chunk(header)) => header,
                // Damage that costs records shows as a gap in their ring.
                Ok(Found::Damage) => continue,
                _ => return warnings,
            };
            let payload = &scanner.payload[..];
            *allowance = allowance.saturating_sub(self.offset - start);
            match header.content {
                Content::Records => {
                    input.ring(header.span.ring).add(Piece { span: header.span, store: Store::Chunk(start) });
                }
                Content::Residency | Content::Scan if !image.sealed => {
                    let reading = Reading::decode(header.content, payload);
                    input.readings.extend(reading.map(|reading| (header.written.stamp, reading)));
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
                Content::Info | Content::Residency | Content::Scan | Content::Seal => {}
            }
        }
        warnings
    }
}

/// A reader of a trace that is being written.
pub struct Tail {
    folder: Folder,
    /// Whether it removes from the trace what it has read.
    consumes: bool,
    /// Only the images of this [`Place::space`] are followed, or all if it is `None`.
    space: Option<u32>,
    /// Of those, only the ones of this [`Place::boot`], if it is given.
    boot: Option<u32>,
    /// Of those, only the ones whose description passes this test are followed.
    is_wanted: Box<dyn Fn(&Info) -> bool + Send>,
    images: Vec<Image>,
    /// The indices in `images` that later images may take.
    free_indices: Vec<usize>,
    known: BTreeSet<ImageName>,
    /// By index in `images`.
    followed: BTreeMap<usize, Followed>,
    has_met_other_boot: bool,
    /// The earliest sample of each clock.
    origins: BTreeMap<Clock, Sample>,
    remarks: BTreeSet<String>,
    /// The watermark of a round that a poll has left unfinished.
    watermark: Option<u64>,
    /// How many more bytes this round may scan. A round that has used them up shows nothing.
    allowance: u64,
    /// The time up to which all events have been shown.
    shown_ns: u64,
    /// About the most words that one poll reads.
    words_at_once: usize,
    /// How far a round stops short of the present, in [`Scale::fine`] time.
    lag: u64,
    /// The consumed images whose files are still there.
    ended: Ended,
    merge: Merge,
    fetcher: Fetcher,
}

impl Tail {
    /// Starts at the beginning. One that `consumes` empties the rings, and removes from the files what it has shown.
    pub fn new(folder: Folder, consumes: bool) -> Self {
        Self {
            folder,
            consumes,
            space: Some(Place::here().space),
            boot: None,
            is_wanted: Box::new(|_| true),
            images: Vec::new(),
            free_indices: Vec::new(),
            known: BTreeSet::new(),
            followed: BTreeMap::new(),
            has_met_other_boot: false,
            origins: BTreeMap::new(),
            remarks: BTreeSet::new(),
            watermark: None,
            allowance: SCANNED_AT_ONCE,
            shown_ns: 0,
            words_at_once: WORDS_AT_ONCE,
            lag: 0,
            ended: Ended::default(),
            merge: Merge::default(),
            fetcher: Fetcher::inline(Arc::default()),
        }
    }

    /// Also follows the images of other PID namespaces. No other machine may be writing into the folder.
    pub fn follow_all_namespaces(&mut self) {
        self.space = None;
    }

    /// Follows only the images that are `wanted`, of those that have this machine's clocks.
    pub fn follow_only(&mut self, wanted: impl Fn(&Info) -> bool + Send + 'static) {
        self.space = None;
        self.boot = Some(Place::here().boot);
        self.is_wanted = Box::new(wanted);
    }

    /// From now on it empties the rings, and removes from the files what it has shown.
    pub fn consume(&mut self) {
        self.consumes = true;
        // They have been mapped only to be read.
        self.followed.values_mut().for_each(|followed| followed.slots.clear());
        let ended = self.images.iter().enumerate().filter(|(index, _)| !self.followed.contains_key(index));
        ended.for_each(|(_, image)| self.ended.add(image, &self.folder.image(image.name).events));
    }

    /// Gives the numbers of an image and its tracks to later ones, once its end has been shown. The tail's memory then
    /// does not grow with the number of processes that come and go.
    pub fn reuse_numbers(&mut self) {
        self.merge.dispatch.calls.reuses_tracks = true;
    }

    /// Has each poll read only a chunk or two, and stay `lag_ns` behind the present. By then nearly every thread has
    /// published its records, so they come in the order in which a reader of the finished trace gets them.
    pub fn take_small_steps(&mut self, lag_ns: u32) {
        self.words_at_once = MAX_WORDS;
        self.lag = timeline::fine(lag_ns.into());
    }

    /// Shows `visit` all events up to now, and decodes them on a second thread.
    pub fn read_to_end(&mut self, visit: impl FnMut(&[Image], &Event<'_>)) {
        self.words_at_once = usize::MAX;
        self.lag = 0;
        let rings = self.followed.values().map(|followed| followed.slots.len().max(2)).sum();
        std::thread::scope(|scope| {
            let inline = std::mem::replace(&mut self.fetcher, Fetcher::threaded(scope, rings, Arc::default()));
            self.poll(true, visit);
            self.fetcher = inline;
        });
    }

    /// The images so far, by [`Event::image`].
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// The images whose end has not been shown.
    pub fn open_images(&self) -> impl Iterator<Item = &Image> {
        self.followed.keys().map(|&index| &self.images[index])
    }

    /// Whether it has left out an image from another machine, or from before this one was last started.
    pub fn has_met_other_boot(&self) -> bool {
        self.has_met_other_boot
    }

    /// The time up to which all events have been shown.
    pub fn shown_ns(&self) -> u64 {
        self.shown_ns
    }

    /// The present, on the scale of an image's events. That image must have been polled, and not have ended.
    pub fn now_ns(&mut self, image: ImageName) -> Option<u64> {
        let index = self.followed.keys().copied().find(|&index| self.images[index].name == image)?;
        Some(nanoseconds(self.merge.input(index)?.scale.fine(self.images[index].info.clock().now())))
    }

    /// Whether the last poll has left events unread that were there when its round began.
    pub fn is_behind(&self) -> bool {
        self.watermark.is_some() || self.allowance == 0
    }

    /// The reasons so far why events may be missing. That an image has not ended is not among them.
    pub fn gaps(&self) -> Vec<String> {
        let now_ns = (!self.followed.is_empty()).then_some(self.shown_ns);
        let mut gaps = self.merge.dispatch.gaps().into_warnings(&self.images, now_ns);
        let others = gaps.drain(MAX_GAPS.min(gaps.len())..).count();
        gaps.extend((others > 0).then(|| format!("there are {others} more reasons why events may be missing")));
        gaps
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
            let Some((info, offset)) = index::describe(&files.events) else { continue };
            self.known.insert(name);
            let image = Image::new(name, info);
            let is_foreign = self.boot.is_some_and(|boot| boot != image.info.boot);
            self.has_met_other_boot |= is_foreign;
            if is_foreign || !(self.is_wanted)(&image.info) {
                continue;
            }
            let origin = self.origins.entry(image.info.clock()).or_insert(image.info.start);
            *origin = image.info.start.min(*origin);
            let index = self.free_indices.pop().unwrap_or(self.images.len());
            match self.images.get_mut(index) {
                Some(ended) => *ended = image,
                None => self.images.push(image),
            }
            self.merge.add(&self.images, index, &files.events);
            self.followed.insert(index, Followed { files, offset, kept_from: offset, slots: Vec::new() });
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

        if image.sealed || self.allowance == 0 {
            return Some(round_start);
        }
        followed.map_new_slots(self.consumes);
        let pending = followed.earliest_pending(input.scale, round_start);
        // Copy the rings before scanning the file: what has left them is in the file by then.
        let copies = followed.copy_rings();
        let seal_warnings = followed.scan(image, input, &mut self.allowance);
        // A sealed image has all its records in the file, and its rings may have gone to another image.
        // After a scan that was cut short, earlier pieces have yet to be added.
        for piece in copies.into_iter().filter(|_| !image.sealed && self.allowance > 0) {
            let number = piece.span.ring;
            let added_up_to = input.ring(number).add(piece);
            if self.consumes {
                followed.slots[number as usize].ring().release(added_up_to);
            }
        }
        if let Some(warnings) = seal_warnings {
            self.merge.dispatch.warnings.extend(warnings);
            self.remarks.append(&mut remarks);
            followed.slots = Vec::new();
        }
        Some(pending.filter(|_| !image.sealed).map_or(round_start, |pending| pending.min(round_start)))
    }

    /// Collects what is new, and returns the round's watermark.
    fn begin_round(&mut self) -> u64 {
        let system = Clock::System.sample();
        let counter = Clock::Counter.sample();
        let now = |clock| if clock == Clock::Counter { counter } else { system };
        self.allowance = SCANNED_AT_ONCE;
        self.discover_images();
        // An image that began after those samples gives no rate. It is the first on its clock, so nothing is held up.
        if self.origins.iter().any(|(&clock, origin)| origin.stamp >= now(clock).stamp) {
            return 0;
        }
        let indices = Vec::from_iter(self.followed.keys().copied());
        let watermark = indices.into_iter().filter_map(|index| self.collect(index, now)).min();
        // A ring that fills slowly is drained late, so a chunk that has not been scanned may hold records of any age.
        watermark.filter(|_| self.allowance > 0).unwrap_or(0).saturating_sub(self.lag)
    }

    fn forget_ended_images(&mut self) {
        for (index, followed) in
            Vec::from_iter(self.followed.extract_if(.., |&index, _| self.merge.input(index).is_none()))
        {
            let image = &mut self.images[index];
            if self.consumes {
                self.ended.add(image, &followed.files.events);
            }
            if self.merge.dispatch.calls.reuses_tracks {
                self.merge.dispatch.execs.settle(&mut image.info);
                self.free_indices.push(index);
            }
        }
    }

    /// Gives back the disk space of what has been shown.
    fn reclaim(&mut self) {
        for (&index, followed) in &mut self.followed {
            let needed = self.merge.input(index).and_then(|input| input.first_queued_chunk());
            followed.kept_from =
                reclaim::punch(&followed.files.events, followed.kept_from..needed.unwrap_or(followed.offset));
        }
        self.ended.remove_finished(&self.folder, &mut self.known);
    }

    /// Deletes the files that are left of consumed images, when no process of the run is left.
    pub fn remove_ended(&mut self) {
        self.ended.remove_all(&self.folder);
    }

    /// Shows `visit` some of the events that have come since the last call, or `all`. Returns how many it showed.
    pub fn poll(&mut self, all: bool, mut visit: impl FnMut(&[Image], &Event<'_>)) -> usize {
        // An unfinished round stops short of now, so `all` takes one more.
        let mut rounds_left = if all { 2 } else { 0 };
        let mut shown = 0;
        loop {
            let watermark = self.watermark.take().unwrap_or_else(|| self.begin_round());
            let images = &self.images;
            let limit = Limit { watermark, words: self.words_at_once };
            let Ok(is_finished) = self.merge.run(
                images,
                &mut self.fetcher,
                limit,
                #[inline(always)]
                |event: &Event<'_>| {
                    visit(images, event);
                    shown += 1;
                    Ok::<_, Infallible>(())
                },
            );
            self.forget_ended_images();
            if self.consumes {
                self.reclaim();
            }
            self.watermark = (!is_finished).then_some(watermark);
            if is_finished {
                self.shown_ns = self.shown_ns.max(nanoseconds(watermark));
            }
            rounds_left -= i32::from(!self.is_behind());
            if rounds_left <= 0 {
                return shown;
            }
        }
    }
}
